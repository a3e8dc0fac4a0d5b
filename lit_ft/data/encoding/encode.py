"""Turns an `Example` into token ids and labels. No code but `Encoder` makes labels from text.

`Encoder` chooses how an example is encoded, and applies `data.max_length`. The tokens themselves are made in
`templated` for dialogues, and in `untemplated` for everything else. A group is the sequences of one row that a
loss compares, such as the two of a preference pair. Most groups are a single sequence.
"""

import dataclasses

from lit_ft.common.batch import IGNORE
from lit_ft.common.errors import UsageError
from lit_ft.data.encoding.encoded_row import EncodedRow, TooLong
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.prefill import join_prefill
from lit_ft.data.encoding.templated import TemplatedEncoder
from lit_ft.data.encoding.untemplated import UntemplatedEncoder
from lit_ft.processing.chat import Chat
from lit_ft.processing.inputs import InputSpec


class Encoder:
    """Encodes examples for one model, for training or as prompts for generation.

    Args:
        spec: The model's tokenizer, and its image processor if it has one.
        max_length: The most tokens that a sequence may have.
        window: The length of the sequences into which a long plain text is split.
        long_rows: With `cut`, a sequence over `max_length` is truncated. With any other value it raises `TooLong`.
        raw_prompts: Whether to join a prompt and its completion as they are, even if the model has a chat template.
    """

    def __init__(self, spec: InputSpec, max_length: int, window: int, long_rows: str, raw_prompts: bool) -> None:
        if raw_prompts and spec.offered_tools is not None:
            raise UsageError("Tools and environments need the chat template. Remove data.raw_prompts.")
        self.tokenizer = spec.tokenizer
        self.vision = spec.vision
        self.stop_ids = spec.stop_ids
        self.offered_tools = spec.offered_tools
        self.max_length = max_length
        self.window = window
        self.long_rows = long_rows

        self.chat = Chat(self.tokenizer, takes_images=self.vision is not None)
        self.raw_completions = raw_prompts or (self.chat.is_builtin and self.vision is None)
        """Whether a prompt and its completion skip the chat template, as they do for a text model that has none."""
        self._templated = TemplatedEncoder(spec, self.chat, max_length)
        self._untemplated = UntemplatedEncoder(spec, self.chat, max_length)

    def for_training(self, example: Example) -> EncodedRow:
        """Encode an example as sequences with labels, or raise a `RowError` that says why it can't be trained on."""
        if example.answers and not example.pairs:
            return EncodedRow()
        if example.defect:
            raise RowError(example.defect)
        if example.choices:
            return self._untemplated.encode_choices(example)
        if example.text is not None:
            return self._untemplated.encode_text(example, self.window)
        if example.answers:
            return self._encode_preference_pairs(example)

        example = join_prefill(example)
        if example.tokens is not None:
            row = self._untemplated.encode_tokenized(example.id, example.tokens, for_training=True)
        else:
            reply_indices = _trained_reply_indices(example)
            _check_something_is_trained(example, reply_indices)
            if self._skips_template(example):
                row = self._untemplated.encode_completion(example, for_training=True)
            else:
                row = self._templated.encode(example, reply_indices)

        for [sequence] in row.groups:
            sequence.role = example.role
        self._apply_max_length(row)
        return row

    def for_generation(self, example: Example) -> EncodedRow:
        """Encode only an example's prompt. If it ends in a reply, that is the `target` to score an answer against."""
        example = join_prefill(example)
        if example.tokens is not None:
            row = self._untemplated.encode_tokenized(example.id, example.tokens, for_training=False)
        elif example.text is None and not example.messages:
            raise RowError("no messages")
        elif self._skips_template(example):
            row = self._untemplated.encode_completion(example, for_training=False)
        else:
            ends_in_reply = example.messages[-1]["role"] == "assistant"
            reply_index = len(example.messages) - 1 if ends_in_reply else len(example.messages)
            row = self._templated.encode(example, [reply_index])

        if row.prompt is None:
            raise RowError("the prompt is empty")
        prompt_length = len(row.prompt.input_ids)
        if prompt_length >= self.max_length:
            size = _describe_length(prompt_length, row)
            raise TooLong(f"the prompt has {size} tokens, and data.max_length is {self.max_length:,}")

        row.groups = []
        if not row.used_template:
            row.untemplated_prompt = example.messages[0]["content"] if example.messages else row.prompt_text
        elif example.is_completion:
            row.untemplated_prompt = example.messages[0]["content"]
        return row

    def for_sampling(self, example: Example) -> EncodedRow:
        """Encode an example's prompt as a sequence without labels, for an objective that samples its answers."""
        has_environment = self.offered_tools is not None  # whose first observation may be the whole prompt
        if example.is_completion and not example.messages[0]["content"].strip() and not has_environment:
            raise RowError("the prompt is empty")

        row = self.for_generation(example)
        assert row.prompt is not None
        if example.role == "rejected" or not row.target:  # a format writes an empty reply where the row has none
            row.target = None
        row.groups = [[dataclasses.replace(row.prompt, query=row.as_query(example.id))]]
        return row

    def _skips_template(self, example: Example) -> bool:
        """Return whether an example's text is tokenized as it is, rather than rendered by the chat template."""
        if example.text is not None:
            return True
        return example.is_completion and (self.raw_completions or example.is_templated)

    def _encode_preference_pairs(self, example: Example) -> EncodedRow:
        """Encode each pair as a group of its chosen and its rejected sequence. The best answer is the `target`."""
        answer_rows = []
        for answer in example.answers:
            with_answer = dataclasses.replace(example, messages=example.messages + answer, answers=[])
            answer_rows.append(self.for_training(with_answer))
        if any(len(row.groups) > 1 for row in answer_rows):
            raise RowError("an answer has several replies, and the chat template rewrites the earlier ones")

        # The row warns once of each action, such as `cut`, for all its answers.
        cause_of_action = {action: cause for row in answer_rows for action, cause in row.notes}
        sequences = [row.groups[0][0] for row in answer_rows]
        groups = []
        for chosen_index, rejected_index in example.pairs:
            chosen = dataclasses.replace(sequences[chosen_index], role="chosen")
            rejected = dataclasses.replace(sequences[rejected_index], role="rejected")
            groups.append([chosen, rejected])
            if chosen.input_ids == rejected.input_ids:
                cause = "the cut leaves its answers equal" if "cut" in cause_of_action else "its answers are equal"
                cause_of_action["with equal answers"] = cause
        return dataclasses.replace(answer_rows[0], groups=groups, notes=list(cause_of_action.items()))

    def _apply_max_length(self, row: EncodedRow) -> None:
        """Truncate a row's sequences to `max_length` in place, or raise `TooLong` if it can't or mustn't be cut."""
        limit = self.max_length
        sequences = [sequence for [sequence] in row.groups]
        longest = max(len(sequence.input_ids) for sequence in sequences)
        if longest <= limit:
            return

        size = _describe_length(longest, row)
        if self.long_rows != "cut":
            raise TooLong(f"{size} tokens, and data.max_length is {limit:,}")
        if self.vision and any(self.vision.placeholder in sequence.input_ids[limit:] for sequence in sequences):
            raise TooLong(f"{size} tokens, and a cut to data.max_length ({limit:,}) would cut an image")

        row.groups = []
        for sequence in sequences:
            del sequence.input_ids[limit:]
            del sequence.labels[limit:]
            if any(label != IGNORE for label in sequence.labels):
                row.groups.append([sequence])
        if not row.groups:
            raise TooLong(f"the prompt alone fills data.max_length ({limit:,} tokens), so nothing to train on")

        cause = f"cut from {size} to {limit:,} tokens"
        if row.is_partly_tokenized:
            row.prompt = None  # its ids may be incomplete
            cause += ", and not answered"
        row.notes.append(("cut", cause))


def _trained_reply_indices(example: Example) -> list[int]:
    """Return the indices of the assistant's messages that get labels, which is all but those with a `weight` of 0."""
    return [
        index
        for index, message in enumerate(example.messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]


def _check_something_is_trained(example: Example, reply_indices: list[int]) -> None:
    """Raise a `RowError` if the example has no reply to train, only empty ones, or a completion without a prompt."""
    if not reply_indices:
        raise RowError(f"no {'completion' if example.is_completion else 'assistant turn'}, so nothing to train on")

    replies = [example.messages[index] for index in reply_indices]
    if not any(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
        raise RowError(f"the {'completion' if example.is_completion else 'reply'} is empty, so nothing to train on")

    if example.is_completion and not example.messages[0]["content"].strip():
        raise RowError("the prompt is empty (text without one goes in a `text` column)")


def _describe_length(tokens: int, row: EncodedRow) -> str:
    """Return a count of a row's tokens for a message: `5,000`, or `over 5,000` if the rest wasn't tokenized."""
    return f"over {tokens:,}" if row.is_partly_tokenized else f"{tokens:,}"
