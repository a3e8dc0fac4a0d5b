"""lit-ft installs beside users' other tools, and says so when it runs on versions that it wasn't tested with."""

import tomllib
import warnings
from pathlib import Path

import torch
from packaging.requirements import Requirement

from lit_ft.common import versions
from tests.processes import ROOT


def test_each_upper_bound_has_a_test_here():
    project = tomllib.loads(Path(ROOT, "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in project["optional-dependencies"].values() for line in extra)]
    bounded = {
        entry.name for entry in map(Requirement, lines) if any(spec.operator != ">=" for spec in entry.specifier)
    }
    assert bounded == {"jsonargparse"}


def test_lightnings_cli_makes_calls_that_jsonargparse_5_removes(monkeypatch):
    from jsonargparse import _deprecated
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos import BoringModel

    monkeypatch.setenv("JSONARGPARSE_DEPRECATION_WARNINGS", "all")
    monkeypatch.setattr(_deprecated, "shown_deprecation_warnings", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        LightningCLI(BoringModel, run=False, args=[])
    assert any("v5" in str(warning.message) for warning in caught), "the bound can go"


def test_an_untested_version_is_named_in_one_line(monkeypatch, capsys):
    warn = versions.warn_of_untested_versions.__wrapped__
    monkeypatch.setattr(versions, "NEWEST_TESTED", {"torch": (99, 0), "not-installed": (0, 0)})
    warn()
    assert not capsys.readouterr().err

    versions.NEWEST_TESTED["torch"] = (2, 0)
    warn()
    [line] = capsys.readouterr().err.splitlines()
    assert f"not tested with torch {torch.__version__.partition('+')[0]}" in line
