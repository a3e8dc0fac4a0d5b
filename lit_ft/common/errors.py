"""The one error that users are meant to see."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class UsageError(ValueError):
    """Something that the user can fix. The message says what and how, so the CLI prints it without a traceback."""


def require_extra(package: str, wanted_for: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"{wanted_for} needs {package}, which is not installed. "
            f"Run `pip install '.[{package}]'` in a clone of lit-ft, or `pip install {package}`."
        )


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        known = f"one of {', '.join(choices)}" if len(choices) <= 100 else "known"
        raise UsageError(f"{option}: {value!r} is not {known}.{hint}")


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


@contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """Around another library's reading of what the user named."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the Hub client, safetensors, tokenizers and transformers each have their own
        hints = {
            "gated repo": "Ask for access on its page on the Hub, then log in with `hf auth login`.",
            "trust_remote_code": "If you trust its code, set model.trust_remote_code.",
            "model.safetensors": "If it has pickled weights that you trust, set model.allow_pickle.",
        }
        hint = next((f" {hint}" for sign, hint in hints.items() if sign in str(error)), "")
        raise UsageError(f"{what}: {first_line(error)}.{hint}") from error


def check_shapes(origin: object, tensors: Mapping[str, "Tensor"], shapes: Mapping[str, tuple[int, ...]]) -> None:
    faults = [f"it lacks {name}" for name in shapes if name not in tensors]
    faults += [f"it has {name}, which is not trained here" for name in tensors if name not in shapes]
    faults += [
        f"{name} is {tuple(tensors[name].shape)} there and {tuple(shape)} here"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise UsageError(f"{origin} does not fit this model: {faults[0]}{more}. Use the model options that made it.")
