"""Rows to examples. A format is one function, listed in `FORMATS` under the columns that announce it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.messages import read_messages, read_tools, system_text
from lit_ft.data.encoding.values import Cells, as_text, normal_name, parsed
from lit_ft.processing.chat import Message
from lit_ft.processing.images import MARKER

_PROMPTS = ("prompt", "question", "input")
_ANSWERS = ("completion", "answer", "output", "response")
_PAIR = ("chosen", "rejected")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def dialogue(cells: Cells) -> Example:
    """The `messages` of OpenAI, Anthropic and Bedrock, ShareGPT's `conversations` and Gemini's `contents`."""
    images: list[Any] = []
    return Example(messages=read_messages(cells.nested("messages", "conversations", "contents"), images), images=images)


def alpaca(cells: Cells) -> Example:
    messages = []
    for turn in cells.nested("history"):
        if not isinstance(turn, list | tuple) or len(turn) != 2:
            raise RowError("history must be a list of [instruction, reply] pairs")
        messages += _exchange(as_text(turn[0], "history"), as_text(turn[1], "history"))
    request = "\n".join(part for part in (cells.text("instruction"), cells.text("input")) if part)
    return Example(messages=messages + _exchange(request, cells.text(*_ANSWERS)))


def completion(cells: Cells) -> Example:
    prompt, answer = cells.get(*_PROMPTS), cells.get(*_ANSWERS)
    if not isinstance(prompt, list):
        return Example(messages=_exchange(cells.text(*_PROMPTS), cells.text(*_ANSWERS)), is_completion=True)
    images: list[Any] = []
    context = [{**message, "weight": 0} for message in read_messages(prompt, images)]
    replies = read_messages(answer, images) if isinstance(answer, list) else _exchange(None, cells.text(*_ANSWERS))
    return Example(messages=context + replies, images=images)


def preference(cells: Cells) -> Example:
    """A prompt with a `chosen` and a `rejected` answer, each as text or messages."""
    prompt, images = cells.get(*_PROMPTS), list[Any]()
    context = read_messages(prompt, images) if isinstance(prompt, list) else _exchange(cells.text(*_PROMPTS), None)
    answers = [
        (
            role,
            read_messages(given, images)
            if isinstance(given := cells.get(role), list)
            else _exchange(None, cells.text(role)),
        )
        for role in _PAIR
    ]
    messages = [{**message, "weight": 0} for message in context]
    return Example(messages=messages, images=images, is_completion=isinstance(prompt, str), answers=answers)


def plain_text(cells: Cells) -> Example:
    return Example(text=cells.text("text"))


def tokenized(cells: Cells) -> Example:
    """`input_ids`, with `labels` or a mask of what is trained. Without either, every token is."""
    ids, columns = (
        cells.nested("input_ids"),
        {name: cells.nested(name) for name in ("labels", "attention_mask", *_MASKS)},
    )
    for name, values in {"input_ids": ids, **columns}.items():
        if values and (len(values) != len(ids) or not all(isinstance(value, int) for value in values)):
            raise RowError(f"{name} must be a list with one whole number for each token")
    labels = columns["labels"] or ids
    for mask in filter(None, (columns[name] for name in _MASKS)):
        labels = [label if on else IGNORE for label, on in zip(labels, mask, strict=True)]
    trained = [at for at, label in enumerate(labels[:-1]) if label != IGNORE]
    if any(labels[at] != ids[at] for at in trained) and all(labels[at] == ids[at + 1] for at in trained):
        raise RowError("its labels are shifted already. Give each label at its own token's place")
    kept = [at for at, on in enumerate(columns["attention_mask"] or [1] * len(ids)) if on]
    return Example(tokens=Encoded("", [ids[at] for at in kept], [labels[at] for at in kept]))


FORMATS: dict[str, Callable[[Cells], Example]] = {
    "messages": dialogue,
    "conversations": dialogue,
    "instruction": alpaca,
    **dict.fromkeys(_PROMPTS, completion),
    "text": plain_text,
    "contents": dialogue,
    "input_ids": tokenized,
}
COLUMNS = (*FORMATS, *_ANSWERS, *_PAIR, "id", "system", "history", "tools", "image", "images", "labels")


def to_example(cells: Cells, wanted: str = "examples") -> Example | None:
    """The row as an example, or None if no format fits its columns. A row may hold more than the `wanted` kind."""
    # A mapped `input` is Alpaca's if there is an instruction beside it.
    names = [name for name in FORMATS if name != "input" or cells.first(["instruction"]) is None]
    name = cells.first(names)
    if name is None:
        return None
    is_pair = wanted == "pairs" and all(cells.first([role]) for role in _PAIR)
    example = preference(cells) if is_pair else FORMATS[name](cells)
    if example.text is None and example.tokens is None:
        _add_context(example, cells)
    _add_images(example, cells)
    row_id = cells.get("id")
    example.id = row_id if type(row_id) is int else "" if row_id is None else str(row_id)
    return example


def is_header(names: Iterable[str], columns: Mapping[str, str]) -> int:
    """How many of `names` are columns that we know or that the user mapped."""
    known = {*COLUMNS, *(normal_name(theirs) for theirs in columns.values())}
    return sum(normal_name(name) in known for name in names)


def _add_context(example: Example, cells: Cells) -> None:
    system = system_text(cells.get("system", "systeminstruction", "system_instruction"))
    if system and [message["content"] for message in example.messages[:1]] != [system]:
        example.messages.insert(0, {"role": "system", "content": system})
    bedrock = cells.get("toolconfig")
    example.tools = read_tools(cells.nested("tools") or (isinstance(bedrock, Mapping) and bedrock.get("tools")) or [])
    kwargs = cells.get("chat_template_kwargs") or {}
    kwargs = parsed(kwargs, "chat_template_kwargs") if isinstance(kwargs, str) else kwargs
    if not isinstance(kwargs, Mapping):
        raise RowError("chat_template_kwargs must be an object")
    example.template_kwargs = {str(name): value for name, value in kwargs.items()}
    example.is_completion = example.is_completion and not system and not example.tools


def _add_images(example: Example, cells: Cells) -> None:
    """A column's images go to the parts that have none of their own, or else to the markers, or else to the front."""
    given = cells.get("images", "image")
    given = parsed(given, "images") if isinstance(given, str) and given.startswith("[") else given
    images = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if example.images:
        example.images = [images.pop(0) if image is None and images else image for image in example.images]
    if any(image is None for image in example.images):
        raise RowError("has an image part, and no image for it")
    example.images += [image for image in images if image is not None]
    first = next((message for message in example.messages if message["role"] == "user"), None)
    if example.images and first is None:
        raise RowError("an image goes with a prompt or a user's turn, and this row has neither")
    if first and not any(MARKER in message["content"] for message in example.messages):
        first["content"] = MARKER * len(example.images) + first["content"]


def _exchange(request: str | None, reply: str | None) -> list[Message]:
    turns = (("user", request), ("assistant", reply))
    return [{"role": role, "content": content} for role, content in turns if content is not None]
