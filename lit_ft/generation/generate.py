"""Left-padded prompts to new tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, StoppingCriteria
from transformers.generation import GenerationMode

from lit_ft._compat.transformers import generation_config, with_last_processor
from lit_ft.common.batch import Tensors
from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.common.overrides import overriding
from lit_ft.compute.hybrid.mixers import runs_on_row
from lit_ft.compute.network import Network, Route
from lit_ft.generation.continuous import Queue, Scheduler, can_refill, requests_of
from lit_ft.generation.decoding import Decoder, Draw, in_lockstep, rules_of

_DEFAULTS = {"max_new_tokens": 256, "do_sample": False}


def generation_settings(given: Mapping[str, Any] | None) -> dict[str, Any]:
    settings = {**_DEFAULTS, **(given or {})}
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    for name in settings:
        check_choice("model.generation", name, known)
    if settings.get("num_return_sequences", 1) != 1 or settings.get("return_dict_in_generate"):
        raise UsageError(
            "model.generation: each row gets one prediction, as text. Remove the option that asks for more."
        )
    if "max_length" in settings:
        raise UsageError("model.generation.max_length would count a batch's padding. Use max_new_tokens.")
    sampling = [name for name in ("temperature", "top_p", "top_k", "min_p", "typical_p") if settings.get(name)]
    if sampling and not settings["do_sample"]:
        raise UsageError(f"model.generation.{sampling[0]} has no effect on greedy decoding. Set do_sample: true.")
    try:
        GenerationConfig(**settings).validate()
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.generation: {first_line(error)}.") from None
    return settings


def generate(
    network: Network, prompts: Tensors, settings: dict[str, Any], stop_ids: list[int], context: int | None, queue: Queue
) -> list[list[int]]:
    """Each prompt's new tokens, without the one at which it stopped."""
    own = network.model.generation_config
    # A model's own penalties and beams are for sampling or chat. Greedy decoding takes the likeliest token.
    plain = GenerationConfig(**{name: getattr(own, name) for name in ("bos_token_id", "suppress_tokens")})
    with overriding([] if settings["do_sample"] else [(network.model, "generation_config", plain)]):
        settings = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0], **settings}
        return _generate(network, prompts, settings, context, queue)


def _generate(
    network: Network, prompts: Tensors, settings: dict[str, Any], context: int | None, queue: Queue
) -> list[list[int]]:
    model, ids, real = network.model, prompts["input_ids"], prompts["attention_mask"]
    width, stops = ids.shape[1], set(torch.tensor(settings["eos_token_id"]).flatten().tolist())
    room = torch.full_like(ids[:, 0], settings["max_new_tokens"])
    if context is not None:
        room = room.minimum(context - real.sum(1)).clamp(min=0)
    criteria, out_of_room = settings.pop("stopping_criteria", []), _OutOfRoom(width + room)
    if getattr(model.config, "output_router_logits", False):
        settings["output_router_logits"] = False  # the router's loss can't be computed over a cache
    mode = generation_config(model, settings).get_generation_mode()
    is_seeded = queue.seed is not None and mode == GenerationMode.SAMPLE
    draws = [Draw([queue.draws(number) for number in queue.numbers])] if is_seeded else []
    is_ours = network.route is Route.PACKED and all(map(runs_on_row, network.mixers))
    if is_ours and mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not settings["synced_gpus"]:
        inputs = {name: prompts[name] for name in ("input_ids", "attention_mask")}
        rules = model.generate(**inputs, **settings, stopping_criteria=criteria, custom_generate=rules_of)
        if can_refill(rules, queue) and (requests := requests_of(prompts, queue.numbers)):
            return Scheduler(network, rules, queue, stops).answer(requests, settings["max_new_tokens"], context)
        rules.processors.extend(draws)
        rules.criteria.append(out_of_room)
        output = in_lockstep(Decoder(network, context), prompts, rules)
    else:
        with _positions_within(model, context), overriding(with_last_processor(model, one) for one in draws):
            inputs = network.generate_arguments(prompts)
            output = model.generate(**inputs, **settings, stopping_criteria=[*criteria, out_of_room])
    rows = [row[:limit] for row, limit in zip(output[:, width:].tolist(), room.tolist(), strict=True)]
    return [row[: next((i for i, token in enumerate(row) if token in stops), None)] for row in rows]


class _OutOfRoom(StoppingCriteria):
    """Each row stops at the end of the model's context by itself, whatever else is in the batch."""

    def __init__(self, limits: Tensor) -> None:
        self.limits = limits

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return (input_ids.shape[1] >= self.limits).repeat_interleave(len(input_ids) // len(self.limits))


@contextmanager
def _positions_within(model: nn.Module, context: int | None) -> Iterator[None]:
    """A finished row goes on beside the others, and must not run off a table of positions."""

    def clamp(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if context is not None and kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"].clamp(max=context - 1)

    with model.register_forward_pre_hook(clamp, with_kwargs=True):
        yield
