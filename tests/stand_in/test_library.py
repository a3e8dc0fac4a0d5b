"""Where the stand-in can't be had, the reason is given."""

import sys

import pytest

from tests.stand_in import library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in device needs Linux")


def test_it_needs_a_compiler_and_torchs_cpu_build(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_torch_folder", lambda: tmp_path)
    monkeypatch.setenv("PATH", "")
    assert "g++" in library.why_unavailable()

    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtorch_cuda.so").touch()
    assert "CPU build" in library.why_unavailable()


def test_it_is_not_loaded_after_torch(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda: None)
    with pytest.raises(RuntimeError, match="before torch"):
        library.load.__wrapped__()
