"""Recognises a row's format by its columns, and converts the row to an `Example`.

Each format is one function from `Cells` to an `Example`, listed in `FORMATS` under the columns that announce it.
"""

from collections.abc import Callable, Iterable, Mapping

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.data.encoding.choices import RIGHT_CHOICE_COLUMNS, question_to_score, show_choices
from lit_ft.data.encoding.column_names import ANSWER_COLUMNS, PROMPT_COLUMNS
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.extra_columns import add_dialogue_context, add_images, add_preference_label
from lit_ft.data.encoding.message_cells import parse_message_cells
from lit_ft.data.encoding.messages import as_untrained, is_dialogue, read_answer, read_messages, text_messages
from lit_ft.data.encoding.pairs import describe_missing_side, preferences
from lit_ft.data.encoding.prefill import mark_prefill
from lit_ft.data.encoding.prompts import (
    alpaca_prompt,
    dialogue,
    join_with_dialogue,
    plain_prompt,
    remove_repeated_prompt,
)
from lit_ft.data.encoding.scored_answers import UnusableScores
from lit_ft.data.encoding.values import Cells, normalize_name
from lit_ft.processing.chat import Message

_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")


def to_example(
    cells: Cells, wanted: str = "examples", is_scored: bool = False, raw_prompts: bool = False
) -> Example | None:
    """Return a row as an example, or None if no format fits its columns.

    Args:
        cells: The row's cells.
        wanted: The kind of rows that the loss takes: `examples`, `pairs` or `verdicts` (unpaired preferences). It
            decides for a row that holds more than one kind, such as a reply beside a preference pair.
        is_scored: Whether the row is in a validation or test set, where `choices` make it a question to score.
        raw_prompts: Whether a prompt and its completion are joined as they are, without a chat template.
    """
    format_column = _format_column(cells)
    prompt_column = _prompt_column(cells, format_column, is_scored)
    notes = parse_message_cells(cells, prompt_column, reads_transcripts=not raw_prompts)

    pair_defect = describe_missing_side(cells)
    try:
        example = preferences(cells, wants_pairs=wanted == "pairs", raw_prompts=raw_prompts)
    except UnusableScores as error:
        example = None
        pair_defect = str(error)

    if example is None:
        if format_column is None:
            if pair_defect:
                raise RowError(pair_defect)
            return None
        example = _single_example(cells, format_column, wanted, is_scored, raw_prompts)
        must_be_pair = wanted == "pairs" and not is_scored
        if pair_defect and (must_be_pair or not _has_something_to_train(example)):
            example.defect = pair_defect

    example.notes += notes
    example.is_cut_off = cells.get("finish_reason") == "length"
    if example.text is None and example.tokens is None:
        add_dialogue_context(example, cells)
    add_images(example, cells)

    row_id = cells.get("id")
    if row_id is not None:
        example.id = row_id if type(row_id) is int else str(row_id)
    return example


def _has_something_to_train(example: Example) -> bool:
    """Return whether an example has a text, tokens, or a reply that is not part of its prompt."""
    if example.text is not None or example.tokens is not None:
        return True
    return any(message["role"] == "assistant" and message.get("weight") != 0 for message in example.messages)


def _single_example(cells: Cells, format_column: str, wanted: str, is_scored: bool, raw_prompts: bool) -> Example:
    """Convert a row that is no preference pair."""
    if is_scored and _is_multiple_choice(cells, format_column):
        return question_to_score(cells)

    convert = prediction if _is_prediction(cells, format_column) else FORMATS[format_column]
    example = convert(cells)
    if convert is completion and len(example.messages) > 1:
        remove_repeated_prompt(example, [example.messages[1:]], raw_prompts)
    if cells.peek("choices") and convert in (alpaca, completion):
        show_choices(example, cells, label_may_be_answer=wanted == "examples")
    add_preference_label(example, cells, wanted, is_scored)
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


def _prompt_column(cells: Cells, format_column: str | None, is_scored: bool) -> str | None:
    """Return the one column whose cell may hold the prompt's messages, or None if the format has no such column."""
    if format_column is None:
        return "context" if cells.has("context") else None
    if _is_prediction(cells, format_column) or (is_scored and _is_multiple_choice(cells, format_column)):
        return None
    return format_column if format_column in PROMPT_COLUMNS else None


def _is_multiple_choice(cells: Cells, format_column: str) -> bool:
    """Return whether the row is a question with choices, and says which of them is right."""
    if cells.has(*ANSWER_COLUMNS) and not cells.has("answer", "label"):
        return False  # a completion is scored as such, even beside ARC's `answerKey`
    return cells.has("choices") and cells.has(*RIGHT_CHOICE_COLUMNS) and format_column in PROMPT_COLUMNS


def _is_prediction(cells: Cells, format_column: str) -> bool:
    """Return whether the row was written by `lit-ft predict`, and doesn't just have a column called `prediction`."""
    if format_column != "prompt" or not cells.has("prediction"):
        return False
    return cells.has("finish_reason") or not cells.has(*ANSWER_COLUMNS)


def alpaca(cells: Cells) -> Example:
    """Convert an Alpaca row: an `instruction`, an optional `input`, an answer, and any earlier `history`."""
    example = alpaca_prompt(cells)
    example.messages += text_messages(assistant=cells.text(*ANSWER_COLUMNS))
    return example


def completion(cells: Cells) -> Example:
    """Convert a prompt and its completion, as texts or as lists of messages. Only the completion is trained."""
    example = plain_prompt(cells)
    answer_cell = cells.get(*ANSWER_COLUMNS)
    images: list[object] = []
    if is_dialogue(answer_cell) or (isinstance(answer_cell, list) and not example.is_completion):
        answer = read_answer(answer_cell, "completion", images)
        example.is_completion = False
    else:
        answer = text_messages(assistant=cells.text(*ANSWER_COLUMNS))

    if answer_start := _end_of_prompt_in(answer, example.messages):
        join_with_dialogue(example, answer, images, answer_start)
        answer = answer[answer_start:]
    else:
        example.images += images
        mark_prefill(example.messages, [answer])
    example.messages += answer
    return example


def _end_of_prompt_in(answer: list[Message], prompt: list[Message]) -> int:
    """Return how many messages repeat the prompt in a completion that is the whole dialogue, or 0 in any other."""
    if not (answer and prompt) or answer[0]["role"] == "assistant" or prompt[-1]["role"] != "user":
        return 0
    request = prompt[-1]["content"].strip()
    ends = [
        end
        for end, message in enumerate(answer, 1)
        if message["role"] == "user" and message["content"].strip() == request
    ]
    return len(prompt) if len(prompt) in ends else min(ends, default=0)


def plain_text(cells: Cells) -> Example:
    """Convert a row with a `text`, all of which is trained."""
    return Example(text=cells.text("text"))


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
    if context and str(cells.get("prompt")).endswith(context[-1]["content"].lstrip()):
        mark_prefill(context, answers=[])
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
    "margin",
)
"""Our column names, to which `data.columns` can map the user's."""
