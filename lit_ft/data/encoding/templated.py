"""Encodes dialogues through the chat template.

A reply is trained after exactly the tokens that generation would be given for it. Replies share a sequence for as long
as each prompt continues the tokens so far. Where a template rewrites earlier turns, as by dropping their reasoning, the
next reply starts a sequence of its own.

Control tokens are those that structure a dialogue, such as `<|im_end|>`. Where a message quotes one, a stand-in word
replaces it during rendering, so that it is encoded as ordinary text.
"""

from functools import cached_property

from lit_ft.common.batch import Encoded
from lit_ft.data.encoding.coverage import Coverage
from lit_ft.data.encoding.dialogue import LEFT_OUT, Dialogue, JoinMismatch, Turn
from lit_ft.data.encoding.encoded_row import EncodedRow, Exchange, append_exchange, build_row
from lit_ft.data.encoding.example import Example
from lit_ft.data.encoding.images import expand_image_markers
from lit_ft.data.encoding.prefill import move_prefill_to_prompt
from lit_ft.data.encoding.tokens import BoundaryTokens, IncrementalTokenizer
from lit_ft.processing.chat import QUESTION, REPLY, Chat
from lit_ft.processing.control_tokens import ControlTokens, control_tokens_of
from lit_ft.processing.images import IMAGE_MARKER
from lit_ft.processing.inputs import InputSpec
from lit_ft.processing.reasoning import Reasoning


class TemplatedEncoder:
    """Makes the token ids and labels of dialogues under one model's chat template.

    Args:
        spec: The model's tokenizer, image processor and stop tokens.
        chat: Its chat template.
        max_length: The most tokens in a sequence.
    """

    def __init__(self, spec: InputSpec, chat: Chat, max_length: int) -> None:
        self._tokenizer = spec.tokenizer
        self._vision = spec.vision
        self._stop_ids = spec.stop_ids
        self._chat = chat
        self._max_length = max_length
        self._boundaries = BoundaryTokens(spec.tokenizer)  # adds the start and end tokens
        self._coverage = Coverage(chat)  # finds what of a dialogue the template would leave out

    @cached_property
    def _reasoning(self) -> Reasoning:
        """How the template writes reasoning. That is found by rendering test dialogues, so only once it is needed."""
        return Reasoning(self._chat)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        """The tokens that a message must not forge."""
        markers = {IMAGE_MARKER, *self._reasoning.markers}
        if self._vision:
            markers.add(self._vision.marker)
        return control_tokens_of(self._chat, self._stop_ids, markers)

    @cached_property
    def _tool_call_tags(self) -> list[str]:
        """The control tokens that a model writes as part of its text, such as `<tool_call>`.

        A reply may hold its calls as text with these tags. They are the control tokens that the tokenizer doesn't mark
        as special, and that the template doesn't write in a dialogue without calls.
        """
        tool_result = {"role": "tool", "content": "?"}
        text_without_calls = self._chat.probe([QUESTION, REPLY]) + self._chat.probe([QUESTION, REPLY, tool_result])
        return [
            token
            for token in self._control_tokens.ids
            if token not in self._chat.special_tokens and token not in text_without_calls
        ]

    def encode(self, example: Example, reply_indices: list[int]) -> EncodedRow:
        """Encode a dialogue, with labels on the messages at `reply_indices`.

        The last index is that of the reply which generation is asked for. It may be one past the last message.
        """
        template_kwargs = self._used_kwargs(example)
        dialogue, escaped_tokens = self._escaped_dialogue(example, template_kwargs)

        tokenizer = IncrementalTokenizer(self._control_tokens, self._max_length, has_stand_ins=bool(escaped_tokens))
        try:
            row = self._encode_replies(example, dialogue, reply_indices, tokenizer)
        except JoinMismatch:
            dialogue.joins_turns = False
            row = self._encode_replies(example, dialogue, reply_indices, tokenizer)

        row.request = _request_of(example, reply_indices[-1], template_kwargs)
        self._finish_row(row, example, dialogue, template_kwargs, escaped_tokens)
        if reply_indices[-1] < len(example.messages) - 1:
            row.notes.append((LEFT_OUT, "the turns after the last trained reply are not used"))
        return row

    def encode_whole(self, example: Example) -> tuple[EncodedRow, list[int]]:
        """Return a dialogue's token ids as `apply_chat_template` gives them, and a row with its text and its notes."""
        template_kwargs = self._used_kwargs(example)
        dialogue, escaped_tokens = self._escaped_dialogue(example, template_kwargs)
        tokenizer = IncrementalTokenizer(self._control_tokens, self._max_length, has_stand_ins=bool(escaped_tokens))
        text = dialogue.render_whole()
        ids = tokenizer.encode(text)

        row = EncodedRow(prompt_text=text, is_partly_tokenized=tokenizer.stopped_early)
        self._finish_row(row, example, dialogue, template_kwargs, escaped_tokens)
        return row, ids

    def _used_kwargs(self, example: Example) -> dict[str, object]:
        """Return those of a row's template variables that the template reads."""
        return {name: value for name, value in example.template_kwargs.items() if self._chat.reads(name)}

    def _finish_row(
        self,
        row: EncodedRow,
        example: Example,
        dialogue: Dialogue,
        template_kwargs: dict[str, object],
        escaped_tokens: set[str],
    ) -> None:
        """Add to a row what rendering has left out or changed, and put quoted control tokens back into its texts."""
        row.used_template = True
        row.unused_fields = self._unused_fields(example, template_kwargs)
        row.notes += dialogue.notes
        if escaped_tokens:
            row.notes.append(("with control tokens as text", f"{', '.join(sorted(escaped_tokens))} in a message"))
            row.prompt_text = self._control_tokens.unescape(row.prompt_text)
            if row.target:
                row.target = self._control_tokens.unescape(row.target)

    def _escaped_dialogue(self, example: Example, template_kwargs: dict[str, object]) -> tuple[Dialogue, set[str]]:
        """Return the example's dialogue with stand-ins for the control tokens that it quotes, and those tokens."""
        escape = self._control_tokens.escape
        escaped_tokens: set[str] = set()

        messages = []
        for message in example.messages:
            allowed = self._tool_call_tags if message["role"] == "assistant" else ()
            messages.append(escape(message, escaped_tokens, allowed))
        tools = escape(example.tools, escaped_tokens, allowed=self._tool_call_tags)
        kwargs = escape(template_kwargs, escaped_tokens)
        return Dialogue(self._coverage, self._reasoning, messages, tools, kwargs), escaped_tokens

    def _unused_fields(self, example: Example, used_kwargs: dict[str, object]) -> list[str]:
        """Return the names of the messages' fields and of the template variables that the template doesn't use."""
        unused = []
        for message in example.messages:
            unused += [f"{message['role']}.{name}" for name in self._coverage.unused_fields(message)]
        unused += [f"chat_template_kwargs.{name}" for name in example.template_kwargs if name not in used_kwargs]
        return unused

    def _encode_replies(
        self, example: Example, dialogue: Dialogue, reply_indices: list[int], tokenizer: IncrementalTokenizer
    ) -> EncodedRow:
        """Render and tokenize each reply with its prompt, and collect them in as few sequences as the template allows.

        Once the dialogue is past `max_length`, replies are skipped, since they would be cut off. There are two
        exceptions. Generation needs the last reply's prompt. And at a new request of the user, a template may drop
        earlier reasoning and so bring the prompt back under the limit. Such replies are rendered until one of their
        prompts is still too long.
        """
        sequences: list[Encoded] = []
        previous_turn = None
        is_past_limit = False
        prompt_may_shrink = True
        for index in reply_indices:
            if is_past_limit and index != reply_indices[-1]:
                answers_user = example.messages[index - 1]["role"] == "user"
                if not (prompt_may_shrink and answers_user):
                    dialogue.confirm_joins(previous_turn)
                    previous_turn = None
                    continue

            turn = dialogue.render_turn(index, previous_turn)
            exchange = self._tokenize_turn(example, turn, tokenizer)
            append_exchange(sequences, exchange, example.id)

            previous_turn = turn
            prompt_may_shrink = not is_past_limit or len(exchange.prompt_ids) < self._max_length
            is_past_limit = len(exchange.prompt_ids) + len(exchange.reply_ids) >= self._max_length

        dialogue.confirm_joins(previous_turn)
        return build_row(example, sequences, exchange, tokenizer.stopped_early)

    def _tokenize_turn(self, example: Example, turn: Turn, tokenizer: IncrementalTokenizer) -> Exchange:
        """Tokenize a rendered prompt, and its reply if there is one."""
        prefill = _prefill_of(example, turn.index)
        if prefill:
            reply, escaped_prefill = self._control_tokens.escape(
                [example.messages[turn.index], prefill], set(), self._tool_call_tags
            )
            turn = move_prefill_to_prompt(turn, reply, escaped_prefill, self._chat.reply_suffix, self._reasoning)

        expanded_prompt = expand_image_markers(turn.prompt, example, turn.index, self._vision)
        prompt_ids = tokenizer.encode(expanded_prompt)
        if turn.reply is None:
            return Exchange(turn.prompt, prompt_ids, reply_ids=[], target=None)

        message = example.messages[turn.index]
        content = message["content"].removeprefix(prefill)
        is_last_message = turn.index == len(example.messages) - 1
        if example.is_cut_off and is_last_message:
            # The bare content is trained, without the ending that the template gave it.
            reply_ids = tokenizer.encode_continuation(expanded_prompt, prompt_ids, content)
            return Exchange(turn.prompt, prompt_ids, reply_ids, target=content)

        reply_ids = tokenizer.encode_continuation(expanded_prompt, prompt_ids, turn.reply)
        # Generation stops at special tokens only, so a template that ends a turn with none needs one added.
        if self._chat.end_of_turn is None and (is_last_message or not self._chat.reply_suffix):
            reply_ids = self._boundaries.with_end(reply_ids)

        if message.get("tool_calls"):
            return Exchange(turn.prompt, prompt_ids, reply_ids, self._without_end_token(turn.reply, reply_ids))
        return Exchange(turn.prompt, prompt_ids, reply_ids, target=None if prefill and not content else content)

    def _without_end_token(self, reply_text: str, reply_ids: list[int]) -> str:
        """Return the rendered text of a reply with tool calls without its end token, to compare generated text with."""
        text = reply_text.removesuffix(self._chat.reply_suffix)
        if text == reply_text and reply_ids[-1] in self._chat.special_tokens.values():
            # Some templates end a call with another token than they end an answer with.
            return text.removesuffix(self._tokenizer.convert_ids_to_tokens(reply_ids[-1]))
        return text


def _prefill_of(example: Example, reply_index: int) -> str:
    """Return the start of a reply that belongs to its prompt, which is empty for most replies."""
    if example.prefill is None or example.prefill.message_index != reply_index:
        return ""
    return example.prefill.text


def _request_of(example: Example, reply_index: int, template_kwargs: dict[str, object]) -> dict[str, object]:
    """Return what a prediction records of its dialogue: what came before the reply, and the reply's own tool calls.

    Empty entries are left out.
    """
    input_messages = []
    for message in example.messages[:reply_index]:
        input_messages.append({name: value for name, value in message.items() if name != "weight"})
    if prefill := _prefill_of(example, reply_index):
        input_messages.append({"role": "assistant", "content": prefill})

    target_calls = []
    if reply_index < len(example.messages):
        target_calls = [call["function"] for call in example.messages[reply_index].get("tool_calls", ())]

    request = {
        "input": input_messages,
        "tools": example.tools,
        "chat_template_kwargs": template_kwargs,
        "target_calls": target_calls,
    }
    return {name: value for name, value in request.items() if value}
