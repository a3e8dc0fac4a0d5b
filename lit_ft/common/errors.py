"""`UsageError`, the one error that users are meant to see, and the common checks that raise it."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LISTED_CHOICES = 100
_HINT_BY_PHRASE = {
    "gated repo": "Ask for access on its page on the Hub, then log in with `hf auth login`.",
    "trust_remote_code": "If you trust its code, set model.trust_remote_code.",
    "model.safetensors": "If it has pickled weights that you trust, set model.allow_pickle.",
}
"""What to tell the user when another library's error message contains a phrase."""


class UsageError(ValueError):
    """An error that the user can fix. Its message says what and how, so the CLI prints it without a traceback."""


class Fp16Overflow(UsageError, UserWarning):
    """A model's activations are too large for fp16. It is only a warning if some of a trial's logits are usable."""


def require_extra(package: str, wanted_for: str) -> None:
    """Raise a `UsageError` that says how to install an optional package, if it is absent.

    `wanted_for` names the option or the feature that needs the package.
    """
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"{wanted_for} needs {package}, which is not installed. "
            f"Run `pip install '.[{package}]'` in a clone of lit-ft, or `pip install {package}`."
        )


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    """Raise a `UsageError` that lists the choices and suggests the closest, unless `value` is one of them."""
    choices = list(choices)
    if value in choices:
        return
    close_matches = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    expected = f"one of {', '.join(choices)}" if len(choices) <= _MAX_LISTED_CHOICES else "known"
    raise UsageError(f"{option}: {value!r} is not {expected}.{hint}")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, or else the error's type, for quoting."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


@contextmanager
def as_usage_error(what: str) -> Iterator[None]:
    """Turn any exception in the block into a `UsageError` whose message starts with the words in `what`.

    Put it around another library's reading of a model or a file that the user has named.
    """
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the Hub client, safetensors, tokenizers and transformers each have their own types
        hint = next((f" {hint}" for phrase, hint in _HINT_BY_PHRASE.items() if phrase in str(error)), "")
        raise UsageError(f"{what}: {first_line(error)}.{hint}") from error


def check_shapes(origin: object, tensors: Mapping[str, "Tensor"], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise a `UsageError` unless the stored `tensors` have exactly the names and the `shapes` of the model's.

    `origin` says in the message where the tensors come from, such as a checkpoint's path.
    """
    mismatches = [f"it lacks {name}" for name in shapes if name not in tensors]
    mismatches += [f"it has {name}, which is not trained here" for name in tensors if name not in shapes]
    for name, shape in shapes.items():
        if name in tensors and tensors[name].shape != shape:
            mismatches.append(f"{name} is {tuple(tensors[name].shape)} there and {tuple(shape)} here")

    if mismatches:
        more = f" (and {len(mismatches) - 1} more)" if len(mismatches) > 1 else ""
        raise UsageError(
            f"{origin} does not fit this model: {mismatches[0]}{more}. Use the model options that made it."
        )
