"""Running the calls that a model has made, within a time limit. Nothing is run but the tools that it was offered."""

import copy
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from lit_ft.common import event_loop
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.user_code import describe_failure
from lit_ft.processing.tool_calls import Call

T = TypeVar("T")

Tools = Mapping[str, Callable[..., object]]
"""The functions that a sample may call, by name."""


class ToolResult(NamedTuple):
    """What the model is told of one call."""

    content: str
    has_failed: bool = False
    has_timed_out: bool = False

    @classmethod
    def of_error(cls, message: str, has_timed_out: bool = False) -> "ToolResult":
        """Return the result of a call that has failed, in the form that TRL gives it."""
        return cls(str({"error": message}), True, has_timed_out)


class ToolRunner:
    """Runs the calls of one turn in their order, and those of different samples side by side.

    Args:
        timeout: The seconds after which a call counts as failed. An `async` tool is then cancelled, and a plain one is
            left behind in its thread. With None, plain tools run at once in the caller's thread.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._warned_of: set[str] = set()

    def start(self, calls: Sequence[Call], tools: Tools) -> Future[list[ToolResult]]:
        """Start a turn's calls, and return the future of their results. It raises only for an unusable result."""
        is_async = any(inspect.iscoroutinefunction(tools.get(call["name"])) for call in calls)
        in_thread = is_async or self._timeout is not None
        return _start(lambda: [self._run(call, tools) for call in calls], in_thread)

    def _run(self, call: Call, tools: Tools) -> ToolResult:
        """Call a tool and wait for it. Whatever the model or the tool has done wrong becomes a message to the model."""
        name, arguments = call["name"], call["arguments"]
        if name not in tools:
            return ToolResult.of_error(f"Tool {name} not found.")
        if not isinstance(arguments, dict):
            return ToolResult.of_error(f"The arguments of {name} must be an object.")
        try:
            inspect.signature(tools[name]).bind(**arguments)
        except TypeError as error:
            return ToolResult.of_error(f"{name}: {error}")

        running = _start(partial(tools[name], **copy.deepcopy(arguments)), in_thread=self._timeout is not None)
        if not wait([running], self._timeout).done:
            running.cancel()
            self._warn_once(f"{name} timed out", f"The tool {name} took longer than GRPO.tool_timeout")
            return ToolResult.of_error(f"{name} took longer than {self._timeout:g} seconds.", has_timed_out=True)
        if (failure := running.exception()) is not None:
            self._warn_once(f"{name} raised", f"The tool {name} raised {describe_failure(failure)}")
            return ToolResult.of_error(str(failure))
        return ToolResult(content_as_text(running.result(), f"The tool {name}"))

    def _warn_once(self, kind: str, message: str) -> None:
        """Tell the user of the first failure of a kind, since a broken tool would otherwise only lower the reward."""
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            log.warning(f"{message}. The model gets an error as the result, and `tool_failures` counts such calls.")


def _start(work: Callable[[], T], in_thread: bool) -> Future[T]:
    """Call a function, await its result if need be, and return the future of that. Cancelling it ends the awaiting.

    Each call has a daemon thread of its own, so one that never returns holds up neither others nor the program's exit.
    """
    future = Future[T]()

    def run() -> None:
        with suppress(InvalidStateError):  # the future has been cancelled
            try:
                returned = work()
                if inspect.isawaitable(returned):
                    awaiting = event_loop.start(returned)
                    future.add_done_callback(lambda _: awaiting.cancel())
                    returned = awaiting.result()
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # the user's code may raise anything, even `SystemExit`
                future.set_exception(error)
            else:
                future.set_result(returned)

    if in_thread:
        threading.Thread(target=run, name="lit_ft tool", daemon=True).start()
    else:
        run()
    return future


def content_as_text(returned: object, source: str) -> str:
    """Return a tool's result or an environment's observation as text. `source` names it in an error.

    As in TRL, it may be a list of parts such as `{"type": "text", "text": "…"}`.
    """
    text = str(returned)
    if isinstance(returned, list) and returned and all(isinstance(entry, dict) for entry in returned):
        kinds = [entry.get("type") for entry in returned]
        if any(kind == "image" and "image" in entry for kind, entry in zip(kinds, returned, strict=True)):
            raise UsageError(f"{source} returned an image, and only text can be added to a sample.")
        if all(kind == "text" and "text" in entry for kind, entry in zip(kinds, returned, strict=True)):
            text = "".join(str(entry["text"]) for entry in returned)
    return text.encode(errors="backslashreplace").decode()  # no tokenizer takes half of a character
