"""The one way in which lit-ft changes what an object does: an attribute of the instance, for the length of a block.

That covers a layer's `forward`, the weights that it reads, its mode and its config's attention function. Outside a
forward pass, the user's model is as it was.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

from torch import nn

Override = tuple[object, str, Any]
"""An object, the name of an attribute, and its value."""

_ABSENT = object()
_active: ContextVar[tuple[list[Override], ...]] = ContextVar("overrides", default=())


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    overrides = list(overrides)
    hidden = [(vars(owner), name, vars(owner).get(name, _ABSENT)) for owner, name, _ in overrides]
    token = _active.set((*_active.get(), overrides))
    try:
        for owner, name, value in overrides:
            vars(owner)[name] = value
        yield
    finally:
        _active.reset(token)
        for attributes, name, value in hidden:
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def active_overrides() -> Iterator[Override]:
    return (override for overrides in _active.get() for override in overrides)


def new_forward(module: nn.Module, function: Callable[..., Any]) -> Override:
    """An override of `module.forward`. The function takes the module first, so it serves a copy of that too."""
    return module, "forward", MethodType(function, module)


def in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    return overriding((module, "training", False) for module in model.modules() if module.training)
