"""The reference data of `-c keep` for a chat model: many general questions, and mostly just how their answers open.

An answer's first token decides what kind of answer follows, and is what fine-tuning changes first. So a step's tokens
go to several questions rather than one long answer, and a position weighs less the later it is. Some of the questions
follow a turn of the user's task.
"""

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Self

import numpy as np

from lit_ft.common.batch import IGNORE, Encoded, Group
from lit_ft.common.errors import UsageError
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.data.task_turns import encode_question
from lit_ft.generation.questions import Question
from lit_ft.generation.self_generated import QUESTIONS
from lit_ft.objectives.divergences import POSITION_WEIGHTS, falling_weights
from lit_ft.processing.chat import Chat, Message

_GROUPS_PER_QUESTION = 2  # so that a question comes after several turns


class Openings(SequenceSet):
    """Groups of three questions: one with a long answer, one with a short answer, and one after a turn of the task."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        tokens = json.dumps([[sequence.input_ids for sequence in group] for group in groups])
        labels = [[label for sequence in group for label in sequence.labels] for group in groups]
        super().__init__(
            QUESTIONS,
            Summary(len(groups), digest=hashlib.sha256(tokens.encode()).hexdigest()),
            rows=np.arange(len(groups)),
            lengths=np.array([len(of_group) for of_group in labels]),
            trained=np.array([len(of_group) - of_group.count(IGNORE) for of_group in labels]),
            has_query=np.zeros(len(groups), dtype=bool),
        )

    def group(self, index: int, epoch: int = 0) -> Group:
        """Return the sequences of one group. They are the same in every epoch."""
        return self._groups[self._records[index]]

    @classmethod
    def compose(
        cls, questions: Sequence[Question], turns: Sequence[list[Message]], chat: Chat, max_length: int, seed: int
    ) -> Self:
        """Deal the questions out into groups.

        Args:
            questions: What the model has asked and answered.
            turns: Turns of the user's task. Without any, every question starts a dialogue.
            chat: Renders the dialogues.
            max_length: The most tokens of a sequence. A turn is left out where it would leave no room.
            seed: Decides which questions come together.
        """
        fitting = [row for row in questions if len(encode_question(chat, row["question"])) < max_length]
        if not fitting:
            raise UsageError(f"None of the questions that the model asks itself fits in {max_length:,} tokens.")

        by_length = sorted(fitting, key=lambda row: -len(row["answer_ids"]))
        short_answer_tokens = len(by_length[len(by_length) // 2]["answer_ids"])
        with_long_answer = [row for row in by_length if len(row["answer_ids"]) > short_answer_tokens] or by_length
        rng = np.random.default_rng(seed)
        shuffled = (fitting[index] for _ in itertools.count() for index in rng.permutation(len(fitting)))

        def sequence(row: Question, answer_tokens: int | None, turn: Sequence[Message] = ()) -> Encoded:
            prompt = encode_question(chat, row["question"], turn)
            if len(prompt) >= max_length:
                prompt = encode_question(chat, row["question"])
            return _as_sequence(prompt, row["answer_ids"][:answer_tokens], max_length)

        groups = []
        for number in range(_GROUPS_PER_QUESTION * len(fitting)):
            turn = turns[number % len(turns)] if turns else []
            group = [
                sequence(with_long_answer[number % len(with_long_answer)], None),
                sequence(next(shuffled), short_answer_tokens),
                sequence(next(shuffled), short_answer_tokens, turn),
            ]
            _weigh_positions(group)
            groups.append(group)
        return cls(groups)


def _as_sequence(prompt: list[int], answer: list[int], max_length: int) -> Encoded:
    """Return a prompt and the beginning of its answer, with a label wherever a token of the answer is predicted.

    Distillation reads no label's value. So an arbitrary last token is added, for the prediction after the answer's end.
    """
    labelled = [*answer, prompt[-1]][: max_length - len(prompt)]
    return Encoded("", prompt + labelled, [IGNORE] * len(prompt) + labelled)


def _weigh_positions(group: Group) -> None:
    """Give each labelled token of a group a weight that falls with its place in its answer. They add up to 1."""
    by_sequence = [falling_weights(sequence) for sequence in group]
    total = sum(weights.sum() for weights in by_sequence)
    for sequence, weights in zip(group, by_sequence, strict=True):
        sequence.fields = {POSITION_WEIGHTS: (weights / total).tolist()}
