"""Reads multiple-choice questions, which are scored in a validation or test set and trained on anywhere else.

A choice's *label* is what an answer calls it, such as `B` or `1`. Some data sets, such as ARC, store their labels.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lit_ft.data.encoding.column_names import ANSWER_COLUMNS, PROMPT_COLUMNS
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.messages import text_messages
from lit_ft.data.encoding.values import Cells, as_text, parse_json

RIGHT_CHOICE_COLUMNS = ("answer", "answerkey", "label")
_UNLABELLED = "-1"  # as test sets on the Hub hide their answers


@dataclass
class _Choices:
    """The texts of a question's choices, and their labels if the row has any."""

    texts: list[str]
    stored_labels: list[object]

    @property
    def numbers(self) -> list[str]:
        """The labels that count from 0."""
        return [str(index) for index in range(len(self.texts))]

    @property
    def labels(self) -> list[str]:
        """The row's own labels, or else letters."""
        letters = [chr(ord("A") + index) for index in range(len(self.texts))]
        return [str(label).strip() for label in self.stored_labels] or letters

    def index_of(self, answer: object) -> int:
        """Return the index of the choice that an answer names. An answer that could name two of them is refused."""
        answer_text = str(answer).strip()
        texts = [text.strip() for text in self.texts]
        if answer in self.stored_labels or (self.stored_labels and type(answer) is str and answer_text in self.labels):
            namings = [self.labels]
        elif type(answer) is int:
            namings = [self.numbers]
        elif any(label.isdigit() for label in self.labels):
            namings = [texts]  # a number that is none of the row's labels must not be counted from 0
        else:
            namings = [texts, self.numbers, self.labels]

        indices = {names.index(answer_text) for names in namings if answer_text in names}
        if len(indices) != 1:
            advice = f"one of {', '.join(self.labels)}" if self.stored_labels else "its index from 0"
            raise RowError(f"the answer {answer!r} must name one of the {len(texts)} choices: give {advice}")
        return indices.pop()


def question_to_score(cells: Cells) -> Example:
    """Convert a question with `choices`, whose answer is the right choice's index from 0, its label or its text."""
    choices = _read_choices(cells)
    right_index = choices.index_of(_read_answer(cells, RIGHT_CHOICE_COLUMNS))
    marked_choices = [(text, index == right_index) for index, text in enumerate(choices.texts)]
    return Example(text=cells.text(*PROMPT_COLUMNS), choices=marked_choices)


def show_choices(example: Example, cells: Cells, label_may_be_answer: bool) -> None:
    """List a row's choices under its question, so that the model sees what the answer refers to.

    The answer is trained as the row has it, so the choices are numbered for an index, and get labels otherwise. A
    question that shows them already is left alone, and so is a row whose `choices` are not texts.
    """
    question = next((message for message in reversed(example.messages) if message["role"] == "user"), None)
    if question is None:
        return
    try:
        choices = _read_choices(cells)
    except RowError as error:
        example.notes.append(("with choices left out", str(error)))
        return

    answer_columns: tuple[str, ...] = ANSWER_COLUMNS
    if not cells.has(*ANSWER_COLUMNS):
        answer_columns = ("answerkey", "label") if label_may_be_answer else ("answerkey",)
        if (label := cells.text(*answer_columns)) != _UNLABELLED:
            example.messages += text_messages(assistant=label)

    answer = _read_answer(cells, answer_columns)
    if not _are_shown(choices, question["content"], answer):
        labels = _labels_for(choices, answer)
        lines = [f"{label}. {text.strip()}\n" for label, text in zip(labels, choices.texts, strict=True)]
        question["content"] = question["content"].rstrip() + "\n" + "".join(lines)


def _labels_for(choices: _Choices, answer: object) -> list[str]:
    """Return the labels under which to list the choices, so that the answer names the right one."""
    answer_text = str(answer).strip()
    is_text_of_choice = answer_text in (text.strip() for text in choices.texts)
    is_index = answer_text in choices.numbers and (type(answer) is int or not is_text_of_choice)
    if not answer_text.isdigit() or (is_text_of_choice and not is_index):
        return choices.labels

    # A number just past the last index shows that the set counts from 1, and its other rows would be listed wrongly.
    may_name_a_choice = answer_text in (*choices.numbers, str(len(choices.texts)), *choices.labels)
    if not may_name_a_choice:
        return choices.labels

    right_index = choices.index_of(answer)
    return choices.labels if choices.labels[right_index] == answer_text else choices.numbers


def _are_shown(choices: _Choices, question: str, answer: object) -> bool:
    """Return whether a question has all of its choices in it, with labels if the answer is a label."""
    texts = [text.strip() for text in choices.texts]
    if not all(text in question for text in texts):
        return False

    answer_text = str(answer).strip()
    if answer_text in choices.labels or answer_text.isdigit():
        any_choice = "|".join(map(re.escape, texts))
        labelled_choice = rf"(?<!\w){re.escape(answer_text)}\W{{1,4}}(?:{any_choice})"
        return re.search(labelled_choice, question) is not None
    return True


def _read_answer(cells: Cells, columns: tuple[str, ...]) -> object:
    """Return the cell that names the right choice. An index is an `int`, and ARC's `answerKey` is always a label."""
    answer = cells.get(*columns)
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)  # pandas may save an index as a float

    column = cells.first(columns)
    if column is not None and cells.source_of(column) == "answerkey" and _read_choices(cells).stored_labels:
        return str(answer)
    return answer


def _read_choices(cells: Cells) -> _Choices:
    """Read `choices`: a list of texts, a list of objects with a `text` and a `label`, or an object of two lists."""
    cell = cells.get("choices")
    if isinstance(cell, str):
        cell = parse_json(cell, "choices")

    if isinstance(cell, Mapping):
        texts = cell.get("text")
        labels = cell.get("label")
    elif isinstance(cell, list | tuple) and all(isinstance(choice, Mapping) for choice in cell):
        texts = [choice.get("text") for choice in cell]
        labels = [choice["label"] for choice in cell if "label" in choice]
    else:
        texts = cell
        labels = cells.beside("choices", "label")

    texts = [as_text(text, "choices") or "" for text in texts] if isinstance(texts, list | tuple) else []
    if len(texts) < 2 or not all(text.strip() for text in texts):
        raise RowError("choices must be two or more texts")

    has_labels = isinstance(labels, list | tuple) and len(set(map(str, labels))) == len(labels) == len(texts)
    return _Choices(texts, list(labels) if has_labels and labels else [])
