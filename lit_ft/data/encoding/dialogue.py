"""Renders a dialogue under a chat template, as the text of each reply and of the prompt before it.

A reply's text is found by rendering the dialogue with and without that reply, so no `{% generation %}` tag is needed.
Doing that for every reply of a long dialogue would take quadratic time. There only the last few messages are rendered,
and their text is joined to the text so far. One rendering of the whole dialogue then confirms the result.
"""

import os
from dataclasses import dataclass, replace

from lit_ft.common.errors import first_line
from lit_ft.data.encoding.coverage import Coverage, appears_in, dropped_by_template
from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import PROBE, REPLY, Chat, Message, TemplateVariables, Tool
from lit_ft.processing.reasoning import THINK, Reasoning, Tags

# Up to this many messages, rendering all of them costs no more than rendering the last few.
_MAX_MESSAGES_RENDERED_WHOLE = 12

LEFT_OUT = "with something left out"
"""The words by which a warning describes rows of which some part was not encoded. It is the action of a note."""


class JoinMismatch(Exception):
    """The joined text differs from the whole dialogue's, since the template's output depends on distant messages."""


@dataclass
class Turn:
    """The rendered text of one reply and of its prompt."""

    index: int
    """The reply's index among the messages. It is their count if the reply is yet to be generated."""
    prompt: str
    """All that comes before the reply, including the template's generation prompt."""
    kwargs: TemplateVariables
    """The template variables that the prompt was rendered with."""
    reply: str | None = None
    is_joined: bool = False
    """Whether the prompt was joined from pieces, and so must be confirmed against the whole dialogue."""


class Dialogue:
    """Renders the turns of one dialogue, and collects notes on what the template changes or leaves out.

    Args:
        coverage: The chat template, with the checks for what it drops.
        reasoning: How that template writes a reply's reasoning.
        messages: The dialogue, in OpenAI's form.
        tools: The tools that the assistant may call.
        kwargs: The row's own variables for the template, such as `enable_thinking`.
    """

    def __init__(
        self,
        coverage: Coverage,
        reasoning: Reasoning,
        messages: list[Message],
        tools: list[Tool] | None,
        kwargs: TemplateVariables,
    ) -> None:
        self._chat: Chat = coverage.chat
        self._coverage = coverage
        self._reasoning = reasoning
        self._tools = tools
        self._kwargs = kwargs
        self._messages = [self._separate_reasoning(message) for message in messages]
        self._leading_system_count = _count_leading_system_messages(messages)

        self.joins_turns = True
        """Whether a long dialogue's prompts may be joined from pieces. Turn it off after a `JoinMismatch`."""
        self.notes: list[tuple[str, str]] = []
        """The warnings for the user, each once: an action, which is what was done with the row, and its cause."""

    def render_turn(self, index: int, previous: Turn | None = None) -> Turn:
        """Render the prompt for the message at `index`, and that message as its reply if it exists.

        `previous` is the turn that was rendered just before, if any. The messages up to it are not checked again.
        """
        if previous is None:
            return self._render_turn(list(range(index)), index, check_from=0)
        if not self.joins_turns or index <= _MAX_MESSAGES_RENDERED_WHOLE:
            return self._render_turn(list(range(index)), index, check_from=previous.index + 1)
        return self._join_turn(index, previous)

    def render_whole(self) -> str:
        """Render all the messages with no generation prompt after them, as a classifier reads them."""
        *history, last = self._messages
        text = self._render(self._messages, self._kwargs)
        reply = last if last["role"] == "assistant" else None
        if reply is None:
            history.append(last)

        for cause in self._coverage.check(history, len(history), reply, self._tools, text):
            self._note(LEFT_OUT, cause)
        if reply is not None and not appears_in(text, self._reasoning_of(reply)):
            self._note(LEFT_OUT, "the chat template leaves out its reasoning")
        return text

    def confirm_joins(self, last_turn: Turn | None) -> None:
        """Raise `JoinMismatch` if a joined turn differs from a rendering of the whole dialogue up to it.

        Call this on the last of a run of consecutive turns, whose prompt holds all the joins before it.
        """
        if last_turn is None or not last_turn.is_joined:
            return
        whole = self._render_turn(list(range(last_turn.index)), last_turn.index, check_from=None)
        if whole.prompt != last_turn.prompt or whole.reply != last_turn.reply:
            raise JoinMismatch

    def _separate_reasoning(self, message: Message) -> Message:
        """Move a reply's inline `<think>` block to its `reasoning_content`, if the template can't take it inline."""
        if message["role"] != "assistant" or THINK.closer not in message["content"]:
            return message
        thought, answer = self._reasoning.split_message(message["content"])
        if self._reasoning.takes_inline or answer == message["content"] or "reasoning_content" in message:
            return message

        separated = {**message, "content": answer}
        if thought.strip():
            separated["reasoning_content"] = thought
        return separated

    def _join_turn(self, index: int, previous: Turn) -> Turn:
        """Render a turn from the last few messages only, and join what its prompt adds to the previous turn's text."""
        context = self._context_indices(previous.index)
        recent = [*context, *range(previous.index, index)]
        local_turn = self._render_turn(recent, index, check_from=previous.index + 1)

        previous_reply = previous.reply or ""
        local_previous_text = self._render_prompt(context, previous.kwargs) + previous_reply
        if local_turn.prompt.startswith(local_previous_text):
            new_text = local_turn.prompt[len(local_previous_text) :]
            return replace(local_turn, prompt=previous.prompt + previous_reply + new_text, is_joined=True)

        # The template rewrote the previous turn, as by dropping its reasoning, so the run of joins ends here.
        self.confirm_joins(previous)
        return self._render_turn(list(range(index)), index, check_from=None)

    def _context_indices(self, reply_index: int) -> list[int]:
        """Return the indices of the messages before a reply on which the reply's rendering may depend.

        Those are the leading system messages, the user's last request, and the messages since that request. If the
        assistant has replied since, as with a tool call, they are taken only from its last reply on.
        """
        last_index_of_role: dict[str, int] = {}
        for index in reversed(range(reply_index)):
            last_index_of_role.setdefault(self._messages[index]["role"], index)
            if "user" in last_index_of_role:
                break

        request_index = last_index_of_role.get("user", 0)
        recent_start = max(request_index, last_index_of_role.get("assistant", 0))
        indices = {*range(self._leading_system_count), request_index, *range(recent_start, reply_index)}
        return sorted(indices - {reply_index})

    def _render_turn(self, history_indices: list[int], index: int, check_from: int | None) -> Turn:
        """Render the message at `index` as a reply to the messages at `history_indices`.

        The messages from the index `check_from` on are checked to be in the prompt. With None, none is checked.
        """
        turn = Turn(index, self._render_prompt(history_indices, self._kwargs), self._kwargs)
        reply = self._messages[index] if index < len(self._messages) else None
        if reply is not None and self._reasoning_of(reply).strip() and self._reasoning.is_off(turn.prompt, turn.kwargs):
            reply = self._enable_thinking_or_drop_reasoning(turn, history_indices, reply)

        history = [self._messages[history_index] for history_index in history_indices]
        if check_from is not None:
            new_messages = sum(history_index >= check_from for history_index in history_indices)
            for cause in self._coverage.check(history, new_messages, reply, self._tools, turn.prompt):
                self._note(LEFT_OUT, cause)

        if reply is not None:
            turn.reply = self._render_reply(history, reply, turn)
        return turn

    def _enable_thinking_or_drop_reasoning(self, turn: Turn, history_indices: list[int], reply: Message) -> Message:
        """Reconcile a reply that has reasoning with a prompt that turns thinking off, and return the reply.

        If the template has a variable such as `enable_thinking` that the user hasn't set, `turn` is changed in place to
        a prompt with thinking turned on. Otherwise the reply is returned without its reasoning.
        """
        kwargs = {**self._reasoning.thinking_switch, **self._kwargs}
        prompt = self._render_prompt(history_indices, kwargs)
        if not self._reasoning.is_off(prompt, kwargs):
            turn.prompt = prompt
            turn.kwargs = kwargs
            [(name, value)] = self._reasoning.thinking_switch.items()
            self._note("with thinking turned on", f"it has reasoning, so {name} is {str(value).lower()}")
            return reply

        self._note(LEFT_OUT, "its reasoning is left out, because thinking is turned off")
        answer = self._reasoning.split_message(reply["content"]).answer
        return {**reply, "content": answer, "reasoning_content": None}

    def _note(self, action: str, cause: str) -> None:
        """Add a note for the user, unless the dialogue has the same one already."""
        if (action, cause) not in self.notes:
            self.notes.append((action, cause))

    def _reasoning_of(self, reply: Message) -> str:
        """Return a reply's reasoning, from its `reasoning_content` or from a `<think>` block in its content."""
        return reply.get("reasoning_content") or self._reasoning.split_message(reply["content"]).reasoning

    def _render_prompt(self, history_indices: list[int], kwargs: TemplateVariables) -> str:
        """Return the text of the messages at these indices, followed by the template's generation prompt."""
        if not history_indices:
            # No template renders an empty dialogue, so take what it writes before a dummy reply, whose text is PROBE.
            return self._render([REPLY], kwargs).partition(PROBE)[0]
        history = [self._messages[index] for index in history_indices]
        return self._render(history, kwargs, to_reply=True)

    def _render_reply(self, history: list[Message], reply: Message, turn: Turn) -> str:
        """Return the text that a model must write after `turn.prompt` for this reply, with its end-of-turn token."""
        text = self._text_added_by_reply(history, reply, turn)
        end_of_turn = self._chat.end_of_turn
        if end_of_turn and end_of_turn in text:
            text = text[: text.rindex(end_of_turn) + len(end_of_turn)]
        else:
            text = text.rstrip()

        answer = self._reasoning.split_message(reply["content"]).answer
        if calls := reply.get("tool_calls"):
            if not all(appears_in(text, call["function"]) for call in calls):
                raise dropped_by_template("tool calls or their arguments")
            if not appears_in(text, answer):
                self._note(LEFT_OUT, "the chat template leaves out the text beside a tool call")
        elif not appears_in(text, answer):
            # The template damaged the answer, as some do by cutting it at a tag, so the content is taken as it is.
            text = reply["content"] + self._chat.reply_suffix

        return self._repair_reasoning(text, reply, answer, turn.prompt)

    def _text_added_by_reply(self, history: list[Message], reply: Message, turn: Turn) -> str:
        """Return what the template writes for a reply after the history's text and the header of the reply."""
        whole = self._render([*history, reply], turn.kwargs)
        if whole.startswith(turn.prompt):
            return whole[len(turn.prompt) :]

        # The generation prompt has something that a finished dialogue lacks, such as an opening <think>.
        before_content = self._render([*history, REPLY], turn.kwargs).partition(PROBE)[0]
        if not whole.startswith(before_content):
            before_content = os.path.commonprefix([whole, before_content])  # noqa: RUF071
        return whole[len(before_content) :]

    def _repair_reasoning(self, text: str, reply: Message, answer: str, prompt: str) -> str:
        """Return a reply's rendered text with its reasoning in place, opened once and closed once after the prompt.

        Many templates drop the reasoning. `answer` is the reply's content without any inline reasoning. The
        template's tags are the text before and after the reasoning, such as `<think>` and `</think>` with their line
        breaks. The opener and the closer are the bare tags. A template that has no place for reasoning has no tags.
        """
        tags = self._reasoning.tags
        thought = self._reasoning_of(reply)
        if tags is None:
            if not appears_in(text, thought):
                self._note(LEFT_OUT, "the chat template has no place for its reasoning")
            return text

        before_closer, closer, _ = text.partition(tags.closer)
        if thought.strip() and not (closer and appears_in(before_closer, thought)):
            is_inline = answer != reply["content"]
            thinking_block = reply["content"].removesuffix(answer) if is_inline else tags.before + thought + tags.after
            text = thinking_block + _without_empty_thinking_block(text, tags).lstrip("\n")

        if self._reasoning.is_open(prompt):
            return _continue_open_thinking_block(text, prompt, tags)
        return text

    def _render(self, messages: list[Message], kwargs: TemplateVariables, to_reply: bool = False) -> str:
        """Apply the chat template to messages and the dialogue's tools, and raise a `RowError` if it refuses them.

        With `to_reply`, the text ends in the generation prompt, which opens the assistant's next message.
        """
        try:
            return self._chat.render(messages, self._tools, kwargs, to_reply=to_reply)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the model's chat template refuses it: {first_line(error)}") from None


def _count_leading_system_messages(messages: list[Message]) -> int:
    """Count the system messages that come before any other message."""
    for index, message in enumerate(messages):
        if message["role"] != "system":
            return index
    return len(messages)


def _without_empty_thinking_block(text: str, tags: Tags) -> str:
    """Return a reply's text without the empty `<think></think>`, or the like, that a template may start it with."""
    before_closer, closer, after_closer = text.partition(tags.closer)
    is_empty_block = closer and not before_closer.replace(tags.opener, "").strip()
    return after_closer if is_empty_block else text


def _continue_open_thinking_block(text: str, prompt: str, tags: Tags) -> str:
    """Return a reply's text as it must follow a prompt that ends in an opening tag: closed, and not opened again."""
    if text.lstrip().startswith(tags.opener):
        whitespace_after_opener = prompt[len(prompt.rstrip()) :]
        return text.lstrip().removeprefix(tags.opener).removeprefix(whitespace_after_opener)
    if tags.closer in text:
        return text
    return tags.after + text
