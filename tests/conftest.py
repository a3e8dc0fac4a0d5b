"""These fixtures and skip rules apply to all tests."""

import functools
import os
from pathlib import Path

import pytest
import torch

from lit_ft.reporting import report
from tests import tiny
from tests.stand_in import plugin as stand_in_plugin

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run the tests of tests/gpu on the CPU, on tiny shapes.")


def pytest_configure(config):
    import transformers

    config.pluginmanager.register(stand_in_plugin)
    config.addinivalue_line("markers", "stand_in: runs on the stand-in CUDA device, in a child process; implies slow")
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
    """Skip a test whose marker asks for data, a GPU or the Hub, where that is missing."""
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip(f"needs the public data in {SHARED}")
    has_device = torch.cuda.is_available() or item.config.getoption("rehearse")
    if item.get_closest_marker("gpu") and not (has_device or isinstance(item, stand_in_plugin.InChild)):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("download") and not _can_download():
        pytest.skip("needs the Hugging Face Hub")


@pytest.fixture(autouse=True)
def isolated_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Run every test in an empty folder with a fixed seed, and keep lit-ft's cache out of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_FT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return a function from a family's name to the folder of a tiny model of that family."""

    @functools.cache
    def folder(family):
        return tiny.save(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def llama(saved):
    """Return the folder of a tiny Llama."""
    return saved("llama")


@pytest.fixture
def cli(capsys):
    """Return a function that runs `lit-ft` in this process, and returns its exit status, stdout and stderr."""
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
def no_plots(monkeypatch):
    """Leave out the HTML report, whose plots take longer to draw than a tiny run takes to train."""
    monkeypatch.setattr(report, "write_report", lambda folder: None)
