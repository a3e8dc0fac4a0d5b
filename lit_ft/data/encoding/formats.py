"""Recognises a row's format by its columns, and converts the row to an `Example`.

Each format is one function from `Cells` to an `Example`, listed in `FORMATS` under the columns that announce it.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.data.encoding.choices import RIGHT_CHOICE_COLUMNS, question_to_score, show_choices
from lit_ft.data.encoding.column_names import ANSWER_COLUMNS, CHOSEN_COLUMNS, PROMPT_COLUMNS, REJECTED_COLUMNS
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.extra_columns import add_dialogue_context, add_images, add_preference_label
from lit_ft.data.encoding.messages import as_untrained, read_messages, read_tools, text_messages
from lit_ft.data.encoding.values import Cells, as_text, normalize_name
from lit_ft.processing.chat import Message

_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_COLUMNS_WITHOUT_PROMPT = ("text", "input_ids")  # these formats hold the whole sequence in one column
# The last word of a text, with the space before it. Thai, Lao, Tibetan, Burmese, Khmer and CJK characters don't count,
# since those scripts put no spaces between words.
_LAST_WORD = re.compile(r"\s*[^\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef]{0,40}\Z")


def to_example(cells: Cells, wanted: str = "examples", is_scored: bool = False) -> Example | None:
    """Return a row as an example, or None if no format fits its columns.

    Args:
        cells: The row's cells.
        wanted: The kind of rows that the loss takes: `examples`, `pairs` or `verdicts` (unpaired preferences). It
            decides for a row that holds more than one kind, such as a reply beside a preference pair.
        is_scored: Whether the row is in a validation or test set, where `choices` make it a question to score.
    """
    format_column = _format_column(cells)
    if _is_preference_pair(cells, format_column, wanted):
        example = preference_pair(cells)
    elif format_column is None:
        return None
    elif is_scored and _is_multiple_choice(cells, format_column):
        example = question_to_score(cells)
    else:
        convert = prediction if _is_prediction(cells, format_column) else FORMATS[format_column]
        example = convert(cells)
        if cells.peek("choices") and convert in (alpaca, completion):
            show_choices(example, cells, label_may_be_answer=wanted == "examples")
        add_preference_label(example, cells, wanted, is_scored)

    example.is_cut_off = cells.get("finish_reason") == "length"
    if example.text is None and example.tokens is None:
        add_dialogue_context(example, cells)
    add_images(example, cells)

    row_id = cells.get("id")
    if row_id is not None:
        example.id = row_id if type(row_id) is int else str(row_id)
    return example


def count_known_columns(names: Iterable[str], columns: Mapping[str, str]) -> int:
    """Count the names that are in `COLUMNS`, or that the user mapped to one of those in `columns` (`data.columns`).

    The file readers use this to tell a table's header from the lines above it, and a row from a dialogue's turn.
    """
    known_names = {*COLUMNS, *(normalize_name(user_column) for user_column in columns.values())}
    return sum(normalize_name(name) in known_names for name in names)


def _format_column(cells: Cells) -> str | None:
    """Return the key of `FORMATS` that announces the row's format, or None if the row has no such column."""
    candidates = list(FORMATS)
    if cells.has("instruction"):
        candidates.remove("input")  # it is Alpaca's second column here, even if the user mapped it
    return cells.first(candidates)


def _has_answer(cells: Cells, format_column: str | None) -> bool:
    """Return whether the row has an answer column beside its prompt, or is a text or tokens, which need none."""
    if format_column is None:
        return False
    return format_column in _COLUMNS_WITHOUT_PROMPT or cells.has(*ANSWER_COLUMNS)


def _is_preference_pair(cells: Cells, format_column: str | None, wanted: str) -> bool:
    """Return whether to read the row as a pair: it has one, and pairs are wanted or it has no other reply to train."""
    if not (cells.has(*CHOSEN_COLUMNS) and cells.has(*REJECTED_COLUMNS)):
        return False
    if wanted == "pairs":
        return True
    return not (_has_answer(cells, format_column) or _has_dialogue_ending_in_reply(cells))


def _has_dialogue_ending_in_reply(cells: Cells) -> bool:
    """Return whether the row has `messages` or `conversations` whose last message is the assistant's."""
    turns = cells.nested("messages", "conversations")
    return bool(turns) and read_messages(turns, images=[])[-1]["role"] == "assistant"


def _is_multiple_choice(cells: Cells, format_column: str) -> bool:
    """Return whether the row is a question with choices, and says which of them is right."""
    return cells.has("choices") and cells.has(*RIGHT_CHOICE_COLUMNS) and format_column in PROMPT_COLUMNS


def _is_prediction(cells: Cells, format_column: str) -> bool:
    """Return whether the row was written by `lit-ft predict`, and doesn't just have a column called `prediction`."""
    if format_column != "prompt" or not cells.has("prediction"):
        return False
    return cells.has("finish_reason") or not _has_answer(cells, format_column)


def dialogue(cells: Cells) -> Example:
    """Convert the `messages` of OpenAI, Anthropic and Bedrock, ShareGPT's `conversations` or Gemini's `contents`."""
    images: list[object] = []
    messages = read_messages(cells.nested("messages", "conversations", "contents"), images)
    return Example(messages=messages, images=images)


def alpaca(cells: Cells) -> Example:
    """Convert an Alpaca row: an `instruction`, an optional `input`, an answer, and any earlier `history`."""
    messages = []
    for exchange in cells.nested("history"):
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise RowError("history must be a list of [instruction, reply] pairs")
        messages += text_messages(user=as_text(exchange[0], "history"), assistant=as_text(exchange[1], "history"))

    request = "\n".join(text for text in (cells.text("instruction"), cells.text("input")) if text)
    messages += text_messages(user=request, assistant=cells.text(*ANSWER_COLUMNS))
    return Example(messages=messages)


def completion(cells: Cells) -> Example:
    """Convert a prompt and its completion, as texts or as lists of messages. Only the completion is trained."""
    prompt = cells.get(*PROMPT_COLUMNS)
    answer = cells.get(*ANSWER_COLUMNS)
    if not isinstance(prompt, list):
        messages = text_messages(user=cells.text(*PROMPT_COLUMNS), assistant=cells.text(*ANSWER_COLUMNS))
        return Example(messages=messages, is_completion=True)

    images: list[object] = []
    messages = as_untrained(read_messages(prompt, images))
    if isinstance(answer, list):
        messages += read_messages(answer, images)
    else:
        messages += text_messages(assistant=cells.text(*ANSWER_COLUMNS))
    return Example(messages=messages, images=images)


def plain_text(cells: Cells) -> Example:
    """Convert a row with a `text`, all of which is trained."""
    return Example(text=cells.text("text"))


def preference_pair(cells: Cells) -> Example:
    """Convert a `chosen` and a `rejected` answer, each a text or messages.

    Their prompt is in the row's other columns, in any format, or else it is the start that the two have in common.
    """
    prompt_column = cells.first(name for name in FORMATS if name not in _COLUMNS_WITHOUT_PROMPT)
    example = _prompt_of_pair(cells, prompt_column)
    chosen_cell = cells.get(*CHOSEN_COLUMNS)
    rejected_cell = cells.get(*REJECTED_COLUMNS)

    if prompt_column is None and isinstance(chosen_cell, str) and isinstance(rejected_cell, str):
        prompt = _common_words(chosen_cell, rejected_cell)
        example = Example(messages=text_messages(user=prompt), is_completion=True, is_templated=True)
        chosen_cell = chosen_cell[len(prompt) :]
        rejected_cell = rejected_cell[len(prompt) :]

    chosen_images: list[object] = []
    chosen = _read_answer(chosen_cell, "chosen", chosen_images)
    rejected = _read_answer(rejected_cell, "rejected", images=[])
    if not (chosen and rejected):
        raise RowError("an answer has no messages")

    if chosen[0]["role"] != "assistant":
        # The answers are whole dialogues, so any prompt beside them only repeats their start.
        prompt_length = _common_message_count(chosen, rejected)
        example.messages = chosen[:prompt_length]
        example.images = chosen_images
        example.is_completion = False
        chosen = chosen[prompt_length:]
        rejected = rejected[prompt_length:]
    elif example.messages and example.messages[-1]["role"] == "assistant":
        del example.messages[-1]  # the row's answer for supervised training

    if not example.messages or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise RowError("chosen and rejected must answer the same prompt")
    example.messages = as_untrained(example.messages)
    example.answers = [("chosen", chosen), ("rejected", rejected)]
    return example


def _prompt_of_pair(cells: Cells, prompt_column: str | None) -> Example:
    """Return an example of what a preference row holds beside its two answers. It is empty if there is no prompt."""
    openai_request = cells.get("input")
    if isinstance(openai_request, Mapping):
        images: list[object] = []
        messages = read_messages(openai_request.get("messages") or [], images)
        tools = read_tools(openai_request.get("tools") or [])
        return Example(messages=messages, tools=tools, images=images)
    return FORMATS[prompt_column](cells) if prompt_column else Example()


def _read_answer(cell: object, column: str, images: list[object]) -> list[Message]:
    """Return the messages of one side of a pair, whose cell holds a text, one turn or a list of turns.

    Their images are appended to `images`. `column` names the cell in an error.
    """
    if isinstance(cell, Mapping):
        return read_messages([cell], images)
    if isinstance(cell, list):
        return read_messages(cell, images)
    return text_messages(assistant=as_text(cell, column))


def _common_words(first: str, second: str) -> str:
    """Return the start that two texts share, up to the space before the word in which they differ.

    This is the prompt of a pair whose `chosen` and `rejected` texts each begin with it.
    """
    common_start = os.path.commonprefix([first, second])  # noqa: RUF071
    return _LAST_WORD.sub("", common_start, count=1)


def _common_message_count(first: list[Message], second: list[Message]) -> int:
    """Count the equal messages at the start of two dialogues, leaving at least one message of each."""
    for index, (first_message, second_message) in enumerate(zip(first, second, strict=False)):
        if first_message != second_message:
            return index
    return min(len(first), len(second)) - 1


def prediction(cells: Cells) -> Example:
    """Convert a row that `lit-ft predict` wrote, so that a model can be trained on its own or on corrected answers.

    The reply is the row's `prediction`, unless the user has mapped or added a column with another answer.
    """
    # `predict` writes an `answer` itself, so that column is a correction only if the user mapped it.
    is_corrected = not cells.mapped.isdisjoint(ANSWER_COLUMNS) or cells.has("completion", "output", "response")
    reply = cells.text("completion", "output", "response", "answer") if is_corrected else cells.text("prediction")

    input_turns = cells.get("input")
    if not isinstance(input_turns, list):
        messages = text_messages(user=cells.text("prompt"), assistant=reply)
        return Example(messages=messages, is_completion=True, is_templated=True)

    context = as_untrained(read_messages(input_turns, images=[]))
    if is_corrected or cells.get("finish_reason") == "length" or not cells.has("answer"):
        return Example(messages=context + text_messages(assistant=reply))

    # A finished prediction is rebuilt from its parsed pieces, which the chat template then writes in its own way.
    reply_turn = {
        "role": "assistant",
        "content": cells.text("answer"),
        "reasoning": cells.text("reasoning"),
        "tool_calls": cells.nested("tool_calls"),
    }
    return Example(messages=context + read_messages([reply_turn], images=[]))


def tokenized(cells: Cells) -> Example:
    """Convert `input_ids` with `labels` or a mask of the trained tokens. Without either, every token is trained."""
    columns = {name: cells.nested(name) for name in ("input_ids", "labels", "attention_mask", *_MASK_COLUMNS)}
    input_ids = columns["input_ids"]
    for name, values in columns.items():
        if values and (len(values) != len(input_ids) or not all(isinstance(value, int) for value in values)):
            raise RowError(f"{name} must be a list with one whole number for each token")

    labels = columns["labels"] or input_ids
    for name in _MASK_COLUMNS:
        if mask := columns[name]:
            labels = [label if is_trained else IGNORE for label, is_trained in zip(labels, mask, strict=True)]
    if _are_shifted(labels, input_ids):
        raise RowError("its labels are shifted already. Give each label at its own token's place")

    attention_mask = columns["attention_mask"] or [1] * len(input_ids)
    unpadded_positions = [position for position, is_attended in enumerate(attention_mask) if is_attended]
    unpadded_ids = [input_ids[position] for position in unpadded_positions]
    unpadded_labels = [labels[position] for position in unpadded_positions]
    return Example(tokens=Encoded("", unpadded_ids, unpadded_labels))


def _are_shifted(labels: list[int], input_ids: list[int]) -> bool:
    """Return whether every label is the id of the next token, and not of the token at its own position."""
    trained_positions = [position for position, label in enumerate(labels[:-1]) if label != IGNORE]
    if all(labels[position] == input_ids[position] for position in trained_positions):
        return False
    return all(labels[position] == input_ids[position + 1] for position in trained_positions)


FORMATS: dict[str, Callable[[Cells], Example]] = {
    "messages": dialogue,
    "conversations": dialogue,
    "instruction": alpaca,
    **dict.fromkeys(PROMPT_COLUMNS, completion),
    "text": plain_text,
    "contents": dialogue,
    "input_ids": tokenized,
}
"""The function that converts each format, by the column that announces it. If a row has several, the first wins."""

COLUMNS = (
    *FORMATS,
    *ANSWER_COLUMNS,
    "chosen",
    "rejected",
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
"""Our column names, to which `data.columns` can map the user's."""
