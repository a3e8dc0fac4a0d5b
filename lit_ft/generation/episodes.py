"""Sampling answers over several turns, between which the model's tool calls are run.

An *episode* is one sample while it is being made. A *round* is one call of the sampler, for the next turn of every
episode that isn't waiting for a tool.
"""

import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import Encoded, Prediction, Query
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.generation.rollouts import Answer, Rollout, RolloutSampler, Seeds
from lit_ft.generation.sampler import Completion, Request, Sampler, SamplingParams
from lit_ft.generation.tool_running import ToolResult, ToolRunner
from lit_ft.generation.toolbox import Equipment, Toolbox
from lit_ft.parallel import Backend
from lit_ft.processing.chat import Message, TemplateVariables, Tool
from lit_ft.processing.control_tokens import UnencodableText
from lit_ft.processing.tool_turns import ToolTurns

_PATIENCE_SECONDS = 0.25  # how long a round waits for running tools, so that quick ones don't split the batch


class TurnLimits(NamedTuple):
    """The limits of an episode, besides its number of tokens."""

    tool_turns: int | None
    """The most turns whose calls are run."""
    call_seconds: float | None


@dataclass
class _Episode:
    """One sample, from its prompt to its last turn."""

    key: tuple[int, int]
    """The key of its prompt, and its number among that prompt's samples."""
    prompt: Encoded
    query: Query
    messages: list[Message]
    """The prompt's messages, with the environment's observation."""
    schemas: list[Tool]
    template_kwargs: TemplateVariables
    equipment: Equipment
    rollout: Rollout = field(default_factory=lambda: Rollout([], [], [], is_truncated=False, failed_calls=[]))
    start: int = 0
    """The index of the model's first token in the rollout. The observation comes before it."""
    room: int = 0
    """How many more tokens it may have."""
    turns: list[Prediction] = field(default_factory=list)
    completion: list[Message] = field(default_factory=list)
    running_calls: Future[list[ToolResult]] | None = None
    has_timed_out: bool = False
    is_finished: bool = False

    def append(self, token_ids: list[int], log_probs: list[float] | None = None) -> None:
        """Add tokens, which the model has sampled if they have `log_probs`."""
        self.rollout.token_ids += token_ids
        self.rollout.is_sampled += [log_probs is not None] * len(token_ids)
        self.rollout.log_probs += log_probs or []
        self.room -= len(token_ids)


class EpisodeSampler(RolloutSampler):
    """Samples answers in which the model may call tools. The prompts must show the toolbox's schemas.

    A turn's seed depends on its sample and its number, so it doesn't matter in which round it is sampled.

    Args:
        sampler: What generates the tokens.
        tokenizer: The model's tokenizer.
        params: How tokens are chosen. `max_new_tokens` is for all turns and results, and `stop_token_ids` must be set.
        max_length: The most tokens of a prompt and a sample together, which the model's context must hold.
        toolbox: The tools and environments.
        limits: The limits on turns and on a call's time.
        backend: The run's ranks.
    """

    def __init__(
        self,
        sampler: Sampler,
        tokenizer: PreTrainedTokenizerBase,
        params: SamplingParams,
        max_length: int | None,
        toolbox: Toolbox,
        limits: TurnLimits,
        backend: Backend,
    ) -> None:
        self._template = ToolTurns(tokenizer)
        assert params.stop_token_ids is not None
        if any(toolbox.offered.values()):
            stop_ids = dict.fromkeys([*params.stop_token_ids, *self._template.stop_ids])
            params = replace(params, stop_token_ids=tuple(stop_ids))
        super().__init__(sampler, tokenizer, params, max_length)

        self._toolbox = toolbox
        self._runner = ToolRunner(limits.call_seconds)
        self._max_tool_turns = math.inf if limits.tool_turns is None else limits.tool_turns
        self._backend = backend
        self._has_warned_of_length = False

    def sample(self, prompts: Mapping[int, Encoded], count: int, seeds: Seeds) -> list[tuple[Rollout, Answer]]:
        """Return `count` samples of the first prompt, then of the second, and so on. All ranks call this together.

        The answers' environments are reset by the next call. A rank whose user code fails raises only once the others
        have finished, since their rounds need it.
        """
        with self._sampler.session():
            try:
                episodes = [
                    self._begin((key, sample), prompt, seeds(key, sample, 0))
                    for key, prompt in prompts.items()
                    for sample in range(count)
                ]
                self._play(episodes, seeds)
            except UsageError:
                self._play([], seeds)
                raise
        return [(episode.rollout, self._finish(episode)) for episode in episodes]

    def _play(self, episodes: list[_Episode], seeds: Seeds) -> None:
        """Take rounds until the episodes of all ranks have finished. A rank with none to go on joins each round too."""
        while True:
            ready = self._ready_for_turn(episodes)
            is_finished = all(episode.is_finished for episode in episodes)
            ranks = self._backend.all_gather_object((bool(ready), is_finished))
            if all(has_finished for _, has_finished in ranks):
                return
            if any(has_turns for has_turns, _ in ranks):
                self._sample_round(ready, seeds)

    def _begin(self, key: tuple[int, int], prompt: Encoded, seed: int | Sequence[int]) -> _Episode:
        """Start an episode: reset its environment, and add what that observes to its prompt."""
        query = prompt.query
        assert query is not None and query.request is not None
        request = json.loads(query.request)
        schemas, template_kwargs = request.get("tools", []), request.get("chat_template_kwargs", {})
        equipment = self._toolbox.equip(prompt, seed)
        episode = _Episode(key, prompt, query, request.get("input", []), schemas, template_kwargs, equipment)
        if equipment.observation:
            self._observe(episode, equipment.observation)

        episode.start = len(episode.rollout.token_ids)
        episode.room = self._params.max_new_tokens
        if self._max_length is not None:
            length = len(episode.rollout.after(prompt).input_ids)
            if length >= self._max_length:
                raise UsageError(
                    f"With its environment's observation, the row {prompt.id} has {length:,} tokens, which leaves none "
                    f"of {self._max_length:,} for an answer. Shorten the observation, or raise data.max_length."
                )
            episode.room = min(episode.room, self._max_length - length)
        return episode

    def _observe(self, episode: _Episode, observation: str) -> None:
        """Add an observation to the last message of an episode's prompt."""
        prompt, messages = episode.prompt, episode.messages
        subject = f"The observation for the row {prompt.id}"
        if not messages or messages[-1]["role"] == "assistant":
            raise UsageError(f"{subject} has no message to join. The prompt must end with one of the user's.")
        try:
            edit = self._template.observation_edit(
                messages, observation, episode.schemas or None, episode.template_kwargs
            )
        except UnencodableText as error:
            raise UsageError(f"{subject} {error}.") from None
        if prompt.input_ids[len(prompt.input_ids) - len(edit.removed_ids) :] != edit.removed_ids:
            raise UsageError(f"{subject} would change more than the prompt's end. End the row's prompt with a newline.")

        messages[-1]["content"] += observation
        episode.rollout.replaced_prompt_tokens = len(edit.removed_ids)
        episode.append(edit.added_ids)

    def _ready_for_turn(self, episodes: list[_Episode]) -> list[_Episode]:
        """Wait a moment for running tools, add the results that have come, and return the episodes that can go on."""
        wait([episode.running_calls for episode in episodes if episode.running_calls], _PATIENCE_SECONDS)
        for episode in episodes:
            if episode.running_calls is not None and episode.running_calls.done():
                self._add_results(episode, episode.running_calls.result())
                episode.running_calls = None
        return [episode for episode in episodes if not episode.is_finished and episode.running_calls is None]

    def _sample_round(self, episodes: list[_Episode], seeds: Seeds) -> None:
        """Sample the next turn of each episode, and start its calls. All ranks call this together."""
        requests = [
            Request(
                index,
                episode.rollout.after(episode.prompt).input_ids,
                replace(self._params, max_new_tokens=episode.room),
                seeds(*episode.key, len(episode.turns)),
                episode.prompt.images,
            )
            for index, episode in enumerate(episodes)
        ]
        by_key: dict[object, _Episode] = dict(enumerate(episodes))
        for completion in self._sampler.generate(requests):
            self._add_turn(by_key[completion.key], completion)

    def _add_turn(self, episode: _Episode, completion: Completion) -> None:
        """Add a turn of the model, and either start its calls or end the episode."""
        # How a turn is parsed depends on what stands just before it, such as an opening tag of reasoning.
        earlier = self._tokenizer.decode(episode.rollout.token_ids[episode.start :], clean_up_tokenization_spaces=False)
        query = episode.query._replace(prompt=f"{episode.query.prompt}{earlier}")
        is_truncated = completion.finish_reason == "length"
        text = self._parser.text(query, completion.text_ids)
        turn = self._parser.prediction("", query, text, completion.text_ids, is_truncated)

        assert completion.log_probs is not None
        episode.append(completion.token_ids, completion.log_probs)
        episode.rollout.is_truncated = is_truncated
        episode.turns.append(turn)
        episode.completion.append(_as_message(turn))

        may_call = episode.schemas and not is_truncated and len(episode.turns) <= self._max_tool_turns
        if turn.tool_calls and may_call:
            episode.running_calls = self._runner.start(turn.tool_calls, episode.equipment.tools)
        else:
            episode.is_finished = True

    def _add_results(self, episode: _Episode, results: list[ToolResult]) -> None:
        """Add the results of the last turn's calls. If they leave the model no room, the episode ends without them."""
        episode.has_timed_out |= any(result.has_timed_out for result in results)
        try:
            messages, token_ids = self._encode_results(episode, results)
        except UnencodableText:
            results = [ToolResult.of_error("The result can't be written as text.")] * len(results)
            messages, token_ids = self._encode_results(episode, results)
        assert episode.rollout.failed_calls is not None
        episode.rollout.failed_calls += [result.has_failed for result in results]

        if len(token_ids) < episode.room:
            episode.append(token_ids)
            episode.completion += messages
            return

        episode.is_finished = episode.rollout.is_truncated = True
        if not self._has_warned_of_length:
            self._has_warned_of_length = True
            log.warning(
                f"A tool's result of {len(token_ids):,} tokens didn't fit into the {episode.room:,} that a sample of "
                f"the row {episode.prompt.id} had left. Such a sample ends at its call, and counts as truncated. "
                "Raise GRPO.max_completion_length, which counts results too, or data.max_length."
            )

    def _encode_results(self, episode: _Episode, results: list[ToolResult]) -> tuple[list[Message], list[int]]:
        """Return the results as `tool` messages, and as the tokens that follow the episode's last turn."""
        messages = []
        for call, result in zip(episode.turns[-1].tool_calls, results, strict=True):
            name = _printable_name(call["name"])
            messages.append({"role": "tool", "name": name, "content": result.content})
        stop_id = episode.rollout.token_ids[-1]
        return messages, self._template.result_ids(messages, stop_id, episode.schemas, episode.template_kwargs)

    def _finish(self, episode: _Episode) -> Answer:
        """Return an episode as a reward sees it, and free its environment for the next draw."""
        prompt, environment = episode.prompt, episode.equipment.environment
        if environment is not None and not episode.has_timed_out:  # a call that timed out may still be using it
            self._toolbox.take_back(prompt, environment)

        # A built-in score compares the last turn with the target, or the first turn if the target is a call.
        first, last = episode.turns[0], episode.turns[-1]
        prediction = first if first.request.get("target_calls") else last
        token_ids = episode.rollout.token_ids[episode.start :]
        return Answer(episode.messages, episode.completion, token_ids, prompt.columns, prediction, environment)


def _printable_name(name: str) -> str:
    """Return the name that a call's result bears. Templates print it, so a made-up one must be a plain word."""
    return name if name.isidentifier() else "unknown"


def _as_message(turn: Prediction) -> Message:
    """Return a turn of the model as TRL gives it to a reward."""
    message: Message = {"role": "assistant", "content": turn.answer}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.tool_calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in turn.tool_calls]
    return message
