"""Temporary changes to another library's objects: an attribute of one instance, for the length of a `with` block.

That is how lit-ft replaces a layer's `forward`, the weights that it reads, its mode, and its config's attention
function. Outside a forward pass, the user's model is as it was.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MethodType

from torch import nn

Override = tuple[object, str, object]
"""An object, the name of an attribute, and the value that the attribute takes."""

_ABSENT = object()
_active: ContextVar[tuple[list[Override], ...]] = ContextVar("overrides", default=())


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Set instance attributes for the length of a block, and then put back what was there."""
    overrides = list(overrides)
    originals = [(vars(owner), name, vars(owner).get(name, _ABSENT)) for owner, name, _ in overrides]
    token = _active.set((*_active.get(), overrides))
    try:
        for owner, name, value in overrides:
            vars(owner)[name] = value
        yield
    finally:
        _active.reset(token)
        for attributes, name, original in originals:
            if original is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = original


def active_overrides() -> Iterator[Override]:
    """Yield the overrides of all enclosing `overriding` blocks, the outermost first.

    Gradient checkpointing recomputes a layer after those blocks have ended, and must apply the overrides again.
    """
    return (override for overrides in _active.get() for override in overrides)


def new_forward(module: nn.Module, function: Callable[..., object]) -> Override:
    """Return an override of `module.forward`.

    The function takes the module as its first argument, so a deep copy of the module calls it with the copy.
    """
    return module, "forward", MethodType(function, module)


def in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Put every submodule in eval mode for a block, and then give each the mode that it had."""
    return overriding((module, "training", False) for module in model.modules() if module.training)
