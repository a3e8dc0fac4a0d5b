"""Choosing the fastest route that is exact for a model.

A route is how a batch goes through the model. `PACKED` joins its sequences into one, without padding and with each
shared prefix once. `PADDED` leaves them padded. Both run the backbone (the model without its LM head) and then compute
the logits in chunks. `WHOLE` calls the model's own `forward`, and is the reference that the others must match.

Packing is first ruled out from the model's structure where that is possible. Each remaining route is then tried on a
small batch, and compared with the model's own forward pass. Every function here is called by all ranks together.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lit_ft._compat.transformers import can_replace_attention
from lit_ft.common.batch import IGNORE, Batch
from lit_ft.common.errors import Fp16Overflow, UsageError, as_usage_error, first_line
from lit_ft.common.hardware import precisions_without_fp16
from lit_ft.compute.attention import NotPackable
from lit_ft.compute.classifier import ClassifierNetwork
from lit_ft.compute.head import LogitSum, cross_entropy, sum_over_logits
from lit_ft.compute.network import Network, Route, accepted
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.models.structure import backbone_of, blocks_of
from lit_ft.processing.images import LazyImage

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
_PACKABLE_HYBRID_LAYERS = {"linear_attention", "conv", "hybrid", "moe", "mlp"}

# The relative errors that rounding may cause, in fp32 and in 16 bits.
_LOGIT_TOLERANCE_FP32 = 1e-4
_LOGIT_TOLERANCE_16_BIT = 0.08
_GRADIENT_TOLERANCE_FP32 = 1e-2
_GRADIENT_TOLERANCE_16_BIT = 0.05
_LEAK_TOLERANCE = 1e-4
_LEAK_TOLERANCE_16_BIT_EXPERTS = 0.02

# In 16 bits, rounding alone moves the gradient of a deep model by several percent, and that of experts by more.
_MAX_GRADIENT_TRIALS = 8
_JITTER = 1 / 32  # the relative change of the embeddings that makes a trial round differently
_STANDARD_ERRORS = 3  # how much of the trials' mean difference is put down to rounding

_SHIFT_SIZE = 64  # the length of the vector for which `_trial_gradient` takes gradients
_SCORED_IMAGE_TOKENS = 3  # how many tokens at the end of each sequence the trial with an image compares

GradientOf = Callable[[Callable[[], Tensor], Tensor], Tensor]
"""Runs a function that returns a loss as a forward pass, and returns the loss's gradient for a tensor."""


class RouteChoice(NamedTuple):
    """A route, and why no faster one was taken. The packed route has no reason."""

    route: Route
    reason: str | None = None


def choose_route(network: Network, try_packing: bool) -> RouteChoice:
    """Return the fastest route whose logits equal the model's own. Call it inside a forward pass of the network."""
    choice = _fastest_exact_route(network, try_packing)
    if choice.route is Route.WHOLE and getattr(network.config, "output_router_logits", False):
        raise UsageError(
            f"This model's router loss can't be computed, because {choice.reason}. "
            "To train without it, set model.config='{output_router_logits: false}'."
        )
    return choice


def gradient_fault(
    network: Network, route: Route, gradient_of: GradientOf, broadcast: Callable[[bool], bool]
) -> str | None:
    """Return why a route is unfit for training, or None if its gradient at the embeddings matches the model's own.

    In 16 bits, a difference may be a fault or only rounding. So the trial is repeated with slightly changed embeddings,
    and the differences are averaged: a fault stays in the mean, and rounding cancels out.

    `broadcast` gives every rank the verdict of rank 0, so that all make the same number of passes.
    """
    is_fp32 = _computes_in_fp32(network)
    tolerance = _GRADIENT_TOLERANCE_FP32 if is_fp32 else _GRADIENT_TOLERANCE_16_BIT
    differences = []
    for repeat in range(1 if is_fp32 else _MAX_GRADIENT_TRIALS):
        expected = _trial_gradient(network, Route.WHOLE, gradient_of, repeat)
        actual = _trial_gradient(network, route, gradient_of, repeat)
        differences.append(actual - expected)

        stacked = torch.stack(differences)
        allowed = tolerance * expected.norm()
        if len(stacked) == _MAX_GRADIENT_TRIALS:  # enough to tell how much rounding is left in their mean
            standard_error = stacked.std(0).norm() / math.sqrt(len(stacked))
            allowed = allowed.hypot(_STANDARD_ERRORS * standard_error)
        agrees = stacked.mean(0).norm() <= allowed
        if broadcast(bool(agrees or not expected.norm().isfinite())):
            return None
    return "it gave another gradient than its own forward on a trial batch"


def _trial_gradient(network: Network, route: Route, gradient_of: GradientOf, repeat: int) -> Tensor:
    """Return the gradient of the trial batch's loss at the embeddings, by a route: (`_SHIFT_SIZE`,).

    The embeddings may be frozen, so the gradient is taken for a zero vector that is added to their output. From
    `repeat` 1 on, their features are also scaled by random factors near 1, which that number seeds.
    """
    trial = _trial_batch(network.config.vocab_size)
    shift = torch.zeros(_SHIFT_SIZE, device=network.device, requires_grad=True)

    def change_embeddings(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        hidden_size = output.shape[-1]
        if repeat:
            factors = 1 + _JITTER * torch.randn(hidden_size, generator=torch.Generator().manual_seed(repeat))
            output = output * factors.to(output)
        return output + shift.repeat(math.ceil(hidden_size / _SHIFT_SIZE))[:hidden_size].to(output.dtype)

    def trial_loss() -> Tensor:
        with network.model.get_input_embeddings().register_forward_hook(change_embeddings):
            states = network.trial_states(trial, route)
        targets = trial.targets.to(network.device) % states.head.vocabulary
        return sum_over_logits(states.head, states.hidden, [LogitSum(cross_entropy, targets.__getitem__)])[0]

    return gradient_of(trial_loss, shift)


def _fastest_exact_route(network: Network, try_packing: bool) -> RouteChoice:
    """Try the packed route and then the padded one, and fall back on the model's own forward pass."""
    model = network.model
    if not isinstance(model, PreTrainedModel) or backbone_of(model) is model:
        return RouteChoice(Route.WHOLE, "its backbone can't be told from its head")
    if isinstance(network, VisionNetwork):
        trial = _image_trial_batch(network)
    else:
        trial = _trial_batch(network.config.vocab_size)
    if isinstance(network, ClassifierNetwork) and (obstacle := network.obstacle_to_backbone(trial)):
        return RouteChoice(Route.WHOLE, obstacle)
    expected = _logits(network, trial, Route.WHOLE)
    if network.compute_dtype == torch.float16:
        _check_fp16_range(model, expected)

    why_not_packed = _structural_obstacle(network) if try_packing else "model.packing is false"
    if why_not_packed is None:
        why_not_packed = _logit_fault(network, Route.PACKED, trial, expected) or _leak_fault(network)
    if why_not_packed is None:
        return RouteChoice(Route.PACKED)

    if why_not_padded := _logit_fault(network, Route.PADDED, trial, expected):
        return RouteChoice(Route.WHOLE, why_not_padded)
    return RouteChoice(Route.PADDED, why_not_packed)


def _check_fp16_range(model: nn.Module, logits: Tensor) -> None:
    """Refuse a model that has overflowed at all of a trial's positions, and warn of one that has at some of them."""
    has_overflowed = ~logits.amax(-1).isfinite()  # a model may rule a token out with a logit of -inf
    if not has_overflowed.any():
        return
    overflow = Fp16Overflow(
        f"{type(model).__name__} overflows in fp16, at {int(has_overflowed.sum())} of a trial batch's {len(logits)} "
        f"positions. Use trainer.precision {precisions_without_fp16()}."
    )
    if has_overflowed.all():
        raise overflow
    warnings.warn(overflow, stacklevel=1)


def _structural_obstacle(network: Network) -> str | None:
    """Return what in the model's structure rules packing out, if anything does."""
    model, config = network.model, network.config
    block_layers = [module for block in blocks_of(model.get_decoder()) for module in block.modules()]
    mixer_layers = {module for mixer in network.mixers for module in mixer.modules()}
    takes_positions = bool(accepted(backbone_of(model), {"position_ids": None}))

    convolutions = [layer for layer in block_layers if isinstance(layer, nn.Conv1d)]
    if convolutions and not (takes_positions and mixer_layers.issuperset(convolutions)):
        return "its convolution or recurrent layers mix neighbouring tokens outside attention"

    packable_layers = _PACKABLE_LAYERS | _PACKABLE_HYBRID_LAYERS if mixer_layers else _PACKABLE_LAYERS
    if unknown_layers := set(getattr(config, "layer_types", None) or ()) - packable_layers:
        return f"it has {min(unknown_layers)} layers"

    ignores_positions = any(getattr(config, name, False) for name in ("alibi", "attn_temperature_tuning"))
    if ignores_positions or not takes_positions:
        return "it takes positions from a token's place in the row, as ALiBi does"
    if isinstance(network, VisionNetwork) and "token_type_ids" in network.token_type_names:
        return "the tokens of an image attend to each other in both directions"
    if not can_replace_attention(model):
        return "its attention can't be replaced"
    return None


def _trial_batch(vocabulary_size: int, seed: int = 0) -> Batch:
    """Return four random sequences of unequal length to try a route on.

    Three share a prefix, and the first tokens of each have no label, as in a prompt.
    """
    lowest_id = min(5, vocabulary_size - 2)
    rng = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(lowest_id + 1, min(256, vocabulary_size), (4, 12), generator=rng)
    input_ids[0, [0, 3, 5]] = lowest_id  # so that the first sequence comes first when they are packed
    input_ids[1, :5] = input_ids[0, :5]
    input_ids[3, :3] = input_ids[0, :3]

    positions = torch.arange(12)
    is_real = positions < torch.tensor([[12], [9], [11], [7]])
    labels = input_ids.where(is_real & (positions > 2), IGNORE)
    return Batch.from_collated({"input_ids": input_ids, "attention_mask": is_real.long(), "labels": labels})


def _image_trial_batch(network: VisionNetwork) -> Batch:
    """Return a trial batch of two sequences that share an image, and one without an image.

    It raises a `UsageError` if the first sequence's logits, with the image encoded separately as lit-ft does it, differ
    from those that the model gives for its processor's own output.
    """
    vision = network.vision
    processed = network.processed_example().to(network.device)
    example_ids = processed["input_ids"][0]
    image = LazyImage(b"", key=-1)
    image.inputs = vision.image_inputs(processed)
    image.tokens = int((example_ids == vision.placeholder).sum())

    sequences = [example_ids, torch.cat([example_ids[:-3], example_ids[-2:]]), example_ids[-4:]]
    input_ids = pad_sequence(sequences, batch_first=True).cpu()
    mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True).cpu()
    is_trained = mask.bool() & (mask.cumsum(1) > mask.sum(1, keepdim=True) - _SCORED_IMAGE_TOKENS)
    trial = Batch.from_collated(
        {
            "input_ids": input_ids,
            "attention_mask": mask,
            "labels": input_ids.where(is_trained, IGNORE),
            "image_keys": image.key * (input_ids == vision.placeholder).long(),
            "images": [[image], [image], []],
        }
    )

    model = network.model
    with as_usage_error(f"{type(model).__name__} fails on its processor's own output; check model.processor"):
        model_logits = model(**accepted(model, {**processed, "use_cache": False})).logits
    expected = model_logits[0, -_SCORED_IMAGE_TOKENS - 1 : -1].float()
    if not _logits_agree(network, _logits(network, trial, Route.WHOLE)[:_SCORED_IMAGE_TOKENS], expected):
        raise UsageError(
            f"{type(model).__name__} is not supported: with its image features made apart, "
            "it gave other logits than with its processor's own batch."
        )
    return trial


def _logits(network: Network, batch: Batch, route: Route) -> Tensor:
    """Compute the fp32 logits at a batch's trained positions, by a route: (positions, vocabulary)."""
    states = network.trial_states(batch, route)
    logits = states.hidden if route is Route.WHOLE else states.head(states.hidden)
    return logits.float()


def _logits_agree(network: Network, logits: Tensor, expected: Tensor) -> bool:
    """Return whether two sets of logits differ by no more than rounding would explain."""
    if logits.shape != expected.shape:
        return False
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    if _computes_in_fp32(network):
        return bool(errors.max() < _LOGIT_TOLERANCE_FP32)
    # In 16 bits, rounding now and then sends a token to another expert, so the worst positions don't count.
    return bool(errors.quantile(0.7) < _LOGIT_TOLERANCE_16_BIT)


def _computes_in_fp32(network: Network) -> bool:
    """Return whether matmuls have fp32's precision, which `set_float32_matmul_precision` may have lowered."""
    matmul = (torch.backends.cuda if network.device.type == "cuda" else torch.backends.mkldnn).matmul
    return network.compute_dtype == torch.float32 and matmul.fp32_precision in ("ieee", "none")


def _has_16_bit_router(network: Network) -> bool:
    """Return whether the model is a mixture of experts whose choice of experts rounding may change."""
    return not _computes_in_fp32(network) and any(hasattr(module, "experts") for module in network.model.modules())


def _logit_fault(network: Network, route: Route, trial: Batch, expected: Tensor) -> str | None:
    """Return why a route can't be used, if it fails on the trial batch or gives other logits than `expected`."""
    try:
        logits = _logits(network, trial, route)
    except NotPackable as error:
        return str(error)
    except Exception as error:  # any model code may run here; the next route is the answer to all its errors
        return f"it failed on a trial batch ({first_line(error)})"
    if _logits_agree(network, logits, expected) or _agrees_on_second_trial(network, route):
        return None
    return "it gave other logits than its own forward on a trial batch"


def _agrees_on_second_trial(network: Network, route: Route) -> bool:
    """Give a 16-bit mixture of experts another trial batch, and return whether the route is exact on that.

    If rounding sends one token of the shared prefix to another expert, most of a trial's logits move.
    """
    if not _has_16_bit_router(network) or isinstance(network, VisionNetwork):
        return False
    trial = _trial_batch(network.config.vocab_size, seed=1)
    return _logits_agree(network, _logits(network, trial, route), _logits(network, trial, Route.WHOLE))


def _leak_fault(network: Network) -> str | None:
    """Return why packing can't be used, if changing the end of one sequence changes the states of the others.

    In 16 bits, rounding can hide such a leak from a comparison of logits. Here the others must not move at all.
    """
    trial = _trial_batch(network.config.vocab_size)
    changed_ids = trial.inputs["input_ids"].clone()
    changed_ids[0, 6:] = changed_ids[2, :6]
    first_sequence_positions = int(trial.trained[0].sum())

    def states_of_others(input_ids: Tensor) -> Tensor:
        states = network.trial_states(replace(trial, inputs={**trial.inputs, "input_ids": input_ids}), Route.PACKED)
        return states.hidden[first_sequence_positions:].float()

    before = states_of_others(trial.inputs["input_ids"])
    after = states_of_others(changed_ids)
    errors = (before - after).norm(dim=-1) / before.norm(dim=-1)
    if _has_16_bit_router(network):  # an expert's matmul rounds differently when its number of tokens changes
        leaks = errors.median() > _LEAK_TOLERANCE_16_BIT_EXPERTS
    else:
        leaks = errors.max() > _LEAK_TOLERANCE
    return "one example changed the others in a trial batch" if leaks else None
