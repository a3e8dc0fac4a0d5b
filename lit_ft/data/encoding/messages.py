"""Converts a dialogue's turns and tools from any provider's form to OpenAI's, which chat templates expect.

A turn is an entry of the user's dialogue, and a message is an entry in OpenAI's form. One turn may become several
messages, since some providers put tool results inside the user's turn.
"""

from collections.abc import Iterable, Mapping, Sequence

from lit_ft.data.encoding.content_parts import ToolCall, field_key, get_field, read_content, read_tool_call
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import as_text, describe_value, normalize_name, parse_json
from lit_ft.processing.chat import Message, Tool

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_CONTENT_FIELDS = ("content", "value", "parts")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The fields that say whether a turn is trained, each with the value that means "train it".
_TRAINING_FLAGS = {"weight": True, "loss": True, "loss_mask": True, "train": True, "training": True, "masked": False}
_TRUTH_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_dialogue(value: object) -> bool:
    """Return whether a value is a bare list of turns, judging by the fields of its first element."""
    if not (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return False
    keys = set(map(field_key, value[0]))
    return not keys.isdisjoint(("role", "from")) and not keys.isdisjoint(_CONTENT_FIELDS)


def role_of(turn: object) -> str | None:
    """Return a turn's role in OpenAI's terms, or None if it is no turn or has a role that we don't know."""
    return _ROLES.get(normalize_name(get_field(turn, "role", "from")))


def read_answer(cell: object, column: str, images: list[object]) -> list[Message]:
    """Return the messages of an answer, whose cell holds a text, one turn or a list of turns.

    Their images are appended to `images`. `column` names the cell in an error.
    """
    if isinstance(cell, Mapping):
        return read_messages([cell], images)
    if isinstance(cell, list):
        return read_messages(cell, images)
    return text_messages(assistant=as_text(cell, column))


def read_messages(turns: Iterable[object], images: list[object]) -> list[Message]:
    """Return a dialogue's turns as messages in OpenAI's form, and append their images to `images` in order."""
    messages: list[Message] = []
    unanswered_call_ids: list[str] = []
    for turn_number, turn in enumerate(turns, 1):
        try:
            turn_messages = _read_turn(turn, images)
        except RowError as error:
            raise RowError(f"turn {turn_number}: {error}") from None

        for message in turn_messages:
            # Some templates insist on call ids of nine letters and digits, and ShareGPT has no ids.
            for call_number, call in enumerate(message.get("tool_calls", [])):
                call.setdefault("id", f"c{turn_number:04d}{call_number:04d}")
                unanswered_call_ids.append(call["id"])
            if message["role"] == "tool" and unanswered_call_ids:
                message.setdefault("tool_call_id", unanswered_call_ids.pop(0))
        messages += turn_messages
    return messages


def text_messages(*, user: str | None = None, assistant: str | None = None) -> list[Message]:
    """Return a user's message and then an assistant's with these texts, leaving out either whose text is None."""
    messages: list[Message] = []
    if user is not None:
        messages.append({"role": "user", "content": user})
    if assistant is not None:
        messages.append({"role": "assistant", "content": assistant})
    return messages


def as_untrained(messages: Iterable[Message]) -> list[Message]:
    """Return copies of the messages with a `weight` of 0, so that they are only context and get no labels."""
    return [{**message, "weight": 0} for message in messages]


def system_text(system: object) -> str | None:
    """Return the text of a system prompt that is given as text, as content parts, or as Gemini's `{parts: [...]}`."""
    if isinstance(system, Mapping):
        system = system.get("parts", system)
    if isinstance(system, list):
        return read_content(system, images=[]).text
    return as_text(system, "system")


def read_tools(tools: Sequence[object]) -> list[Tool] | None:
    """Return the definitions of tools in OpenAI's form, or None if there are none."""
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError("each tool must be an object")

    definitions = []
    for entry in tools:
        for tool in get_field(entry, "functiondeclarations") or [entry]:  # Gemini lists several in one entry
            definition = get_field(tool, "toolspec") or tool  # Bedrock wraps each one
            if schema := get_field(definition, "inputschema"):  # Anthropic's and Bedrock's name for `parameters`
                definition = {name: definition[name] for name in ("name", "description") if name in definition}
                definition["parameters"] = get_field(schema, "json") or schema
            if not get_field(definition, "type"):
                definition = {"type": "function", "function": definition}
            definitions.append(definition)
    return definitions or None


def _read_turn(turn: object, images: list[object]) -> list[Message]:
    """Return the messages of one turn: a `tool` message for each tool result in its content, and then its own.

    Fields that we don't know stay in the message, since the chat template may print them.
    """
    if not isinstance(turn, Mapping):
        raise RowError(f"must be an object with a role and content, not {describe_value(turn)}")
    fields = {normalize_name(key): value for key, value in turn.items() if value is not None}

    speaker = fields.pop("role", None) or fields.pop("from", None)
    role = _ROLES.get(normalize_name(speaker))
    if role is None:
        raise RowError(f"the role {speaker!r} is not one of {', '.join(_ROLES)}")

    raw_content = _pop_content(fields)
    raw_calls = fields.pop("tool_calls", None) or fields.pop("function_call", None) or []
    if normalize_name(speaker) == "function_call":  # ShareGPT's turn whose content is the call
        raw_calls = raw_content or []
        raw_content = None
    if raw_content is None and not raw_calls:
        raise RowError("has no content")

    content = read_content(raw_content, images, is_tool_result=role == "tool")
    tool_calls = [*content.tool_calls, *_read_tool_calls(raw_calls)]
    reasoning = content.reasoning + _pop_reasoning(fields)
    if (tool_calls or reasoning) and role != "assistant":
        raise RowError(f"has {'a tool call' if tool_calls else 'reasoning'}, which only an assistant's turn can")
    is_trained = _pop_training_flags(fields, role)

    if content.tool_results and not content.text:
        return content.tool_results

    message: Message = {**fields, "role": role, "content": content.text}
    if tool_calls:
        message["tool_calls"] = tool_calls
    if reasoning:
        message["reasoning_content"] = reasoning
    if role == "assistant" and not is_trained:
        message["weight"] = 0
    return [*content.tool_results, message]


def _read_tool_calls(calls: object) -> list[ToolCall]:
    """Return the calls of a field that holds one call, a list of calls, or either as JSON text."""
    if isinstance(calls, str):
        calls = parse_json(calls, "the tool call")
    if isinstance(calls, list):
        return [read_tool_call(call) for call in calls]
    return [read_tool_call(calls)]


def _pop_content(fields: dict[str, object]) -> object:
    """Remove and return the first content field that a turn has, or None."""
    for name in _CONTENT_FIELDS:
        if name in fields:
            return fields.pop(name)
    return None


def _pop_reasoning(fields: dict[str, object]) -> str:
    """Remove all of a turn's reasoning fields, and return the text of the first that isn't empty."""
    texts = [as_text(fields.pop(name), name) for name in _REASONING_FIELDS if name in fields]
    return next((text for text in texts if text), "")


def _pop_training_flags(fields: dict[str, object], role: str) -> bool:
    """Remove a turn's flags such as `weight` and `masked`, and return whether they let the turn be trained.

    A flag that can't be honoured stays, so that the user is told of it among the unused fields. That is one whose value
    is no truth value, or one that asks to train a turn that is not the assistant's.
    """
    is_trained = True
    for name, value_when_trained in _TRAINING_FLAGS.items():
        if name not in fields:
            continue
        value = _TRUTH_VALUES.get(str(fields[name]).lower())
        asks_to_train = value == value_when_trained
        if value is None or (asks_to_train and role != "assistant"):
            continue

        del fields[name]
        if not asks_to_train:
            is_trained = False
    return is_trained
