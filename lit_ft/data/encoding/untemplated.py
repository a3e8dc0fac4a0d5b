"""Encodes the examples that need no chat template: texts, raw prompts, multiple choice and ready token ids."""

from collections.abc import Iterable

from lit_ft.common.batch import IGNORE, Encoded, FieldValue
from lit_ft.data.encoding.encoded_row import EncodedRow, Exchange, TooLong, append_exchange, build_row, prompt_sequence
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.images import expand_image_markers
from lit_ft.data.encoding.tokens import BoundaryTokens, IncrementalTokenizer
from lit_ft.processing.chat import Chat
from lit_ft.processing.control_tokens import ControlTokens
from lit_ft.processing.images import IMAGE_MARKER
from lit_ft.processing.inputs import InputSpec


class UntemplatedEncoder:
    """Makes the token ids and labels of examples whose text is taken as it is, special tokens included."""

    def __init__(self, spec: InputSpec, chat: Chat, max_length: int) -> None:
        self._tokenizer = spec.tokenizer
        self._vision = spec.vision
        self._chat = chat
        self._max_length = max_length
        self._boundaries = BoundaryTokens(spec.tokenizer)
        self._no_control_tokens = ControlTokens(spec.tokenizer, {})
        end_ids = {spec.tokenizer.eos_token_id, *spec.stop_ids}
        self._end_tokens = {token: token_id for token, token_id in chat.special_tokens.items() if token_id in end_ids}
        """The id of each token that ends a sequence, by its text. Data that ends in one gets no other."""

    def encode_text(self, example: Example, window: int) -> EncodedRow:
        """Encode a plain text as sequences of at most `window` tokens.

        The sequences overlap by one token, since a sequence's first token has no label. So no token goes untrained
        at a boundary, and none is trained twice.
        """
        if not example.text or example.text.isspace():
            raise RowError("the text is empty, so nothing to train on")

        text = _without_space_after_end(example.text, self._end_tokens)
        ids = self._boundaries.with_start(IncrementalTokenizer(self._no_control_tokens).encode(text))
        # A text that was cut off gets no end token, unless it would have nothing to train without one.
        if not example.is_cut_off or len(ids) <= 1:
            ids = self._with_end(ids)

        groups = []
        for start in range(0, len(ids) - 1, window - 1):
            window_ids = ids[start : start + window]
            groups.append([Encoded(example.id, window_ids, [IGNORE, *window_ids[1:]])])
        return EncodedRow(groups)

    def encode_completion(self, example: Example, for_training: bool) -> EncodedRow:
        """Encode a prompt or a text as it is, followed for training by the completion."""
        content_of_role = {message["role"]: message["content"] for message in example.messages}
        completion = content_of_role.get("assistant")
        prompt_text = example.text or content_of_role.get("user", "")
        if self._vision:
            prompt_text = prompt_text.replace(IMAGE_MARKER, self._vision.marker)

        tokenizer = IncrementalTokenizer(self._no_control_tokens, self._max_length)
        expanded_prompt = expand_image_markers(prompt_text, example, message_count=1, vision=self._vision)
        prompt_ids = tokenizer.encode(expanded_prompt)

        reply_ids = []
        if for_training and completion is not None:
            end_of_turn = self._end_of_turn_after(prompt_text) if example.is_templated else None
            end_tokens = [*self._end_tokens, end_of_turn] if end_of_turn else self._end_tokens
            reply_text = _without_space_after_end(completion, end_tokens)
            reply_ids = tokenizer.encode_continuation(expanded_prompt, prompt_ids, reply_text)
            if not example.is_cut_off:
                reply_ids = self._with_end(reply_ids, end_of_turn)

        exchange = Exchange(prompt_text, self._boundaries.with_start(prompt_ids), reply_ids, target=completion)
        sequences: list[Encoded] = []
        append_exchange(sequences, exchange, example.id)
        row = build_row(example, sequences, exchange, tokenizer.stopped_early)
        row.unused_fields = [f"chat_template_kwargs.{name}" for name in example.template_kwargs]
        return row

    def _end_of_turn_after(self, prompt_text: str) -> str | None:
        """Return the template's end of turn if a prompt is a dialogue that the template has rendered, or else None."""
        end_of_turn = self._chat.end_of_turn
        return end_of_turn if end_of_turn and end_of_turn in prompt_text else None

    def _with_end(self, ids: list[int], end_of_turn: str | None = None) -> list[int]:
        """Return ids with one end token: the one that they have, or else `end_of_turn`, or else EOS."""
        if ids and ids[-1] in self._end_tokens.values():
            return ids
        if end_of_turn is None:
            return self._boundaries.with_end(ids)
        end_id = self._chat.special_tokens[end_of_turn]
        return ids if ids[-1:] == [end_id] else [*ids, end_id]

    def encode_choices(self, example: Example) -> EncodedRow:
        """Encode a multiple-choice question as sequences that are scored together: the question with each choice.

        As in lm-evaluation-harness, there is no template and no end token, and the whitespace between the question and
        a choice belongs to the choice. Each sequence's `fields` say whether its choice is right, and give its length in
        characters for the length-normalized accuracy.
        """
        question = example.text or ""
        prompt_text = question.rstrip()
        trailing_whitespace = question[len(prompt_text) :]

        tokenizer = IncrementalTokenizer(self._no_control_tokens)
        text_ids = tokenizer.encode(prompt_text)
        if not text_ids:
            raise RowError("the prompt is empty")
        prompt_ids = self._boundaries.with_start(text_ids)

        group = []
        for choice, is_right in example.choices:
            separator = trailing_whitespace
            if not separator and not choice[0].isspace():
                separator = " "
            choice_ids = tokenizer.encode_continuation(prompt_text, text_ids, separator + choice)

            input_ids = prompt_ids + choice_ids
            if len(input_ids) > self._max_length:
                raise TooLong(f"{len(input_ids):,} tokens, and data.max_length is {self._max_length:,}")
            labels = [IGNORE] * len(prompt_ids) + choice_ids
            fields: dict[str, FieldValue] = {"is_right": bool(is_right), "characters": len(choice.removeprefix(" "))}
            group.append(Encoded(example.id, input_ids, labels, fields=fields))
        return EncodedRow([group])

    def encode_tokenized(self, row_id: str | int, tokens: Encoded, for_training: bool) -> EncodedRow:
        """Check a row that comes as token ids and labels, and find the prompt in it.

        The prompt is what comes before the last run of trained tokens. If there is no such run, or it begins at the
        second token, the row has no prompt with `for_training`, and otherwise all its tokens are the prompt.
        """
        ids = tokens.input_ids
        labels = [IGNORE, *tokens.labels[1:]]  # no token comes before the first to predict it
        self._check_ids(ids, labels)

        reply_starts = [
            position for position in range(1, len(ids)) if labels[position] != IGNORE and labels[position - 1] == IGNORE
        ]
        if for_training and not reply_starts:
            raise RowError("no token is trained")

        row = EncodedRow([[Encoded(row_id, list(ids), labels)]])
        if reply_starts and reply_starts[-1] > 1:
            prompt_ids = ids[: reply_starts[-1]]
            reply_ids = [label for label in labels[reply_starts[-1] :] if label != IGNORE]
            if reply_ids[-1] in self._chat.stop_ids(None):
                reply_ids.pop()
        elif for_training:
            return row
        else:
            prompt_ids = list(ids)
            reply_ids = []

        row.prompt = prompt_sequence(row_id, prompt_ids)
        row.prompt_text = self._tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
        row.target = self._tokenizer.decode(reply_ids, clean_up_tokenization_spaces=False) or None
        return row

    def _check_ids(self, ids: list[int], labels: list[int]) -> None:
        """Raise a `RowError` if a tokenized row has an id outside the vocabulary, or an image's placeholder token."""
        vocabulary_size = len(self._tokenizer)
        trained_labels = [label for label in labels if label != IGNORE]
        for token_id in (*ids, *trained_labels):
            if not 0 <= token_id < vocabulary_size:
                raise RowError(f"has the id {token_id}, and the tokenizer has {vocabulary_size:,} tokens")

        if self._vision and self._vision.placeholder in ids:
            raise RowError("has image tokens, and a tokenized row can't carry their images")


def _without_space_after_end(text: str, end_tokens: Iterable[str]) -> str:
    """Return a text without the white space that follows its end token, where templates put a newline."""
    trimmed = text.rstrip()
    return trimmed if trimmed.endswith(tuple(end_tokens)) else text
