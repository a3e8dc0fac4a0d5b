"""Turns an `Example` into the sequences that a classifier or a reward model scores.

A sequence has exactly the tokens that transformers gives a stock classifier: those of `tokenizer(text)`, or of
`apply_chat_template(messages)`. One token of it has a label, which marks the sequence as one to score.
"""

from dataclasses import replace

from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.encoded_row import EncodedRow, TooLong
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.prefill import join_prefill
from lit_ft.data.encoding.tokens import IncrementalTokenizer
from lit_ft.processing.chat import end_ids, start_ids
from lit_ft.processing.control_tokens import ControlTokens
from lit_ft.processing.inputs import InputSpec
from lit_ft.processing.scored_sequence import scored_sequence


class ScoredEncoder(Encoder):
    """Encodes examples for a model with a score head."""

    def __init__(self, spec: InputSpec, max_length: int, long_rows: str, raw_prompts: bool) -> None:
        super().__init__(spec, max_length, max_length, long_rows, raw_prompts)
        self._start_ids = start_ids(spec.tokenizer)
        self._end_ids = end_ids(spec.tokenizer)
        self._no_control_tokens = ControlTokens(spec.tokenizer, {})

    def for_training(self, example: Example) -> EncodedRow:
        """Encode an example as one sequence, or as a pair for each of its preferences."""
        if example.answers and not example.pairs:
            return EncodedRow()
        if example.defect:
            raise RowError(example.defect)
        if example.answers:
            return self._encode_preference_pairs(example)

        example = _without_empty_reply(join_prefill(example))
        if example.tokens is not None:
            self._untemplated.encode_tokenized(example.id, example.tokens, for_training=False)  # it checks the ids
            ids, closing_ids = example.tokens.input_ids, []
            row = EncodedRow(prompt_text=self.tokenizer.decode(ids))
        elif self._skips_template(example):
            row, ids = self._encode_plain(example)
            closing_ids = self._end_ids
        else:
            row, ids = self._templated.encode_whole(example)
            closing_ids = []

        ids = self._within_max_length(row, ids, closing_ids)
        row.groups = [[scored_sequence(example.id, ids, self.tokenizer.pad_token_id, row.prompt_text)]]
        return row

    def _encode_plain(self, example: Example) -> tuple[EncodedRow, list[int]]:
        """Tokenize a text, or a prompt and its answer as one text, without the tokens that close it."""
        text = example.text or "".join(message["content"] for message in example.messages)
        if not text.strip():
            raise RowError("the text is empty")
        tokenizer = IncrementalTokenizer(self._no_control_tokens, self.max_length)
        ids = self._start_ids + tokenizer.encode(text)
        return EncodedRow(prompt_text=text, is_partly_tokenized=tokenizer.stopped_early), ids

    def _within_max_length(self, row: EncodedRow, ids: list[int], closing_ids: list[int]) -> list[int]:
        """Return a sequence's ids with those that close it, cut before those if it is too long, or else refuse it."""
        length = len(ids) + len(closing_ids)
        if not length:
            raise RowError("it has no tokens")
        if length > self.max_length:
            size = f"over {length:,}" if row.is_partly_tokenized else f"{length:,}"
            if self.long_rows != "cut":
                raise TooLong(f"{size} tokens, and data.max_length is {self.max_length:,}")
            row.notes.append(("cut", f"cut from {size} to {self.max_length:,} tokens"))
        return ids[: self.max_length - len(closing_ids)] + closing_ids


def _without_empty_reply(example: Example) -> Example:
    """Return an example without the empty reply that a format writes where the row has none."""
    messages = example.messages
    if (
        messages
        and messages[-1]["role"] == "assistant"
        and not (messages[-1]["content"] or messages[-1].get("tool_calls"))
    ):
        messages = messages[:-1]
    has_content = any(message["content"].strip() or message.get("tool_calls") for message in messages)
    if example.text is None and example.tokens is None and not has_content:
        raise RowError("the text is empty")
    return replace(example, messages=messages)
