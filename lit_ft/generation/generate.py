"""Left-padded prompts to new tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria
from transformers.generation import GenerationMode

from lit_ft._compat.transformers import generation_config, with_last_processor
from lit_ft.common.batch import Tensors, upload
from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.common.overrides import overriding
from lit_ft.compute.network import Network, Route
from lit_ft.generation.decoding import Decoding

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
    network: Network, prompts: Tensors, settings: dict[str, Any], stop_ids: list[int], context: int | None
) -> list[list[int]]:
    """Each prompt's new tokens, without the one at which it stopped."""
    own = network.model.generation_config
    # A model's own penalties and beams are for sampling or chat. Greedy decoding takes the likeliest token.
    plain = GenerationConfig(**{name: getattr(own, name) for name in ("bos_token_id", "suppress_tokens")})
    with overriding([] if settings["do_sample"] else [(network.model, "generation_config", plain)]):
        return _generate(network, prompts, settings, stop_ids, context)


def _generate(
    network: Network, prompts: Tensors, settings: dict[str, Any], stop_ids: list[int], context: int | None
) -> list[list[int]]:
    model, width = network.model, prompts["input_ids"].shape[1]
    room = torch.full_like(prompts["input_ids"][:, 0], settings["max_new_tokens"])
    if context is not None:
        room = room.minimum(context - prompts["attention_mask"].sum(1)).clamp(min=0)
    settings = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0], **settings}
    criteria = [*settings.pop("stopping_criteria", ()), _OutOfRoom(width + room)]
    if getattr(model.config, "output_router_logits", False):
        settings["output_router_logits"] = False  # the router's loss can't be computed over a cache
    draws, mode = settings.pop("draws", None), generation_config(model, settings).get_generation_mode()
    is_ours = network.route is Route.PACKED and not network.mixers  # our cache has no recurrent state
    if is_ours and mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not settings["synced_gpus"]:
        inputs = {name: prompts[name] for name in ("input_ids", "attention_mask")}
        settings["custom_generate"] = Decoding(network, prompts, context)
    else:
        inputs = network.generate_arguments(prompts)
    last = [with_last_processor(model, _Draw(draws))] if draws and mode == GenerationMode.SAMPLE else []
    with _positions_within(model, context), overriding(last):
        output = model.generate(**inputs, **settings, stopping_criteria=criteria)
    stops = set(torch.tensor(settings["eos_token_id"]).flatten().tolist())
    rows = [row[:limit] for row, limit in zip(output[:, width:].tolist(), room.tolist(), strict=True)]
    return [row[: next((i for i, token in enumerate(row) if token in stops), None)] for row in rows]


class _Draw(LogitsProcessor):
    """Samples each row's token with that row's own random numbers, and leaves the loop no other choice."""

    def __init__(self, draws: list[np.random.Generator]) -> None:
        self._draws = draws

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        bounds = scores.float().softmax(-1).nan_to_num().cumsum(-1)
        shares = upload(torch.tensor([[1 - draw.random()] for draw in self._draws]), scores.device)
        chosen = torch.searchsorted(bounds, shares * bounds[:, -1:])
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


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
