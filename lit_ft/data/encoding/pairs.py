"""Converts a row that prefers some answers to others, of which the simplest is a `chosen` and a `rejected` one."""

import itertools
import os
import re
from collections.abc import Mapping

from lit_ft.data.encoding.column_names import (
    ANSWER_COLUMNS,
    CHOSEN_COLUMNS,
    DIALOGUE_COLUMNS,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
)
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.messages import as_untrained, read_answer, read_messages, read_tools, role_of, text_messages
from lit_ft.data.encoding.prefill import mark_prefill
from lit_ft.data.encoding.prompts import (
    alpaca_prompt,
    dialogue,
    join_with_dialogue,
    plain_prompt,
    remove_repeated_prompt,
)
from lit_ft.data.encoding.scored_answers import ScoredAnswer, take_scored_answers
from lit_ft.data.encoding.values import Cells
from lit_ft.processing.chat import Message

_PROMPT_OF_PAIR_COLUMNS = ("messages", "conversations", "instruction", *PROMPT_COLUMNS, "contents")
# The last word of a text, with the space before it. Thai, Lao, Tibetan, Burmese, Khmer and CJK characters don't count,
# since those scripts put no spaces between words.
_LAST_WORD = re.compile(r"\s*[^\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef]{0,40}\Z")


def preferences(cells: Cells, wants_pairs: bool, raw_prompts: bool) -> Example | None:
    """Convert a row's answers and their prompt, or return None if the row prefers no answer to another.

    The prompt is in the row's other columns, in any format, or else it is the start that the answers have in common.

    Args:
        cells: The row's cells.
        wants_pairs: Whether the loss takes pairs. If not, a row that also has a reply to train is not read as one.
        raw_prompts: Whether a prompt and its answer are joined as they are, without a chat template.
    """
    if not wants_pairs and _has_reply(cells):
        return None
    scored_answers = _chosen_and_rejected(cells) or take_scored_answers(cells)
    if not scored_answers:
        return None

    for answer in scored_answers:
        cells.mark_read(answer.column)
    prompt_column = cells.first(_PROMPT_OF_PAIR_COLUMNS)
    example = _read_prompt(cells, prompt_column)
    texts = [answer.cell for answer in scored_answers if isinstance(answer.cell, str)]
    if prompt_column is None and not example.messages and len(texts) == len(scored_answers):
        prompt = _common_words(texts)
        example = Example(messages=text_messages(user=prompt), is_completion=True, is_templated=True)
        scored_answers = [answer._replace(cell=str(answer.cell).removeprefix(prompt)) for answer in scored_answers]

    _add_answers(example, scored_answers, prompt_column)
    if not example.is_templated:
        remove_repeated_prompt(example, example.answers, raw_prompts)
    _add_pairs(example, [answer.merit for answer in scored_answers])
    return example


def _has_reply(cells: Cells) -> bool:
    """Return whether a row has something for supervised training: a prompt's answer, a last reply, or a text."""
    format_column = cells.first((*_PROMPT_OF_PAIR_COLUMNS, "text", "input_ids"))
    if format_column is None:
        return False
    if format_column in ("text", "input_ids"):
        return True
    return cells.has(*ANSWER_COLUMNS) or _last_reply(cells) is not None


def describe_missing_side(cells: Cells) -> str | None:
    """Return the cause for which a row with only one side of a pair can't be trained on, or None for any other row."""
    chosen_column = cells.first(CHOSEN_COLUMNS)
    rejected_column = cells.first(REJECTED_COLUMNS)
    if chosen_column and not rejected_column:
        return f"has {chosen_column} and no rejected answer, and a pair needs both"
    if rejected_column and not chosen_column:
        return f"has {rejected_column} and no chosen answer, and a pair needs both"
    return None


def _chosen_and_rejected(cells: Cells) -> list[ScoredAnswer]:
    """Return the two sides of a pair, or nothing. Beside ms-swift's `rejected_response`, the row's reply is chosen."""
    chosen_column = cells.first(CHOSEN_COLUMNS)
    rejected_column = cells.first(REJECTED_COLUMNS)
    if rejected_column == "rejected_response":
        chosen_column = chosen_column or cells.first(ANSWER_COLUMNS)
        if chosen_column is None and (reply := _last_reply(cells)):
            return [
                ScoredAnswer(reply, 1, str(cells.first(DIALOGUE_COLUMNS))),
                ScoredAnswer(cells.peek(rejected_column), 0, rejected_column),
            ]

    if chosen_column is None or rejected_column is None:
        return []
    return [
        ScoredAnswer(cells.peek(chosen_column), 1, chosen_column),
        ScoredAnswer(cells.peek(rejected_column), 0, rejected_column),
    ]


def _last_reply(cells: Cells) -> object:
    """Return the last turn of the row's dialogue if it is the assistant's, or else None."""
    if cells.first((*_PROMPT_OF_PAIR_COLUMNS, "text")) not in DIALOGUE_COLUMNS:
        return None
    turns = cells.nested(*DIALOGUE_COLUMNS)
    if not turns or role_of(turns[-1]) != "assistant" or turns[-1].get("candidates"):
        return None
    return turns[-1]


def _read_prompt(cells: Cells, prompt_column: str | None) -> Example:
    """Return an example of what a row holds beside its answers. It is empty if there is no prompt."""
    openai_request = cells.peek("input")
    if isinstance(openai_request, Mapping):
        cells.mark_read("input")
        images: list[object] = []
        messages = read_messages(openai_request.get("messages") or [], images)
        tools = read_tools(openai_request.get("tools") or [])
        return Example(messages=messages, tools=tools, images=images)

    if prompt_column in DIALOGUE_COLUMNS:
        return dialogue(cells)
    if cells.has("instruction") and prompt_column in ("instruction", "input"):
        return alpaca_prompt(cells)
    if prompt_column:
        return plain_prompt(cells)
    # NeMo RL and HelpSteer call the prompt `context`. Beside `chosen` and `rejected`, that may as well be a passage.
    if cells.has("context") and not cells.has(*CHOSEN_COLUMNS):
        return plain_prompt(cells, ["context"])
    return Example()


def _add_answers(example: Example, scored_answers: list[ScoredAnswer], prompt_column: str | None) -> None:
    """Read the answers into an example that has the prompt, so that each of them continues its `messages`."""
    first_images: list[object] = []
    answers = [
        read_answer(answer.cell, answer.column, images=[] if index else first_images)
        for index, answer in enumerate(scored_answers)
    ]
    if not all(answers):
        raise RowError("an answer has no messages")

    if answers[0][0]["role"] != "assistant":
        prompt_length = min(_common_message_count(answers[0], answer) for answer in answers[1:])
        join_with_dialogue(example, answers[0], first_images, prompt_length)
        answers = [answer[prompt_length:] for answer in answers]
    elif prompt_column not in DIALOGUE_COLUMNS:
        mark_prefill(example.messages, answers)
    elif example.messages and example.messages[-1]["role"] == "assistant":
        del example.messages[-1]  # the row's answer for supervised training

    if not example.messages or any(answer[0]["role"] != "assistant" for answer in answers):
        raise RowError("chosen and rejected must answer the same prompt")
    example.messages = as_untrained(example.messages)
    example.answers = answers

    for answer, scored_answer in zip(answers, scored_answers, strict=True):
        if not any(message["content"].strip() or message.get("tool_calls") for message in answer):
            example.defect = f"the answer in {scored_answer.column} is empty, and a pair needs both"


def _add_pairs(example: Example, merits: list[float]) -> None:
    """Put an example's answers in order with the best first, and pair each with every worse one."""
    order = sorted(range(len(merits)), key=merits.__getitem__, reverse=True)
    example.answers = [example.answers[index] for index in order]
    merits = sorted(merits, reverse=True)

    all_pairs = list(itertools.combinations(range(len(merits)), 2))
    example.pairs = [(better, worse) for better, worse in all_pairs if merits[better] > merits[worse]]
    if not example.pairs:
        example.notes.append(("left out as a tie", "its answers are tied, so it gives no pair"))
    elif len(example.pairs) < len(all_pairs):
        example.notes.append(("with a tie", "some of its answers are tied, and those give no pair"))


def _common_words(texts: list[str]) -> str:
    """Return the start that some texts share, up to the space before the word in which they differ.

    This is the prompt of a pair whose `chosen` and `rejected` texts each begin with it.
    """
    common_start = os.path.commonprefix(texts)  # noqa: RUF071
    return _LAST_WORD.sub("", common_start, count=1)


def _common_message_count(first: list[Message], second: list[Message]) -> int:
    """Count the equal messages at the start of two dialogues, leaving at least one message of each."""
    for index, (first_message, second_message) in enumerate(zip(first, second, strict=False)):
        if first_message != second_message:
            return index
    return min(len(first), len(second)) - 1
