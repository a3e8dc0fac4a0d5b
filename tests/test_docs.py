"""The docs' commands and code, and the notebooks, run on tiny models in place of those that they name."""

import re
import runpy
import shlex
import shutil
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import pytest
import yaml

from tests import processes, tiny, tiny_vision

ROOT = Path(processes.ROOT)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def shrink(tmp_path_factory):
    """Return a function that puts tiny models, and their vocabulary size, in place of the real ones in a text."""
    folder = tmp_path_factory.mktemp("models")
    models = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.save("llama", folder / "chat"),
        "HuggingFaceTB/SmolLM2-135M": tiny.save("llama", folder / "llama"),
        "HuggingFaceTB/SmolVLM-256M-Instruct": tiny_vision.save(
            "idefics3", folder / "vlm", image_size=128, patch_size=32
        ),
        "facebook/dinov2-small": tiny_vision.save_encoder(folder / "encoder", image_size=56, patch_size=14),
        "49152": str(len(tiny.tokenizer())),
    }
    return lambda text: re.sub("|".join(models), lambda match: models[match[0]], text)


@pytest.fixture
def clone(shrink):
    """Copy the configs and the examples into the test's folder, with tiny models in them."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, name)
    for path in [*Path("configs").rglob("*.yaml"), Path("examples/demo.py")]:
        path.write_text(shrink(path.read_text(encoding="utf-8")), encoding="utf-8")


def blocks(page):
    """Return the language and the text of each console, Python and YAML block of a page."""
    return re.findall(r"^```(console|python|yaml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.usefixtures("clone", "no_plots")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_commands_and_code_run(page, shrink, cli, monkeypatch):
    runpy.run_path("examples/make_samples.py")
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)

    for language, text in blocks(page):
        if language == "python":
            exec(shrink(text), vars(module))
        elif language == "yaml":
            Path("part.yaml").write_text(yaml.safe_dump(yaml.safe_load(text)))
            assert cli("fit", "-c", "part.yaml", "--print_config")[0] == 0

        unwrapped = shrink(text).replace("\\\n", "")
        for line in re.findall(r"^\$ lit-ft (.*)", unwrapped, re.M):
            if "--trainer.devices 2" in line:
                done = processes.python("-m", "lit_ft", *shlex.split(line))
                assert done.returncode == 0, done.stderr
            else:
                status, _, messages = cli(*shlex.split(line))
                assert status == 0, f"{line}\n{messages}"


@pytest.mark.slow
@pytest.mark.usefixtures("clone", "no_plots")
def test_the_demo_runs(capsys):
    runpy.run_path("examples/demo.py")
    assert capsys.readouterr().out.count("wanted") == 4


@pytest.mark.slow
@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_with_each_cell_twice(path, shrink):
    notebook = nbformat.reads(shrink(path.read_text(encoding="utf-8")), as_version=4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources for _ in range(2)]

    Path("notebooks").mkdir()
    nbclient.execute(notebook, cwd="notebooks", timeout=300)
    shown = {kind for cell in notebook.cells for output in cell.outputs for kind in output.get("data", ())}
    assert shown & {"image/png", "text/html"}


def test_the_reference_is_up_to_date():
    generate_text = runpy.run_path(str(ROOT / "docs/make_reference.py"))["text"]
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == generate_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
