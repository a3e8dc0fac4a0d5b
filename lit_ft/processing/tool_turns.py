"""The tokens that a chat template puts between a model's tool calls and its next turn.

A dialogue that is being sampled is never rendered again, because templates rewrite earlier turns, and because a text
may be tokenized in another way than the model wrote it. What is to be appended is cut out of a made-up dialogue.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from transformers import PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError
from lit_ft.processing.chat import PROBE, QUESTION, Chat, Message, TemplateVariables, Tool, any_of
from lit_ft.processing.control_tokens import ControlTokens
from lit_ft.processing.tool_calls import split_calls

ENVIRONMENT_COLUMN = "environment"
"""The column that names a row's environment, where there are several."""
OfferedTools = Mapping[str | None, list[Tool]]
"""The schemas that a prompt shows, by the name of its row's environment. The key None stands for every row."""

_PROBE_NAME = "look_up"
_PROBE_ARGUMENTS = {"key": PROBE}
_PROBE_RESULT = "Zq7result7qZ"
_PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "Look a key up.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "The key."}},
            "required": ["key"],
        },
    },
}
_WAY_OUT = (
    "Set model.chat_template to the file of a template that has tools, or to `builtin`. A model must first learn a "
    "template that is new to it, in a supervised run on dialogues with calls."
)


class _Junction(NamedTuple):
    """The text around the place where a turn with calls ends."""

    ending: str
    """What the model writes after its last argument."""
    results: str
    """All from there to where the model writes again."""


class PromptEdit(NamedTuple):
    """A change to the end of a prompt."""

    removed_ids: list[int]
    added_ids: list[int]


class ToolTurns:
    """Writes tools' results and environments' observations as tokens, under a tokenizer's chat template.

    A control token that either of them quotes is written as ordinary text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._chat = Chat(tokenizer)
        self._control_tokens = ControlTokens(tokenizer, self._chat.special_tokens | self._chat.markup_tokens)

    def check(self) -> None:
        """Refuse a template that doesn't show tools or their results, or whose calls can't be parsed."""
        chat = self._chat
        prompt = chat.probe([QUESTION], [_PROBE_TOOL], to_reply=True)
        dialogue = chat.probe([QUESTION, _calls_of([_PROBE_NAME])], [_PROBE_TOOL])
        shared = os.path.commonprefix([prompt, dialogue])  # noqa: RUF071
        reply = dialogue.removeprefix(shared).rstrip()
        _, calls = split_calls(chat, reply, reply, shared, [_PROBE_TOOL])

        if _PROBE_NAME not in prompt:
            defect = "doesn't show tools"
        elif calls != [{"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}]:
            defect = "writes no tool calls that can be parsed as JSON, as XML or by the tokenizer's response_template"
        elif self._probe_junction is None or _PROBE_RESULT not in self._probe_junction.results:
            defect = "doesn't show a tool's result after its call"
        else:
            return
        raise UsageError(f"The model's chat template {defect}, so GRPO can't use tools. {_WAY_OUT}")

    @cached_property
    def _probe_junction(self) -> _Junction | None:
        result = {"role": "tool", "name": _PROBE_NAME, "content": _PROBE_RESULT}
        return self._junction([result], [_PROBE_TOOL], {})

    @cached_property
    def stop_ids(self) -> list[int]:
        """The special token at which a turn with calls ends, if there is one. It need not be the one that ends a reply.

        It closes the calls, as `<|call|>` does, or else it opens their results, as `<|observation|>` does.
        """
        if self._probe_junction is None:
            return []
        special_tokens = self._chat.special_tokens
        pattern = any_of(special_tokens)
        ending, results = self._probe_junction

        closers = [match[0] for match in pattern.finditer(ending) if match.end() == len(ending)]
        if closers:
            return [special_tokens[closers[0]]]
        opener = pattern.match(results.lstrip())
        return [special_tokens[opener[0]]] if opener else []

    def result_ids(
        self, results: Sequence[Message], stop_id: int, tools: list[Tool], kwargs: TemplateVariables
    ) -> list[int]:
        """Return the tokens that follow a turn's calls: their results, and the opening of the model's next turn.

        Args:
            results: A `tool` message for each call, with the `name` that was called.
            stop_id: The token with which the model has ended its turn.
            tools: The tools that the prompt shows.
            kwargs: The row's variables for the template.
        """
        junction = self._junction(self._control_tokens.escape(list(results), set()), tools, kwargs)
        if junction is None:
            raise UsageError(f"The model's chat template refuses the results of {len(results)} calls. {_WAY_OUT}")

        stop_token = cast(str, self._tokenizer.convert_ids_to_tokens(stop_id))
        text = junction.results
        if not junction.ending.endswith(stop_token) and text.lstrip().startswith(stop_token):
            text = text.lstrip().removeprefix(stop_token)  # the model has opened the results itself

        # Some tokenizers put a space before a text, so this one is encoded where it stands.
        stop_length = len(self._control_tokens.encode_with_stand_ins(stop_token))
        return self._control_tokens.encode_with_stand_ins(stop_token + text)[stop_length:]

    def _junction(self, results: list[Message], tools: list[Tool], kwargs: TemplateVariables) -> _Junction | None:
        """Render results after made-up calls of their tools, or return None if the template can't."""
        names = [result["name"] for result in results]
        results = [{**result, "tool_call_id": _call_id(index)} for index, result in enumerate(results)]
        for called in (names, names[:1]):  # some templates take only one call in a turn, though a model may make more
            dialogue = [QUESTION, _calls_of(called)]
            _, has_calls, ending = self._chat.probe(dialogue, tools, kwargs).partition(PROBE)
            after_calls = self._chat.probe(dialogue + results, tools, kwargs, to_reply=True).partition(PROBE)[2]

            end_of_turn = self._chat.end_of_turn
            if end_of_turn and end_of_turn in ending:
                ending = ending[: ending.index(end_of_turn) + len(end_of_turn)]
            ending = ending.rstrip()
            if has_calls and after_calls and after_calls.startswith(ending):
                return _Junction(ending, after_calls.removeprefix(ending))
        return None

    def observation_edit(
        self, messages: list[Message], observation: str, tools: list[Tool] | None, kwargs: TemplateVariables
    ) -> PromptEdit:
        """Return how the tokens of a prompt change when a text is added to the last of its `messages`.

        Only its end changes, so the tokens before, such as those of images, stay as the data has encoded them.
        """
        *earlier, last = messages
        observed = {**last, "content": last["content"] + self._control_tokens.escape(observation, set())}
        old_ids, new_ids = (
            self._control_tokens.encode_with_stand_ins(self._chat.render(dialogue, tools, kwargs, to_reply=True))
            for dialogue in (messages, [*earlier, observed])
        )
        shared = len(os.path.commonprefix([old_ids, new_ids]))  # noqa: RUF071
        return PromptEdit(old_ids[shared:], new_ids[shared:])


def _calls_of(names: Sequence[str]) -> Message:
    """Return a made-up turn that calls these tools. `PROBE` stands in it once, as the last call's argument."""
    calls = []
    for index, name in enumerate(names):
        arguments = _PROBE_ARGUMENTS if index == len(names) - 1 else {}
        function = {"name": name, "arguments": arguments}
        calls.append({"id": _call_id(index), "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _call_id(index: int) -> str:
    """Return an id for a turn's call. Some templates insist on nine letters and digits."""
    return f"c{index:08d}"
