"""The source `self:questions`: general questions that a chat model asks itself, some after a turn of the user's task.

LwF distils on how their answers open, and `Recover` has the model answer them. A base model can't be asked questions,
so its documents of the source `self` stand in.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_ft.data.task_turns import encode_question
from lit_ft.generation.questions import Question
from lit_ft.processing.chat import Chat, Message

SELF_QUESTIONS = "self:questions"
TURNS = 256
"""The most turns of the task that questions are put after."""

_BEGINNING_TOKENS = 8  # of a document


def read_rows(path: Path) -> list[Any]:
    """Return the rows of a file that the model has written."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def question_prompts(
    questions: Sequence[Question], turns: Sequence[list[Message]], chat: Chat, max_length: int
) -> list[list[int]]:
    """Return the tokens of each question by itself and, if there are turns, after one, as far as those fit."""
    prompts = [encode_question(chat, row["question"]) for row in questions]
    if turns:
        prompts += [encode_question(chat, row["question"], turns[i % len(turns)]) for i, row in enumerate(questions)]
    return [prompt for prompt in prompts if len(prompt) < max_length]


def beginning_prompts(documents: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Return the first few tokens of each document, for a base model to go on from."""
    return [tokenizer.encode(document)[:_BEGINNING_TOKENS] for document in documents]
