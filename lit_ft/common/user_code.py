"""Finding the functions that a user names in an option, and saying where one of them has failed."""

import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from pathlib import Path
from types import ModuleType

from lit_ft.common.errors import UsageError, first_line

_LIBRARY_FOLDERS = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def load_callable(reference: str, option: str) -> Callable[..., object]:
    """Import the function or class that `file.py:name` or `package.module.name` refers to.

    `option` is the name of the option that holds the reference, for errors.
    """
    file_name, _, attribute = reference.rpartition(":")
    is_in_file = file_name.endswith(".py")
    if reference.endswith(".py"):
        raise UsageError(f"{option}: say which function of {reference} is meant, as in {reference}:NAME.")
    if is_in_file and not Path(file_name).expanduser().is_file():
        raise UsageError(f"{option}: there is no file {file_name}.")

    try:
        if is_in_file:
            value = reduce(getattr, attribute.split("."), _import_file(Path(file_name).expanduser().resolve()))
        else:
            with _importing_from(Path.cwd()):
                value = pkgutil.resolve_name(reference)
    except Exception as error:  # the user's module may raise anything
        raise UsageError(f"{option}: can't import {reference}: {describe_failure(error)}.") from error
    if not callable(value):
        raise UsageError(f"{option}: {reference} is of type {type(value).__name__}, and can't be called.")
    return value


@cache
def _import_file(path: Path) -> ModuleType:
    """Import a file once, so that the functions which are taken from it share its globals."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"

    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look it up there
    try:
        with _importing_from(path.parent):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let imports find the modules in a folder, as a script's do beside it, after all that are installed."""
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def name_of(function: Callable[..., object]) -> str:
    """Return what messages and metrics call a function, a `partial` of one, or a callable object."""
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def describe_failure(error: BaseException) -> str:
    """Return an error's type and message, and the last line of the user's own code that it went through."""
    description = type(error).__name__
    if str(error).strip():
        description += f": {first_line(error)}"

    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))]
    if user_frames:
        description += f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})"
    return description
