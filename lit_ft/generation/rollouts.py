"""Sampling several answers to each prompt, in the form that an objective trains on and that a reward scores."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE, Encoded, Prediction, Query
from lit_ft.common.options import as_list
from lit_ft.generation.replies import ReplyParser
from lit_ft.generation.sampler import Completion, Request, Sampler, SamplingParams
from lit_ft.processing.chat import Message

Seeds = Callable[[int, int, int], int | Sequence[int]]
"""A function from a prompt's key, a sample's number and a turn's number to the seed of that turn."""


@dataclass
class Rollout:
    """The tokens that followed a prompt in one sample. It has plain values only, which ranks and checkpoints share."""

    token_ids: list[int]
    """The tokens, with the stop token if one ended them."""
    is_sampled: list[bool]
    """Whether the model chose each token itself. Only those are trained."""
    log_probs: list[float]
    """The sampler's log-probability of each token that the model chose."""
    is_truncated: bool
    """Whether the sample ran out of tokens before the model ended it."""
    replaced_prompt_tokens: int = 0
    """How many of the prompt's last tokens these replace, because an environment's observation goes before those."""
    failed_calls: list[bool] | None = None
    """Whether each tool call that was run has failed, or None if the sample had no tools or environment."""

    def after(self, prompt: Encoded) -> Encoded:
        """Return the prompt and these tokens as one sequence, with labels on those that the model chose."""
        pairs = zip(self.token_ids, self.is_sampled, strict=True)
        labels = [token if is_sampled else IGNORE for token, is_sampled in pairs]
        kept = len(prompt.input_ids) - self.replaced_prompt_tokens
        extras = {name: values[:kept] + [0] * len(labels) for name, values in prompt.extras.items()}
        input_ids = prompt.input_ids[:kept] + self.token_ids
        return Encoded(prompt.id, input_ids, prompt.labels[:kept] + labels, extras, prompt.images)


@dataclass
class Answer:
    """One sample as a reward sees it."""

    prompt: str | list[Message]
    """The row's prompt before any chat template: a text, or a list of messages."""
    completion: str | list[Message]
    """The model's text without special tokens, as a list of messages if the prompt is one."""
    token_ids: list[int]
    columns: Mapping[str, object]
    """The cells of the row."""
    prediction: Prediction
    """The sample and the row's target, parsed as `test` parses them."""
    environment: object = None
    """The environment in which the sample has acted, if it had one."""


class RolloutSampler:
    """Samples answers to prompts that have a `query`.

    Args:
        sampler: What generates the tokens.
        tokenizer: The model's tokenizer.
        params: How tokens are chosen, and how many a sample may have.
        max_length: The most tokens of a prompt and a sample together, if that is less than the model's context.
    """

    def __init__(
        self, sampler: Sampler, tokenizer: PreTrainedTokenizerBase, params: SamplingParams, max_length: int | None
    ) -> None:
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._parser = ReplyParser(tokenizer)
        self._params = replace(params, log_probs=True)
        self._max_length = max_length

    def sample(self, prompts: Mapping[int, Encoded], count: int, seeds: Seeds) -> list[tuple[Rollout, Answer]]:
        """Return `count` samples of the first prompt, then of the second, and so on. All ranks call this together."""
        requests = [
            Request((key, sample), prompt.input_ids, self._params_for(prompt), seeds(key, sample, 0), prompt.images)
            for key, prompt in prompts.items()
            for sample in range(count)
        ]
        completions = {completion.key: completion for completion in self._sampler.generate(requests)}
        return [
            self._read(prompt, completions[key, sample]) for key, prompt in prompts.items() for sample in range(count)
        ]

    def _params_for(self, prompt: Encoded) -> SamplingParams:
        if self._max_length is None:
            return self._params
        room = self._max_length - len(prompt.input_ids)
        return replace(self._params, max_new_tokens=min(self._params.max_new_tokens, room))

    def _read(self, prompt: Encoded, completion: Completion) -> tuple[Rollout, Answer]:
        """Return a completion in its two forms."""
        query = prompt.query
        assert query is not None and completion.log_probs is not None
        is_truncated = completion.finish_reason == "length"
        rollout = Rollout(completion.token_ids, [True] * len(completion.token_ids), completion.log_probs, is_truncated)

        reply_text = self._parser.text(query, completion.text_ids)
        prediction = self._parser.prediction("", query, reply_text, completion.text_ids, is_truncated)
        prediction.stop_token_id = completion.stop_token_id
        return rollout, as_answer(query, prompt.columns, prediction, self._tokenizer)


def as_answer(
    query: Query, columns: Mapping[str, object], prediction: Prediction, tokenizer: PreTrainedTokenizerBase
) -> Answer:
    """Return a prediction of one turn in the form that a reward gets. `columns` are the cells of its row."""
    text = tokenizer.decode(prediction.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    token_ids = prediction.token_ids + as_list(prediction.stop_token_id)  # a copy, which a reward may change
    if query.text is not None or query.request is None:
        return Answer(query.text or query.prompt, text, token_ids, columns, prediction)

    reply = [{"role": "assistant", "content": text}]
    return Answer(json.loads(query.request)["input"], reply, token_ids, columns, prediction)
