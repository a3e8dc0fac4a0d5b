"""transformers' `generate`: the check of its settings, the rules that it builds, and its decoding loop.

Its loop serves what lit-ft's can't: beam search, sharded weights, and models that can't run on a packed sequence,
in which prompts are joined without padding. The rules are its logits processors and stopping criteria.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import EosTokenCriteria, GenerationMode, MaxLengthCriteria

from lit_ft._compat.transformers import generation_config, with_last_processor, with_processors
from lit_ft.common.batch import Tensors
from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.common.overrides import overriding
from lit_ft.compute.network import Network
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.generation.checks import check_can_generate, warn_of_ignored
from lit_ft.generation.picking import Picker, draw_globally, log_probs_of, pick_likeliest
from lit_ft.generation.rules import Rules, UnpaddedProcessors
from lit_ft.generation.sampler import SamplingParams, Settings, for_one_answer
from lit_ft.generation.sequence import SequenceState

_DEFAULTS = {"max_new_tokens": 256, "do_sample": False}
_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_FLOAT_SETTINGS = ("temperature", "repetition_penalty", "encoder_repetition_penalty")


def generation_settings(options: Settings | None) -> dict[str, Any]:
    """Return the option `model.generation` with our defaults, and refuse settings that would not take effect."""
    settings: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    for name in settings:
        check_choice("model.generation", name, known)

    if settings.get("return_dict_in_generate"):
        raise UsageError("model.generation.return_dict_in_generate is not supported: answers are text. Remove it.")
    samples = settings.get("num_return_sequences", 1)
    if samples != 1 and not (isinstance(samples, int) and samples > 1):
        raise UsageError(f"model.generation.num_return_sequences must be a whole number from 1 on, not {samples!r}.")
    if samples > 1 and not settings["do_sample"]:
        raise UsageError("model.generation.num_return_sequences draws samples. Set do_sample: true.")
    if "max_length" in settings:
        raise UsageError("model.generation.max_length would count a batch's padding. Use max_new_tokens.")
    sampling = [name for name in _SAMPLING_SETTINGS if settings.get(name)]
    if sampling and not settings["do_sample"]:
        check_can_generate(settings)  # a `top_k` may be meant for a contrastive search
        raise UsageError(f"model.generation.{sampling[0]} has no effect on greedy decoding. Set do_sample: true.")

    warn_of_ignored(settings)
    for name in _FLOAT_SETTINGS:
        if isinstance(settings.get(name), int):
            settings[name] = float(settings[name])  # transformers refuses an int

    try:
        GenerationConfig(**for_one_answer(settings)).validate()
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.generation: {first_line(error)}.") from None
    return settings


class ModelGenerate:
    """The model's own `generate`, bound to one set of sampling parameters.

    Attributes:
        pad_id: The token that follows the end of a finished sequence.
        num_beams: How many sequences `generate` decodes for each prompt.
        is_search: Whether it does more than pick one token for each sequence at a time, as beam search does.
        takes_one_prompt: Whether these parameters allow only batches of a single prompt.
    """

    def __init__(
        self, network: Network, params: SamplingParams, tokenizer: PreTrainedTokenizerBase, default_stop_ids: list[int]
    ) -> None:
        self._network = network
        self._params = params
        self._settings = {"eos_token_id": default_stop_ids, "pad_token_id": default_stop_ids[0], **params.to_settings()}
        check_can_generate(self._settings)
        if getattr(network.model.config, "output_router_logits", False):
            self._settings["output_router_logits"] = False  # the router's loss can't be computed over a cache

        # An objective trains on what it samples, and the model refuses a sequence with a placeholder that has no image.
        if isinstance(network, VisionNetwork) and not params.use_model_defaults:
            suppressed = self._settings.get("suppress_tokens") or network.model.generation_config.suppress_tokens or []
            self._settings["suppress_tokens"] = [*suppressed, network.vision.placeholder]

        # Like its stop tokens, a model's own stop strings always hold. `generate` gets them as a criterion alone.
        stop_strings = self._settings.get("stop_strings", network.model.generation_config.stop_strings)
        self._settings["stop_strings"] = None
        self._stop_criteria = [StopStringCriteria(tokenizer, stop_strings)] if stop_strings else []

        with self._model_defaults():
            config = generation_config(network.model, self._settings)
        self.pad_id: int = default_stop_ids[0] if config.pad_token_id is None else config.pad_token_id
        self.num_beams: int = config.num_beams or 1
        self.is_search = config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        if self.is_search and params.log_probs:
            raise UsageError("Log-probabilities need greedy decoding or plain sampling, without beams or drafts.")

        self._sees_padding = _sees_padding(config)
        has_drafts = config.get_generation_mode() == GenerationMode.ASSISTED_GENERATION
        # Guidance runs the model, and with sharded weights each rank must do that equally often in a step.
        has_guidance = config.guidance_scale not in (None, 1)
        self.takes_one_prompt = has_drafts or (has_guidance and self._sees_padding)

    def rules(self, prompts: Tensors) -> Rules:
        """Return the logits processors and stopping criteria that `generate` builds for these left-padded prompts.

        The processors treat each prompt as they would treat it alone.
        """
        rules = self._padded_rules(prompts)
        if not self._sees_padding or len(prompts["input_ids"]) == 1:
            return rules

        paddings = (prompts["attention_mask"] == 0).sum(1).tolist()
        processors = []
        for padded_ids, padding in zip(prompts["input_ids"], paddings, strict=True):
            ids = padded_ids[None, padding:]
            processors.append(self._padded_rules({"input_ids": ids, "attention_mask": torch.ones_like(ids)}).processors)
        return Rules(LogitsProcessorList([UnpaddedProcessors(processors, paddings)]), rules.criteria)

    def _padded_rules(self, prompts: Tensors) -> Rules:
        """Return the rules as `generate` builds them for the whole batch, where some take padding for tokens."""
        inputs = {name: prompts[name].to(self._network.device) for name in ("input_ids", "attention_mask")}
        with self._model_defaults(), self._blaming_settings():
            return self._network.model.generate(
                **inputs, **self._settings, stopping_criteria=self._stop_criteria, custom_generate=_return_rules
            )

    def run(
        self,
        sequences: Sequence[SequenceState],
        prompts: Tensors,
        pick: Picker,
        context_length: int | None,
        syncs_ranks: bool,
    ) -> None:
        """Decode one static batch with transformers' loop. The tokens go to the `sequences`.

        Args:
            sequences: The sequences of the batch.
            prompts: Their prompts, left-padded.
            pick: Picks each token, unless `is_search`.
            context_length: The most positions that the model has.
            syncs_ranks: Whether a rank that has finished must go on with its forward passes until all have, as
                sharded weights require.
        """
        model = self._network.model
        prompts = move_data_to_device(prompts, self._network.device)
        width = prompts["input_ids"].shape[1]

        forced_pick = _ForcedPick(pick, sequences)
        # `generate` can make these two picks itself, but then `forced_pick` records no log-probabilities.
        picks_alike = pick in (pick_likeliest, draw_globally) and not self._params.log_probs
        last_processors = [] if self.is_search or picks_alike else [forced_pick]
        if self._sees_padding:
            processors = LogitsProcessorList([*self.rules(prompts).processors, *last_processors])
            overrides = [with_processors(model, processors)]
        else:
            overrides = [with_last_processor(model, processor) for processor in last_processors]

        recorder = _Recorder(sequences, width, self._stop_criteria, forced_pick.log_probs)
        max_widths = torch.tensor([width + state.tokens_left for state in sequences], device=self._network.device)
        criteria = [*self._stop_criteria, _OutOfRoom(max_widths)]
        if not self.is_search and any(sequence.request.on_token for sequence in sequences):
            criteria.append(recorder)

        with self._model_defaults(), _clamping_positions(model, context_length), overriding(overrides):
            inputs = self._network.generate_arguments(prompts)
            with self._blaming_settings():
                output = model.generate(**inputs, **self._settings, stopping_criteria=criteria, synced_gpus=syncs_ranks)
        recorder.record(output)

    @contextmanager
    def _blaming_settings(self) -> Iterator[None]:
        """Turn the `ValueError` by which `generate` refuses a setting for this model into a `UsageError`."""
        try:
            yield
        except ValueError as error:
            if isinstance(error, UsageError) or not self._params.other_settings:
                raise
            names = ", ".join(self._params.other_settings)
            raise UsageError(f"model.generation fails on this model with {names}: {first_line(error)}.") from error

    @contextmanager
    def _model_defaults(self) -> Iterator[None]:
        """Hide most of the model's own generation config, unless the parameters sample with `use_model_defaults`.

        A model's own penalties and beams are meant for sampling or chat. Greedy decoding takes the likeliest token.
        """
        if self._params.do_sample and self._params.use_model_defaults:
            yield
            return

        model = self._network.model
        config = model.generation_config
        plain = GenerationConfig(bos_token_id=config.bos_token_id, suppress_tokens=config.suppress_tokens)
        with overriding([(model, "generation_config", plain)]):
            yield


def _sees_padding(config: GenerationConfig) -> bool:
    """Return whether a logits processor of this config reads the prompts' tokens or their length, padding included."""
    return bool(
        (config.min_length and config.min_new_tokens is None)
        or config.no_repeat_ngram_size
        or config.encoder_no_repeat_ngram_size
        or config.encoder_repetition_penalty not in (None, 1)
        or config.forced_bos_token_id is not None
        or config.bad_words_ids
        or config.sequence_bias
        or config.watermarking_config
    )


def _return_rules(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    **_: object,
) -> Rules:
    """Return the logits processors and stopping criteria that `generate` built. Pass it as `custom_generate`."""
    checked_by_sequences = (MaxLengthCriteria, EosTokenCriteria)
    criteria = [criterion for criterion in stopping_criteria if not isinstance(criterion, checked_by_sequences)]
    return Rules(logits_processor, criteria)


class _ForcedPick(LogitsProcessor):
    """A last logits processor, which picks each sequence's token itself and sets all other scores to -inf."""

    def __init__(self, pick: Picker, sequences: Sequence[SequenceState]) -> None:
        self._pick = pick
        self._sequences = sequences
        self.log_probs: list[Tensor] = []
        """For each step, the log-probabilities (sequences) of the picked tokens, if the requests ask for them."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = self._pick(scores, self._sequences)
        if self._sequences[0].request.params.log_probs:
            self.log_probs.append(log_probs_of(tokens, scores))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


class _Recorder(StoppingCriteria):
    """Hands the tokens that `generate` has written to their sequences.

    As a stopping criterion it stops nothing, but is called after every step, which is what streaming needs.
    """

    def __init__(
        self,
        sequences: Sequence[SequenceState],
        prompt_width: int,
        stop_criteria: Sequence[StoppingCriteria],
        log_probs: list[Tensor],
    ) -> None:
        """`log_probs` is either empty, or grows by one tensor (sequences) with each step."""
        self._sequences = sequences
        self._prompt_width = prompt_width
        self._stop_criteria = stop_criteria
        self._log_probs = log_probs
        self._recorded_steps = 0

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        self.record(input_ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def record(self, input_ids: Tensor) -> None:
        """Append the tokens of `input_ids` (sequences, prompt width + steps) that the sequences don't have yet."""
        for tokens in input_ids[:, self._prompt_width + self._recorded_steps :].T.tolist():
            step = self._recorded_steps
            log_probs = self._log_probs[step].tolist() if self._log_probs else [None] * len(tokens)
            history = input_ids[:, : self._prompt_width + step + 1]
            verdicts = [criterion(history, None).tolist() for criterion in self._stop_criteria]

            for slot, sequence in enumerate(self._sequences):
                sequence.append(tokens[slot], log_probs[slot], ends_here=any(met[slot] for met in verdicts))
            self._recorded_steps += 1


class _OutOfRoom(StoppingCriteria):
    """Stops each sequence at its own limit, such as the end of the model's context, whatever else is in the batch."""

    def __init__(self, max_widths: Tensor) -> None:
        """`max_widths` (prompts) is the width of the padded batch at which each prompt has all its tokens."""
        self._max_widths = max_widths

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        beams = len(input_ids) // len(self._max_widths)
        return (input_ids.shape[1] >= self._max_widths).repeat_interleave(beams)


@contextmanager
def _clamping_positions(model: nn.Module, context_length: int | None) -> Iterator[None]:
    """Keep the model's `position_ids` within its context.

    A finished sequence goes on beside the others, and must not run off a table of position embeddings.
    """

    def clamp(module: nn.Module, args: object, kwargs: Tensors) -> None:
        if context_length is not None and kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"].clamp(max=context_length - 1)

    with model.register_forward_pre_hook(clamp, with_kwargs=True):
        yield
