"""Context managers that change a module's attributes or the environment, and change them back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

Override = tuple[object, str, object]
"""An object, the name of an attribute and a value, for `common.overrides.overriding` to apply and undo."""


@contextmanager
def patched(module: ModuleType, **replacements: object) -> Iterator[None]:
    """Replace attributes of a module for the length of a block.

    Raises:
        AttributeError: If the module lacks one of them, so that a name that a library has moved is noticed.
    """
    originals = {name: getattr(module, name) for name in replacements}
    vars(module).update(replacements)
    try:
        yield
    finally:
        vars(module).update(originals)


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of a block."""
    original = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if original is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = original
