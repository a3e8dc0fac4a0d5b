"""The one error that users are meant to see."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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
def explained(what: str) -> Iterator[None]:
    """Around another library's reading of what the user named."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the Hub client, safetensors, tokenizers and transformers each have their own
        hints = {
            "trust_remote_code": "If you trust its code, set model.trust_remote_code.",
            "model.safetensors": "If it has pickled weights that you trust, set model.allow_pickle.",
        }
        hint = next((f" {hint}" for sign, hint in hints.items() if sign in str(error)), "")
        raise UsageError(f"{what}: {first_line(error)}.{hint}") from error
