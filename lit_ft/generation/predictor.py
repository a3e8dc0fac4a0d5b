"""From an evaluation batch's prompts to predictions, as text with its reasoning and tool calls told apart.

A query is a row that generation is to answer: its prompt as text, its target, and its number within its set of data.
A prompt may have blanks, which are unknown tokens inside it. Its answer then fills those in, and doesn't follow it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lit_ft.common.batch import BLANK, IGNORE, EvalBatch, Prediction, Query, Tensors
from lit_ft.compute.engine import Engine
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.replies import ReplyParser
from lit_ft.generation.sampler import Blanks, Completion, Request, SamplingParams, Settings

CONTINUATION_BATCH_SIZE = 64  # another size would change self-generated data, whose hash is in checkpoints


class Predictor:
    """Answers the queries of evaluation batches, one batch a call.

    Under continuous batching it also answers the batches that follow, and keeps those answers until they are asked for.

    Args:
        engine: The model.
        settings: Arguments of transformers' `GenerationConfig`, as in the option `model.generation`.
        seed: A sampled answer depends on this and its row's number alone. The default is drawn from torch's generator.
        on_token: Called with each new token as it is chosen.
        samples: The number of answers to each query. The first is the same whatever this is.
    """

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        seed: int | None = None,
        on_token: Callable[[int], None] | None = None,
        samples: int = 1,
    ) -> None:
        self._backend = engine.backend
        self._sampler = LocalSampler(engine)
        self._params = SamplingParams.from_settings(settings)
        if seed is None and self._params.do_sample:
            seed = int(torch.randint(2**62, ()))
        self._seed = seed or 0
        self._on_token = on_token
        self._samples = samples

        self._context_length = engine.spec.source.context_length or math.inf
        self._tokenizer = engine.spec.tokenizer
        self._parser = ReplyParser(self._tokenizer)

        self._looks_ahead = True
        self._early_answers: dict[Hashable, Completion] = {}
        """The answers of later batches that were generated early, by the key of their request."""

    def __call__(self, batch: EvalBatch) -> list[Prediction]:
        """Return the predictions for the batch's queries, one query after another. All ranks call this together."""
        if batch.prompts is None:
            return []

        requests = self._requests(batch)
        answers = self._answers(batch, requests)
        predictions = []
        for index, (request, completion) in enumerate(zip(requests, answers, strict=True)):
            slot, sample = divmod(index, self._samples)
            prediction = self._prediction(batch.set, batch.queries[slot], request, completion.text_ids)
            prediction.sample = sample
            prediction.stop_token_id = completion.stop_token_id
            predictions.append(prediction)
        return predictions

    def _requests(self, batch: EvalBatch) -> list[Request]:
        """Return the requests of each query, and none for the dummy prompt that a rank without queries is given."""
        if batch.prompts is None:
            return []
        queries = batch.queries[: len(batch.prompts["input_ids"])]
        requests = []
        for slot, query in enumerate(queries):
            first = self._request(batch.prompts, slot, query.number)
            requests.append(first)
            for sample in range(1, self._samples):
                requests.append(replace(first, key=(first.key, sample), seed=(self._seed, query.number, sample)))
        return requests

    def _request(self, prompts: Tensors, slot: int, row_number: int) -> Request:
        """Return the request for the prompt at index `slot` of a padded batch. `row_number` goes into its seed."""
        inputs = _unpadded_inputs(prompts, slot)
        prompt_ids = tuple(inputs.pop("input_ids")[0].tolist())
        [images] = inputs.pop("images", [()])

        blanks = None
        if "choices" in inputs:  # the tokens that may fill the blanks, which `labels` marks
            is_blank = inputs.pop("labels")[0] != IGNORE
            blanks = Blanks(is_blank.nonzero()[:, 0].tolist(), inputs.pop("choices"))

        # With the tokens in the key, an early answer is never used for a prompt that a hook has changed since.
        key = (row_number, prompt_ids, tuple(inputs))
        return Request(key, prompt_ids, self._params, (self._seed, row_number), images, inputs, blanks, self._on_token)

    def _answers(self, batch: EvalBatch, requests: list[Request]) -> list[Completion]:
        """Return the completion of each of the batch's requests."""
        is_answered = all(request.key in self._early_answers for request in requests)
        # With sharded weights, a rank that has its answers must still serve one that lacks them.
        are_answered = self._backend.all_gather_object(is_answered) if self._backend.shards_weights else [is_answered]
        if not all(are_answered):
            self._generate(batch, [] if is_answered else requests)
        return [self._early_answers.pop(request.key) for request in requests]

    def _generate(self, batch: EvalBatch, requests: list[Request]) -> None:
        """Answer the requests, and those of later batches where that is faster, into `_early_answers`."""
        if requests and self._early_answers:
            self._looks_ahead = False  # a user's hook changes the prompts, so early answers would be wasted
            self._early_answers = {}

        self._sampler.max_running = batch.max_running
        with self._sampler.gathered_weights():
            completions = self._sampler.generate([*requests, *self._later_requests(batch, requests)])
        self._early_answers |= {completion.key: completion for completion in completions}

    def _later_requests(self, batch: EvalBatch, requests: list[Request]) -> list[Request]:
        """Return the requests of as many of the following batches as are worth answering along with these."""
        if not (self._looks_ahead and requests):
            return []

        room = self._sampler.look_ahead(requests[0]) - len(requests)
        later_batches = iter(batch.upcoming_batches())
        later_requests: list[Request] = []
        while len(later_requests) < room and (later_batch := next(later_batches, None)) is not None:
            new_requests = self._requests(later_batch)
            if any(request.extra_inputs or request.images for request in new_requests):
                break
            later_requests += new_requests
        return later_requests

    def _prediction(self, set_name: str, query: Query, request: Request, token_ids: list[int]) -> Prediction:
        """Decode an answer's tokens, and find its reasoning and its tool calls."""
        if request.blanks is None:
            text = self._parser.text(query, token_ids)
            room = min(self._params.max_new_tokens, self._context_length - len(request.prompt_ids))
            is_cut = len(token_ids) >= room
        else:
            text = self._filled_text(query, token_ids)
            is_cut = False

        prediction = self._parser.prediction(set_name, query, text, token_ids, is_cut)
        prediction.images = tuple(image.source for image in request.images if isinstance(image.source, str))
        return prediction

    def _filled_text(self, query: Query, token_ids: list[int]) -> str:
        """Return the query's text with one of the tokens in place of each blank."""
        text, *after_blanks = query.prompt.split(BLANK)
        for token, after_blank in zip(token_ids, after_blanks, strict=True):
            text += self._tokenizer.decode([token]) + after_blank
        return text


def _unpadded_inputs(prompts: Tensors, slot: int) -> Tensors:
    """Return one prompt of a padded batch as a batch of its own, on the host, without padding or attention mask."""
    shape = prompts["input_ids"].shape
    is_real = prompts["attention_mask"][slot].cpu().bool()

    inputs: Tensors = {}
    for name, value in prompts.items():
        if isinstance(value, Tensor) and value.shape[:2] == shape:
            inputs[name] = value[slot].cpu()[is_real][None]
        elif isinstance(value, list) or (isinstance(value, Tensor) and value.shape[:1] == shape[:1]):
            inputs[name] = value[slot : slot + 1]
        else:
            inputs[name] = value

    del inputs["attention_mask"]
    return inputs


def continue_prompts(engine: Engine, prompts: Sequence[Sequence[int]], settings: Settings) -> list[list[int]]:
    """Return the tokens that follow each prompt, without a stop token. All ranks call this together.

    This serves prompts that lit-ft makes itself, as for self-generated data. Sampling draws from torch's global
    generator, in batches of a fixed size, so its seed decides the tokens.
    """
    params = SamplingParams.from_settings(settings)
    continuations = []
    for start in range(0, len(prompts), CONTINUATION_BATCH_SIZE):
        batch = prompts[start : start + CONTINUATION_BATCH_SIZE]
        sampler = LocalSampler(engine, pad_id=batch[0][-1], uses_global_rng=True)
        requests = [Request(slot, prompt_ids, params, seed=0) for slot, prompt_ids in enumerate(batch)]
        continuations += [completion.text_ids for completion in sampler.generate(requests)]
    return continuations
