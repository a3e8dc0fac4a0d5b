"""Rows to examples. A format is one function, listed in `FORMATS` under the columns that announce it."""

import os
import re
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
_SIDES = {"chosen": ("chosen", "preferred_output"), "rejected": ("rejected", "non_preferred_output")}
_VERDICTS = {"true": "chosen", "1": "chosen", "false": "rejected", "0": "rejected"}
_LAST_WORD = re.compile(
    r"\s*[^\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef]{0,40}\Z"
)  # of a script with spaces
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
    """A `chosen` and a `rejected` answer, as text or messages, after a prompt in any format or a common start."""
    name = cells.first(name for name in FORMATS if name not in ("text", "input_ids"))
    if isinstance(request := cells.get("input"), Mapping):  # OpenAI's
        images: list[Any] = []
        example = Example(messages=read_messages(request.get("messages") or [], images), images=images)
        example.tools = read_tools(request.get("tools") or [])
    else:
        example = FORMATS[name](cells) if name else Example()
    given = [cells.get(*names) for names in _SIDES.values()]
    if name is None and all(isinstance(one, str) for one in given):  # two texts, which part where a word differs
        start = _LAST_WORD.sub("", os.path.commonprefix(given), count=1)  # noqa: RUF071
        example = Example(messages=_exchange(start, None), is_completion=True, is_templated=True)
        given = [one[len(start) :] for one in given]
    own_images: list[list[Any]] = [[], []]
    sides = [
        read_messages([one] if isinstance(one, Mapping) else one, images)
        if isinstance(one, Mapping | list)
        else _exchange(None, as_text(one, role))
        for one, role, images in zip(given, _SIDES, own_images, strict=True)
    ]
    if not all(sides):
        raise RowError("an answer has no messages")
    common = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
    if sides[0][0]["role"] != "assistant":  # whole dialogues, which any prompt beside them only repeats
        example.messages, example.images, example.is_completion = sides[0][:common], own_images[0], False
        sides = [side[common:] for side in sides]
    elif example.messages[-1:] and example.messages[-1]["role"] == "assistant":
        del example.messages[-1]  # an answer for supervised training
    if not example.messages or any(side[0]["role"] != "assistant" for side in sides):
        raise RowError("chosen and rejected must answer the same prompt")
    example.messages = [{**message, "weight": 0} for message in example.messages]
    example.answers = list(zip(_SIDES, sides, strict=True))
    return example


def multiple_choice(cells: Cells) -> Example:
    """`answer` is the right choice's index from 0, its text, or its letter."""
    choices = [as_text(choice, "choices") or "" for choice in cells.nested("choices")]
    answer, texts = cells.get("answer", "label"), [choice.strip() for choice in choices]
    answer = int(answer) if isinstance(answer, float) and answer.is_integer() else answer  # as pandas may save it
    if len(choices) < 2 or not all(texts):
        raise RowError("choices must be two or more texts")
    numbers, letters = [str(at) for at in range(len(texts))], [chr(ord("A") + at) for at in range(len(texts))]
    ways = [numbers] if type(answer) is int else [texts, numbers, letters]
    found = {way.index(str(answer).strip()) for way in ways if str(answer).strip() in way}
    if len(found) != 1:
        raise RowError(f"the answer {answer!r} must name one of the {len(texts)} choices: give its index from 0")
    return Example(text=cells.text(*_PROMPTS), choices=[(choice, at in found) for at, choice in enumerate(choices)])


def prediction(cells: Cells) -> Example:
    """A row that `predict` wrote. Its prediction is the reply, unless the user has named or added another."""
    is_corrected = cells.mapped & {*_ANSWERS} or cells.first(name for name in _ANSWERS if name != "answer")
    reply, request = (
        cells.text(*(("completion", "output", "response", "answer") if is_corrected else ["prediction"])),
        cells.get("input"),
    )
    if not isinstance(request, list):
        return Example(messages=_exchange(cells.text("prompt"), reply), is_completion=True, is_templated=True)
    context = [{**message, "weight": 0} for message in read_messages(request, [])]
    if is_corrected or cells.get("finish_reason") == "length" or cells.first(["answer"]) is None:
        return Example(messages=context + _exchange(None, reply))
    parts = {
        "content": cells.text("answer"),
        "reasoning": cells.text("reasoning"),
        "tool_calls": cells.nested("tool_calls"),
    }
    return Example(messages=context + read_messages([{"role": "assistant", **parts}], []))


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
COLUMNS = (
    *FORMATS,
    *_ANSWERS,
    *_SIDES,
    "label",
    "choices",
    "id",
    "system",
    "history",
    "tools",
    "image",
    "images",
    "labels",
)


def to_example(cells: Cells, wanted: str = "examples", is_scored: bool = False) -> Example | None:
    """The row as an example, or None if no format fits its columns. A row may hold more than the `wanted` kind."""
    # A mapped `input` is Alpaca's if there is an instruction beside it.
    names = [name for name in FORMATS if name != "input" or cells.first(["instruction"]) is None]
    name = cells.first(names)
    has_answer = name is not None and (cells.first(_ANSWERS) or name in ("text", "input_ids"))
    if all(cells.first(names) for names in _SIDES.values()) and (
        wanted == "pairs" or not (has_answer or _is_whole(cells))
    ):
        example = preference(cells)
    elif name is None:
        return None
    elif (
        cells.first(["choices"])
        and cells.first(["answer", "label"])
        and FORMATS[name] is completion
        and (is_scored or type(cells.get("answer")) is int)
    ):
        example = multiple_choice(cells)
    else:
        is_ours = (
            name == "prompt" and cells.first(["prediction"]) and (cells.first(["finish_reason"]) or not has_answer)
        )
        example = prediction(cells) if is_ours else FORMATS[name](cells)
        _add_verdict(example, cells, wanted)
    example.is_cut_off = cells.get("finish_reason") == "length"
    if example.text is None and example.tokens is None:
        _add_context(example, cells)
    _add_images(example, cells)
    row_id = cells.get("id")
    example.id = row_id if type(row_id) is int else "" if row_id is None else str(row_id)
    return example


def _is_whole(cells: Cells) -> bool:
    """Whether the row has a dialogue that ends in a reply, beside its pair."""
    turns = cells.nested("messages", "conversations")
    return bool(turns) and read_messages(turns, [])[-1]["role"] == "assistant"


def _add_verdict(example: Example, cells: Cells, wanted: str) -> None:
    """KTO's. Where it isn't wanted, a `label` that is no truth value is some other column."""
    name = cells.first(["kto_tag", "label"])
    if name is None or not example.messages or not (wanted == "verdicts" or name == "kto_tag" or cells.is_bool(name)):
        return
    if (role := _VERDICTS.get(str(cells.get(name)).strip().lower().removesuffix(".0"))) is None:
        raise RowError(f"{name} must be true or false, not {cells.get(name)!r}")
    example.role = role
    example.messages[:-1] = [{**message, "weight": 0} for message in example.messages[:-1]]


def is_header(names: Iterable[str], columns: Mapping[str, str]) -> int:
    """How many of `names` are columns that we know or that the user mapped."""
    known = {*COLUMNS, *(normal_name(theirs) for theirs in columns.values())}
    return sum(normal_name(name) in known for name in names)


def _add_context(example: Example, cells: Cells) -> None:
    system = system_text(cells.get("system", "systeminstruction", "system_instruction"))
    if system and [message["content"] for message in example.messages[:1]] != [system]:
        example.messages.insert(0, {"role": "system", "content": system})
    bedrock = cells.get("toolconfig")
    example.tools = example.tools or read_tools(
        cells.nested("tools") or (isinstance(bedrock, Mapping) and bedrock.get("tools")) or []
    )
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
