import functools
import os
from pathlib import Path

import pytest
import torch

from lit_ft.reporting import report
from tests import tiny

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run the tests of tests/gpu on the CPU, on tiny shapes.")


def pytest_configure(config):
    import transformers

    os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads, and tests run side by side
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()


@functools.cache
def _can_download():
    from huggingface_hub import hf_hub_download

    try:
        return bool(hf_hub_download(SMOLLM, "config.json"))
    except Exception:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip(f"needs the public data in {SHARED}")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.getoption("rehearse")):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("download") and not _can_download():
        pytest.skip("needs the Hugging Face Hub")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_FT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a family's name to the folder of a tiny model of it."""

    @functools.cache
    def folder(family):
        return tiny.save(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def llama(saved):
    return saved("llama")


@pytest.fixture
def cli(capsys):
    """Runs `lit-ft` in this process, and returns its exit status, output and messages."""
    from lit_ft.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(report, "write_report", lambda folder: None)
