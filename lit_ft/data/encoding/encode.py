"""Examples to tokens. This is the one place that makes labels of text.

A reply is trained after exactly the tokens that generation would be given for it. Replies share a sequence for as long
as each prompt continues the tokens so far; where a template rewrites earlier turns, the next starts one of its own.
"""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lit_ft.common.batch import IGNORE, Encoded, FieldValue, Group
from lit_ft.data.encoding.coverage import Coverage, dropped
from lit_ft.data.encoding.dialogue import LEFT_OUT, Dialogue, NotLocal, Turn
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.tokens import ControlTokens, Tokenization
from lit_ft.processing.chat import QUESTION, REPLY, Chat, start_ids
from lit_ft.processing.images import MARKER, LazyImage
from lit_ft.processing.inputs import InputSpec
from lit_ft.processing.reasoning import Reasoning


class TooLong(RowError):
    pass


@dataclass
class EncodedRow:
    groups: list[Group] = field(default_factory=list)
    prompt: Encoded | None = None
    """What generation is given: everything before the last reply."""
    prompt_text: str = ""
    target: str | None = None
    request: dict[str, Any] = field(default_factory=dict)
    """For a dialogue, the `input` messages before the last reply, and any `tools` and `target_calls`."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """What the user is told of it: an action, such as `cut`, and its cause."""
    unused: list[str] = field(default_factory=list)
    """Fields inside its columns that reach no token."""
    used_template: bool = False
    is_unfinished: bool = False
    """Whether its text is so far past `max_length` that the rest was not tokenized."""
    images: list[LazyImage] = field(default_factory=list)
    columns: dict[str, object] = field(default_factory=dict)
    """The cells that the objective asks for, which each of the row's sequences carries too."""


class _Exchange(NamedTuple):
    prompt_text: str
    prompt: list[int]
    reply: list[int]
    target: str | None


class Encoder:
    def __init__(self, spec: InputSpec, max_length: int, window: int, long_rows: str, raw_prompts: bool) -> None:
        self.tokenizer, self.vision, self.stop_ids = spec.tokenizer, spec.vision, spec.stop_ids
        self.max_length, self.window, self.long_rows = max_length, window, long_rows
        self.chat = Chat(self.tokenizer, takes_images=self.vision is not None)
        self.raw_pairs = raw_prompts or (self.chat.is_builtin and self.vision is None)
        self._start, self._coverage = start_ids(self.tokenizer), Coverage(self.chat)
        self._no_control = ControlTokens(self.tokenizer, {})

    @cached_property
    def _reasoning(self) -> Reasoning:
        return Reasoning(self.chat)

    @cached_property
    def _control(self) -> ControlTokens:
        tokenizer, added = self.tokenizer, self.tokenizer.added_tokens_decoder
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *self.stop_ids
        ids = self.chat.written_tokens | {added[index].content: index for index in ends if index in added}
        markers = {MARKER, *self._reasoning.markers, *([self.vision.marker] if self.vision else [])}
        return ControlTokens(tokenizer, {token: index for token, index in ids.items() if token not in markers})

    @cached_property
    def _call_tags(self) -> list[str]:
        """Tokens such as `<tool_call>`, which a model writes as part of its text. A reply may hold its calls so."""
        plain = self.chat.probe([QUESTION, REPLY]) + self.chat.probe(
            [QUESTION, REPLY, {"role": "tool", "content": "?"}]
        )
        return [token for token in self._control.ids if token not in self.chat.special_tokens and token not in plain]

    def for_training(self, example: Example) -> EncodedRow:
        if example.choices:
            return self._choices(example)
        if example.text is not None:
            return self._windows(example)
        if example.answers:
            return self._compared(example)
        if example.tokens is not None:
            row = self._tokenized(example, example.tokens)
        elif self._is_raw(example):
            _trained_replies(example)
            row = self._raw(example, trains=True)
        else:
            row = self._templated(example, _trained_replies(example))
        for [sequence] in row.groups:
            sequence.role = example.role
        return self._fit(row)

    def for_generation(self, example: Example) -> EncodedRow:
        """The prompt alone. A last reply, if the row has one, is the target."""
        if example.tokens is not None:
            row = self._tokenized(example, example.tokens, trains=False)
        elif example.text is None and not example.messages:
            raise RowError("no messages")
        elif self._is_raw(example):
            row = self._raw(example, trains=False)
        else:
            row = self._templated(example, [len(example.messages) - (example.messages[-1]["role"] == "assistant")])
        if row.prompt is None:
            raise RowError("the prompt is empty")
        if (length := len(row.prompt.input_ids)) >= self.max_length:
            size = f"{'over ' * row.is_unfinished}{length:,}"
            raise TooLong(f"the prompt has {size} tokens, and data.max_length is {self.max_length:,}")
        return dataclasses.replace(row, groups=[])

    def _is_raw(self, example: Example) -> bool:
        return example.text is not None or (example.is_completion and (self.raw_pairs or example.is_templated))

    def _compared(self, example: Example) -> EncodedRow:
        """One group, with a sequence for each answer. Generation is given the prompt, and the first as its target."""
        rows = [
            self.for_training(dataclasses.replace(example, messages=example.messages + answer, answers=[]))
            for _, answer in example.answers
        ]
        if any(len(row.groups) > 1 for row in rows):
            raise RowError("an answer has several replies, and the chat template rewrites the earlier ones")
        group = [
            dataclasses.replace(row.groups[0][0], role=role)
            for row, (role, _) in zip(rows, example.answers, strict=True)
        ]
        notes = dict(note for row in rows for note in row.notes)
        if group[0].input_ids == group[1].input_ids:
            notes["with equal answers"] = (
                "the cut leaves its answers equal" if "cut" in notes else "its answers are equal"
            )
        return dataclasses.replace(rows[0], groups=[group], notes=list(notes.items()))

    def _choices(self, example: Example) -> EncodedRow:
        """As lm-evaluation-harness does: no template and no end token, and a space between prompt and choice."""
        prompt, tokens, group = (example.text or "").rstrip(), Tokenization(self._no_control), []
        space, ids = (example.text or "")[len(prompt) :], tokens(prompt)
        if not ids:
            raise RowError("the prompt is empty")
        for choice, is_right in example.choices:
            start, own = (
                self._with_start(ids),
                tokens.after(prompt, ids, (space or " " * (not choice[0].isspace())) + choice),
            )
            if len(start + own) > self.max_length:
                raise TooLong(f"{len(start + own):,} tokens, and data.max_length is {self.max_length:,}")
            fields: dict[str, FieldValue] = {"is_right": bool(is_right), "characters": len(choice.removeprefix(" "))}
            group.append(Encoded(example.id, start + own, [IGNORE] * len(start) + own, fields=fields))
        return EncodedRow([group])

    def _windows(self, example: Example) -> EncodedRow:
        """A long text becomes several sequences. They overlap by one token, so each token is trained once."""
        if not example.text or example.text.isspace():
            raise RowError("the text is empty, so nothing to train on")
        ids = self._with_start(Tokenization(self._no_control)(example.text))
        ids = ids if example.is_cut_off and len(ids) > 1 else self._with_end(ids)
        windows = (ids[start : start + self.window] for start in range(0, len(ids) - 1, self.window - 1))
        groups = [[Encoded(example.id, window, [IGNORE, *window[1:]])] for window in windows]
        return EncodedRow(groups)

    def _tokenized(self, example: Example, tokens: Encoded, trains: bool = True) -> EncodedRow:
        """Generation is given what comes before the last trained stretch, or all if that starts the row."""
        ids, labels, size = tokens.input_ids, [IGNORE, *tokens.labels[1:]], len(self.tokenizer)
        known = [*ids, *(label for label in labels if label != IGNORE)]
        if (odd := next((token for token in known if not 0 <= token < size), None)) is not None:
            raise RowError(f"has the id {odd}, and the tokenizer has {size:,} tokens")
        if self.vision and self.vision.placeholder in ids:
            raise RowError("has image tokens, and a tokenized row can't carry their images")
        starts = [at for at in range(1, len(ids)) if labels[at] != IGNORE and labels[at - 1] == IGNORE]
        if trains and not starts:
            raise RowError("no token is trained")
        row, at = (
            EncodedRow([[Encoded(example.id, list(ids), labels)]]),
            starts[-1] if starts and starts[-1] > 1 else None,
        )
        if at is not None or not trains:
            reply = [] if at is None else [label for label in labels[at:] if label != IGNORE]
            reply = reply[:-1] if reply and reply[-1] in self.chat.stop_ids(None) else reply
            text, target = (
                self.tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (ids[:at], reply)
            )
            row.prompt, row.prompt_text, row.target = _untrained(example, ids[:at]), text, target or None
        return row

    def _raw(self, example: Example, trains: bool) -> EncodedRow:
        """A prompt and perhaps its completion, joined as they are."""
        contents = {message["role"]: message["content"] for message in example.messages}
        text, completion = example.text or contents.get("user", ""), contents.get("assistant")
        text = text.replace(MARKER, self.vision.marker) if self.vision else text
        tokens, expanded = Tokenization(self._no_control, self.max_length), self._with_images(text, example, 1)
        prompt = tokens(expanded)
        reply = tokens.after(expanded, prompt, completion) if trains and completion is not None else []
        if trains and completion is not None and not example.is_cut_off:
            ends_turn = example.is_templated and self.chat.end_of_turn and self.chat.end_of_turn in text
            reply = (
                [*reply, self.chat.special_tokens[self.chat.end_of_turn or ""]] if ends_turn else self._with_end(reply)
            )
        exchange, sequences = _Exchange(text, self._with_start(prompt), reply, completion), list[Encoded]()
        _extend(sequences, exchange, example)
        unused = [f"chat_template_kwargs.{name}" for name in example.template_kwargs]
        return dataclasses.replace(_row(example, sequences, exchange, tokens), unused=unused)

    def _templated(self, example: Example, replies: list[int]) -> EncodedRow:
        escape, found = self._control.escaped, set[str]()
        kwargs = {name: value for name, value in example.template_kwargs.items() if self.chat.reads(name)}
        messages = [escape(m, found, self._call_tags if m["role"] == "assistant" else ()) for m in example.messages]
        tools, escaped_kwargs = escape(example.tools, found, self._call_tags), escape(kwargs, found)
        dialogue = Dialogue(self._coverage, self._reasoning, messages, tools, escaped_kwargs)
        tokens = Tokenization(self._control, self.max_length, has_stand_ins=bool(found))
        try:
            row = _row(example, *self._sequences(example, dialogue, replies, tokens), tokens)
        except NotLocal:
            dialogue.joins = False
            row = _row(example, *self._sequences(example, dialogue, replies, tokens), tokens)
        row.notes += dialogue.notes
        asked, reply = example.messages[: replies[-1]], example.messages[replies[-1] : replies[-1] + 1]
        calls = [call["function"] for message in reply for call in message.get("tool_calls", ())]
        request: dict[str, Any] = {"input": [{k: v for k, v in m.items() if k != "weight"} for m in asked]}
        request |= {"tools": example.tools, "chat_template_kwargs": kwargs, "target_calls": calls}
        row.request = {name: value for name, value in request.items() if value}
        if found:
            row.notes.append(("with control tokens as text", f"{', '.join(sorted(found))} in a message"))
            row.prompt_text, row.target = (
                self._control.restored(row.prompt_text),
                row.target and self._control.restored(row.target),
            )
        if replies[-1] < len(messages) - 1:
            row.notes.append((LEFT_OUT, "the turns after the last trained reply are not used"))
        row.unused = [f"{m['role']}.{name}" for m in example.messages for name in self._coverage.unused_fields(m)]
        row.unused += [f"chat_template_kwargs.{name}" for name in example.template_kwargs if name not in kwargs]
        row.used_template = True
        return row

    def _sequences(
        self, example: Example, dialogue: Dialogue, replies: list[int], tokens: Tokenization
    ) -> tuple[list[Encoded], _Exchange]:
        """Past `max_length`, turns are passed over: all but the last, and any that a rewrite may bring back."""
        sequences: list[Encoded] = []
        previous, is_past, may_return = None, False, True
        for index in replies:
            if is_past and index != replies[-1] and not (may_return and example.messages[index - 1]["role"] == "user"):
                dialogue.confirm(previous)
                previous = None
                continue
            previous = dialogue.turn(index, previous)
            exchange = self._exchange(example, previous, tokens)
            may_return = len(exchange.prompt) < self.max_length or not is_past
            is_past = len(exchange.prompt) + len(exchange.reply) >= self.max_length
            _extend(sequences, exchange, example)
        dialogue.confirm(previous)
        return sequences, exchange

    def _exchange(self, example: Example, turn: Turn, tokens: Tokenization) -> _Exchange:
        expanded = self._with_images(turn.prompt, example, turn.index)
        prompt = tokens(expanded)
        if turn.reply is None:
            return _Exchange(turn.prompt, prompt, [], None)
        message = example.messages[turn.index]
        if example.is_cut_off and turn.index == len(example.messages) - 1:
            return _Exchange(
                turn.prompt, prompt, tokens.after(expanded, prompt, message["content"]), message["content"]
            )
        reply = tokens.after(expanded, prompt, turn.reply)
        # Generation stops at special tokens only, so a template that writes none needs one added.
        if self.chat.end_of_turn is None and (turn.index == len(example.messages) - 1 or not self.chat.ending):
            reply = self._with_end(reply)
        target = turn.reply.removesuffix(self.chat.ending) if message.get("tool_calls") else message["content"]
        if message.get("tool_calls") and reply[-1] in self.chat.special_tokens.values() and target == turn.reply:
            target = target.removesuffix(self.tokenizer.convert_ids_to_tokens(reply[-1]))  # a call's own end token
        return _Exchange(turn.prompt, prompt, reply, target)

    def _with_images(self, text: str, example: Example, messages: int) -> str:
        """The text of the first few messages, as the processor would give it to the tokenizer."""
        if self.vision is None:
            return text
        first, *rest = text.split(self.vision.marker)
        if len(rest) != sum(message["content"].count(MARKER) for message in example.messages[:messages]):
            raise dropped("an image")
        return first + "".join(image + part for image, part in zip(example.image_texts, rest, strict=False))

    def _with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _with_end(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if ids[-1:] == [end] else [*ids, end]

    def _fit(self, row: EncodedRow) -> EncodedRow:
        sequences = [sequence for [sequence] in row.groups]
        limit, longest = self.max_length, max(len(sequence.input_ids) for sequence in sequences)
        if longest <= limit:
            return row
        size = f"{'over ' * row.is_unfinished}{longest:,}"
        if self.long_rows != "cut":
            raise TooLong(f"{size} tokens, and data.max_length is {limit:,}")
        if self.vision and any(self.vision.placeholder in sequence.input_ids[limit:] for sequence in sequences):
            raise TooLong(f"{size} tokens, and a cut to data.max_length ({limit:,}) would cut an image")
        for sequence in sequences:
            del sequence.input_ids[limit:], sequence.labels[limit:]
        row.groups = [[sequence] for sequence in sequences if any(label != IGNORE for label in sequence.labels)]
        if not row.groups:
            raise TooLong(f"the prompt alone fills data.max_length ({limit:,} tokens), so nothing to train on")
        if row.is_unfinished:
            row.prompt = None
        row.notes.append(("cut", f"cut from {size} to {limit:,} tokens" + ", and not answered" * row.is_unfinished))
        return row


def _trained_replies(example: Example) -> list[int]:
    messages = example.messages
    replies = [
        at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not replies:
        raise RowError(f"no {'completion' if example.is_completion else 'assistant turn'}, so nothing to train on")
    if not any(messages[at]["content"].strip() or messages[at].get("tool_calls") for at in replies):
        raise RowError(f"the {'completion' if example.is_completion else 'reply'} is empty, so nothing to train on")
    if example.is_completion and not messages[0]["content"].strip():
        raise RowError("the prompt is empty (text without one goes in a `text` column)")
    return replies


def _extend(sequences: list[Encoded], exchange: _Exchange, example: Example) -> None:
    """Add a reply to the last sequence if its prompt continues that, and else to a new one."""
    last = sequences[-1] if sequences else None
    if last is None or exchange.prompt[: len(last.input_ids)] != last.input_ids:
        sequences.append(last := Encoded(example.id, [], []))
    last.labels += [IGNORE] * (len(exchange.prompt) - len(last.input_ids)) + exchange.reply
    last.input_ids = exchange.prompt + exchange.reply
    last.labels[:1] = [IGNORE] * bool(last.labels)


def _row(example: Example, sequences: list[Encoded], last: _Exchange, tokens: Tokenization) -> EncodedRow:
    groups, prompt = [[sequence] for sequence in sequences], _untrained(example, last.prompt)
    return EncodedRow(
        groups, prompt, last.prompt_text, last.target, is_unfinished=tokens.stopped_early, images=example.images
    )


def _untrained(example: Example, ids: list[int]) -> Encoded | None:
    return Encoded(example.id, ids, [IGNORE] * len(ids)) if ids else None
