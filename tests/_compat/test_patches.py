"""Patches of other libraries are made by plain code, are undone, and are listed in `lit_ft._compat`."""

import ast
import os
import re
from pathlib import Path
from types import ModuleType

import pytest

import lit_ft
from lit_ft import _compat
from lit_ft._compat.patching import environment_variable, patched


def uses_mock(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\b(unittest|mock)\b", ast.unparse(node)):
            return True
    return False


@pytest.mark.parametrize(
    "line", ["import unittest.mock", "from unittest import mock", "from unittest.mock import patch"]
)
def test_each_way_to_import_mock_is_recognized(line):
    assert uses_mock(f"def function():\n    {line}")


def test_the_product_does_not_import_mock():
    paths = list(Path(lit_ft.__file__).parent.rglob("*.py"))
    assert paths and [path for path in paths if uses_mock(path.read_text(encoding="utf-8"))] == []


def test_the_list_of_patches_names_exactly_the_files_of_compat():
    folder = Path(_compat.__file__).parent
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.py") if path.name != "__init__.py"}
    listed = set(re.findall(r"`([\w/]+\.py)`", _compat.__doc__)) - {"common/overrides.py"}
    assert listed == files


def test_a_patch_is_undone_after_an_error():
    module = ModuleType("library")
    module.limit = 1
    with pytest.raises(ZeroDivisionError), patched(module, limit=2):
        assert module.limit == 2
        raise ZeroDivisionError
    assert module.limit == 1


def test_a_patch_of_a_name_that_has_moved_fails_and_changes_nothing():
    module = ModuleType("library")
    module.limit = 1
    with pytest.raises(AttributeError, match="moved"), patched(module, limit=2, moved=3):
        pass
    assert module.limit == 1 and not hasattr(module, "moved")


@pytest.mark.parametrize("before", [None, "", "0"])
def test_an_environment_variable_gets_its_value_back(before, monkeypatch):
    monkeypatch.delenv("LIT_FT_EXAMPLE", raising=False)
    if before is not None:
        monkeypatch.setenv("LIT_FT_EXAMPLE", before)
    with environment_variable("LIT_FT_EXAMPLE", "1"):
        assert os.environ["LIT_FT_EXAMPLE"] == "1"
    assert os.environ.get("LIT_FT_EXAMPLE") == before
