"""Examples to tokens. This is the one place that makes labels of text.

A reply is trained after exactly the tokens that generation would be given for it. So each reply is found by rendering
the dialogue up to it, and no template needs markers. Replies share a sequence for as long as each prompt continues the
tokens so far; where a template rewrites earlier turns, the next reply starts a sequence of its own.
"""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE, Encoded, Group
from lit_ft.common.errors import first_line
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.processing.chat import PROBE, Chat, Message, start_ids
from lit_ft.processing.images import MARKER, Vision


class TooLong(RowError):
    pass


@dataclass
class EncodedRow:
    groups: list[Group] = field(default_factory=list)
    prompt: Encoded | None = None
    """What generation is given: everything before the last reply."""
    prompt_text: str = ""
    target: str | None = None
    cut: str | None = None
    """What was cut, for the user."""
    used_template: bool = False
    images: list[Any] = field(default_factory=list)


@dataclass
class _Turn:
    prompt_text: str
    prompt: list[int]
    reply: list[int] = field(default_factory=list)
    target: str | None = None


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        window: int,
        long_rows: str,
        raw_prompts: bool,
        vision: Vision | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.window = window
        self.long_rows = long_rows
        self.vision = vision
        self.chat = Chat(tokenizer, takes_images=vision is not None)
        self.raw_pairs = raw_prompts or (self.chat.is_builtin and vision is None)
        self._start = start_ids(tokenizer)

    def for_training(self, example: Example) -> EncodedRow:
        if example.text is not None:
            return EncodedRow([[window] for window in self._windows(example)])
        if example.answers:
            return self._compared(example)
        turns = self._turns(example)
        sequences: list[Encoded] = []
        for turn in turns:
            last = sequences[-1] if sequences else None
            if last is None or turn.prompt[: len(last.input_ids)] != last.input_ids:
                sequences.append(last := Encoded(example.id, [], []))
            last.labels += [IGNORE] * (len(turn.prompt) - len(last.input_ids)) + turn.reply
            last.input_ids = turn.prompt + turn.reply
            last.labels[0] = IGNORE
        row = self._query(example, turns[-1])
        sequences, row.cut = self._fit(sequences)
        row.groups = [[sequence] for sequence in sequences]
        return row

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
        return dataclasses.replace(rows[0], groups=[group], cut=next((row.cut for row in rows if row.cut), None))

    def for_generation(self, example: Example) -> EncodedRow:
        """The prompt alone. A last reply, if the row has one, is the target."""
        if example.text is not None:
            turn = self._raw_turn(example.text, None)
        elif not example.messages:
            raise RowError("no messages")
        elif example.messages[-1]["role"] == "assistant":
            turn = self._turn(example, len(example.messages) - 1)
        else:
            turn = self._turn(example, len(example.messages))
        row = self._query(example, turn)
        if row.prompt is None:
            raise RowError("the prompt is empty")
        if len(turn.prompt) >= self.max_length:
            raise TooLong(f"the prompt has {len(turn.prompt):,} tokens, and data.max_length is {self.max_length:,}")
        return row

    def _query(self, example: Example, turn: _Turn) -> EncodedRow:
        prompt = Encoded(example.id, turn.prompt, [IGNORE] * len(turn.prompt)) if turn.prompt else None
        templated = example.text is None and not (example.is_completion and self.raw_pairs)
        return EncodedRow([], prompt, turn.prompt_text, turn.target, used_template=templated, images=example.images)

    def _windows(self, example: Example) -> list[Encoded]:
        """A long text becomes several sequences. They overlap by one token, so each token is trained once."""
        if not (example.text or "").strip():
            raise RowError("the text is empty, so nothing to train on")
        ids = self._with_end(self._raw_turn(example.text or "", None).prompt)
        windows = (ids[start : start + self.window] for start in range(0, len(ids) - 1, self.window - 1))
        return [Encoded(example.id, window, [IGNORE, *window[1:]]) for window in windows]

    def _turns(self, example: Example) -> list[_Turn]:
        replies = [
            index
            for index, message in enumerate(example.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not replies:
            raise RowError(f"no {'completion' if example.is_completion else 'assistant turn'}, so nothing to train on")
        if not any(example.messages[i]["content"].strip() or example.messages[i].get("tool_calls") for i in replies):
            raise RowError(f"the {'completion' if example.is_completion else 'reply'} is empty, so nothing to train on")
        if example.is_completion and not example.messages[0]["content"].strip():
            raise RowError("the prompt is empty (text without one goes in a `text` column)")
        return [self._turn(example, index) for index in replies]

    def _turn(self, example: Example, index: int) -> _Turn:
        """The prompt for the message at `index`, and that message as its reply if it exists."""
        before, reply = example.messages[:index], next(iter(example.messages[index:]), None)
        if example.is_completion and self.raw_pairs:
            text = before[0]["content"] if before else ""
            text = text.replace(MARKER, self.vision.marker) if self.vision else text
            turn = self._raw_turn(self._with_images(text, before, example), reply["content"] if reply else None)
            return dataclasses.replace(turn, prompt_text=text)
        prompt_text = self._render_prompt(before, example.tools)
        expanded = self._with_images(prompt_text, before, example)
        turn = _Turn(prompt_text, self._ids(expanded))
        if reply is not None:
            text = self._render_reply(before, reply, example.tools, prompt_text)
            turn.reply = self._continuation(expanded, turn.prompt, text)
            turn.target = text.removesuffix(self.chat.ending) if reply.get("tool_calls") else reply["content"]
            # Generation stops at special tokens only, so a template that writes none needs one added.
            is_last = index == len(example.messages) - 1
            if self.chat.end_of_turn is None and (is_last or not self.chat.ending):
                turn.reply = self._with_end(turn.reply)
        return turn

    def _with_images(self, text: str, messages: list[Message], example: Example) -> str:
        """The text as the processor would give it to the tokenizer."""
        if self.vision is None:
            return text
        first, *rest = text.split(self.vision.marker)
        if len(rest) != sum(message["content"].count(MARKER) for message in messages):
            raise _dropped("an image")
        return first + "".join(image + part for image, part in zip(example.image_texts, rest, strict=False))

    def _raw_turn(self, prompt_text: str, completion: str | None) -> _Turn:
        ids = self._ids(prompt_text)
        start = [] if ids[: len(self._start)] == self._start else self._start
        reply = [] if completion is None else self._with_end(self._continuation(prompt_text, ids, completion))
        return _Turn(prompt_text, start + ids, reply, completion)

    def _render_prompt(self, messages: list[Message], tools: list[Any] | None) -> str:
        if not messages:
            return self._render([{"role": "assistant", "content": PROBE}], tools).partition(PROBE)[0]
        text = self._render(messages, tools, to_reply=True)
        for message in messages:
            if message["role"] != "assistant" and not _shows(text, message["content"]):
                raise _dropped(f"a {message['role']} message")
        if tools and not all(tool.get("function", tool).get("name", "") in text for tool in tools):
            raise _dropped("the tools")
        return text

    def _render_reply(self, before: list[Message], reply: Message, tools: list[Any] | None, prompt: str) -> str:
        whole = self._render([*before, reply], tools)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:  # the generation prompt has something that the history lacks, such as an opening <think>
            probed = self._render([*before, {"role": "assistant", "content": PROBE}], tools)
            text = whole[len(os.path.commonprefix([whole, probed.partition(PROBE)[0]])) :]  # noqa: RUF071
        if calls := reply.get("tool_calls"):
            if not all(call["function"]["name"] in text for call in calls):
                raise _dropped("tool calls")
        elif not _shows(text, reply["content"]):  # the template drops reasoning even from the last reply
            opened = prompt[prompt.rfind("<") :]
            return reply["content"].removeprefix(opened) + self.chat.ending
        closing = self.chat.end_of_turn
        return text[: text.rindex(closing) + len(closing)] if closing and closing in text else text.rstrip()

    def _render(self, messages: list[Message], tools: list[Any] | None, to_reply: bool = False) -> str:
        try:
            return self.chat.render(messages, tools, to_reply=to_reply)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the model's chat template refuses it: {first_line(error)}") from None

    def _continuation(self, prompt_text: str, prompt: list[int], text: str) -> list[int]:
        """The tokens of `text` as they follow the prompt, never merged with the prompt's last token."""
        for context, context_ids in ((prompt_text, prompt), ("\n", None), ("#", None)):
            context_ids = self._ids(context) if context_ids is None else context_ids
            ids = self._ids(context + text)  # alone, some tokenizers would put a space before it
            if ids[: len(context_ids)] == context_ids:
                return ids[len(context_ids) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except TypeError:
            raise RowError("the text has half of a Unicode character (a lone surrogate)") from None

    def _with_end(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if ids[-1:] == [end] else [*ids, end]

    def _fit(self, sequences: list[Encoded]) -> tuple[list[Encoded], str | None]:
        limit, longest = self.max_length, max(len(sequence.input_ids) for sequence in sequences)
        if longest <= limit:
            return sequences, None
        if self.long_rows != "cut":
            raise TooLong(f"{longest:,} tokens, and data.max_length is {limit:,}")
        if self.vision and any(self.vision.placeholder in sequence.input_ids[limit:] for sequence in sequences):
            raise TooLong(f"{longest:,} tokens, and a cut to data.max_length ({limit:,}) would cut an image")
        for sequence in sequences:
            del sequence.input_ids[limit:], sequence.labels[limit:]
        kept = [sequence for sequence in sequences if any(label != IGNORE for label in sequence.labels)]
        if not kept:
            raise TooLong(f"the prompt alone fills data.max_length ({limit:,} tokens), so nothing to train on")
        return kept, f"cut from {longest:,} to {limit:,} tokens"


def _shows(rendered: str, content: str) -> bool:
    """Whether the content's words survive in order. Templates may trim it, escape it or rewrite its tags."""
    at = 0
    for word in content.split():
        if word.isascii() and word.isalnum():
            at = rendered.find(word, at)
            if at < 0:
                return False
    return True


def _dropped(what: str) -> RowError:
    return RowError(f"the model's chat template leaves out {what} (model.chat_template=builtin writes everything)")
