"""Turns a row into the prompt of a dialogue in which the model's tool calls are run."""

from collections.abc import Mapping

from lit_ft.data.encoding.example import Example, RowError
from lit_ft.processing.chat import Message
from lit_ft.processing.tool_turns import ENVIRONMENT_COLUMN, OfferedTools


def offer_tools(example: Example, offered: OfferedTools, columns: Mapping[str, object]) -> None:
    """Make an example into a dialogue that shows the tools which can be called, in place of any that its row has."""
    if example.tokens is not None or example.is_templated:
        raise RowError("is rendered or tokenized already, so it can't be shown the tools of model.objective")

    name: str | None = None
    if None not in offered:
        cell = columns.get(ENVIRONMENT_COLUMN)
        if not isinstance(cell, str) or cell not in offered:
            raise RowError(f"its {ENVIRONMENT_COLUMN} is {cell!r}, and must be one of {', '.join(map(str, offered))}")
        name = cell

    example.tools = offered[name] or None
    example.is_completion = False
    example.messages = _without_worked_calls(example.messages)


def _without_worked_calls(messages: list[Message]) -> list[Message]:
    """Return a supervised dialogue without the calls and results that lead to its last reply, which is the target.

    The model is to make those calls itself. They stay if the row marks them as part of its prompt, or if the target is
    a further call.
    """
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return messages
    start = len(messages) - 1
    for index in reversed(range(start)):
        message = messages[index]
        if message.get("tool_calls") and message.get("weight") != 0:
            start = index
        elif message["role"] != "tool":
            break
    return [*messages[:start], messages[-1]]
