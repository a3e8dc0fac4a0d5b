"""The fastest route that is exact for a model: ruled out from its structure, then checked against its own forward."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lit_ft._compat.transformers import can_replace_attention
from lit_ft.common.batch import IGNORE, Batch
from lit_ft.common.errors import UsageError, as_usage_error, first_line
from lit_ft.common.overrides import overriding
from lit_ft.compute.attention import NotPackable
from lit_ft.compute.head import LogitSum, cross_entropy, sum_over_logits
from lit_ft.compute.network import Network, Route, accepted
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.models.structure import backbone_of, blocks_of
from lit_ft.processing.images import LazyImage

_KNOWN_LAYERS = {"full_attention", "sliding_attention"}
_IN_HYBRIDS = {"linear_attention", "conv", "hybrid", "moe", "mlp"}


def choose_route(network: Network, try_packing: bool, device: torch.device) -> str | None:
    """Set `network.route`. If it is not the packed one, return why. All ranks call this together."""
    reason = _try_routes(network, try_packing, device)
    if network.route is Route.WHOLE and getattr(network.config, "output_router_logits", False):
        raise UsageError(
            f"This model's router loss can't be computed, because {reason}. "
            "To train without it, set model.config='{output_router_logits: false}'."
        )
    return reason


def gradient_fault(network: Network, gradient: Callable[[Callable[[], Tensor], Tensor], Tensor]) -> str | None:
    """Compare the gradient that reaches the embeddings with the model's own. `gradient` runs a pass and backward."""
    probe, route, found = _probe(network.config.vocab_size), network.route, []
    table = network.model.get_input_embeddings()
    shift = torch.zeros(64, device=network.device, requires_grad=True)

    def shifted(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output + shift.repeat(-(-output.shape[-1] // len(shift)))[: output.shape[-1]].to(output.dtype)

    def loss() -> Tensor:
        with table.register_forward_hook(shifted):
            hidden, head, *_ = network.states(probe.inputs, probe.trained)
        labels = LogitSum(cross_entropy, probe.targets.to(network.device).__getitem__)
        return sum_over_logits(head, hidden, [labels])[0]

    for one in (Route.WHOLE, route):
        with overriding([(network, "route", one)]):
            found.append(gradient(loss, shift))
    gap, size = (found[1] - found[0]).norm(), found[0].norm()
    is_off = size.isfinite() and not gap <= (1e-2 if _is_precise(network) else 0.7) * size
    return "it gave another gradient than its own forward on a trial batch" if is_off else None


def _try_routes(network: Network, try_packing: bool, device: torch.device) -> str | None:
    network.route = Route.WHOLE
    model = network.model
    if not isinstance(model, PreTrainedModel) or backbone_of(model) is model:
        return "its backbone can't be told from its head"
    probe = _image_probe(network, device) if isinstance(network, VisionNetwork) else _probe(network.config.vocab_size)
    expected = network.states(probe.inputs, probe.trained).hidden.float()
    reason = _structural_reason(network) if try_packing else "model.packing is false"
    for route in (Route.PADDED,) if reason else (Route.PACKED, Route.PADDED):
        network.route = route
        fault = _fault(network, probe, expected) or (_leak(network) if route is Route.PACKED else None)
        if fault is None:
            return reason
        reason = reason or fault
    network.route = Route.WHOLE
    return fault


def _structural_reason(network: Network) -> str | None:
    model = network.model
    in_blocks = [module for block in blocks_of(model.get_decoder()) for module in block.modules()]
    in_mixers = {module for mixer in network.mixers for module in mixer.modules()}
    takes_positions = accepted(backbone_of(model), {"position_ids": None})
    if any(isinstance(one, nn.Conv1d) and not (takes_positions and one in in_mixers) for one in in_blocks):
        return "its convolution or recurrent layers mix neighbouring tokens outside attention"
    known = _KNOWN_LAYERS | (_IN_HYBRIDS if in_mixers else set())
    if other := set(getattr(network.config, "layer_types", None) or ()) - known:
        return f"it has {min(other)} layers"
    by_place = any(getattr(network.config, name, False) for name in ("alibi", "attn_temperature_tuning"))
    if by_place or not takes_positions:
        return "it takes positions from a token's place in the row, as ALiBi does"
    if isinstance(network, VisionNetwork) and "token_type_ids" in network.token_types:
        return "the tokens of an image attend to each other in both directions"
    if not can_replace_attention(model):
        return "its attention can't be replaced"
    return None


def _probe(vocabulary: int, seed: int = 0) -> Batch:
    """Four examples of unequal length, three of which share a prefix. Their first tokens are not trained."""
    lowest = min(5, vocabulary - 2)
    ids = torch.randint(lowest + 1, min(256, vocabulary), (4, 12), generator=torch.Generator().manual_seed(seed))
    ids[0, [0, 3, 5]] = lowest  # so that the first example comes first in a packed row
    ids[1, :5], ids[3, :3] = ids[0, :5], ids[0, :3]
    mask = torch.arange(12) < torch.tensor([[12], [9], [11], [7]])
    labels = ids.where(mask & (torch.arange(12) > 2), IGNORE)
    return Batch.of({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})


def _image_probe(network: VisionNetwork, device: torch.device) -> Batch:
    """Two examples that share an image, and one without. The first must equal the processor's own batch."""
    vision, model = network.vision, network.model
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 84, 3), dtype=np.uint8))
    own = vision.process(image, " Is it a cat or a dog?").to(device)
    network.token_types = list(accepted(model, {n: None for n in ("token_type_ids", "mm_token_type_ids") if n in own}))
    first, picture = own["input_ids"][0], LazyImage(b"", key=-1)
    picture.inputs, picture.tokens = vision.image_inputs(own), int((first == vision.placeholder).sum())
    rows = [first, torch.cat([first[:-3], first[-2:]]), first[-4:]]
    ids, mask = (pad_sequence(list(parts), batch_first=True) for parts in (rows, map(torch.ones_like, rows)))
    collated = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.where(mask.bool() & (mask.cumsum(1) > mask.sum(1, keepdim=True) - 3), IGNORE),
        "image_keys": picture.key * (ids == vision.placeholder).long(),
        "images": [[picture], [picture], []],
    }
    probe = Batch.of({name: v.cpu() if isinstance(v, Tensor) else v for name, v in collated.items()})
    with as_usage_error(f"{type(model).__name__} fails on its processor's own output; check model.processor"):
        expected = model(**accepted(model, {**own, "use_cache": False})).logits[0, -4:-1].float()
    if not _agree(network, network.states(probe.inputs, probe.trained).hidden[:3].float(), expected):
        raise UsageError(
            f"{type(model).__name__} is not supported: with its image features made apart, "
            "it gave other logits than with its processor's own batch."
        )
    return probe


def _agree(network: Network, logits: Tensor, expected: Tensor) -> bool:
    if logits.shape != expected.shape:
        return False
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    # In 16 bits, rounding now and then sends a token to another expert.
    return bool(errors.max() < 1e-4 if _is_precise(network) else errors.quantile(0.7) < 0.08)


def _is_precise(network: Network) -> bool:
    """`set_float32_matmul_precision` lets fp32 matmuls round as 16 bits do."""
    matmul = (torch.backends.cuda if network.device.type == "cuda" else torch.backends.mkldnn).matmul
    return network.compute_dtype == torch.float32 and matmul.fp32_precision in ("ieee", "none")


def _fault(network: Network, probe: Batch, expected: Tensor) -> str | None:
    try:
        hidden, head, *_ = network.states(probe.inputs, probe.trained)
        logits = head(hidden).float()
    except NotPackable as error:
        return str(error)
    except Exception as error:  # any model code may run here; the next route is the answer to all its errors
        return f"it failed on a trial batch ({first_line(error)})"
    if _agree(network, logits, expected) or _agrees_on_other_tokens(network):
        return None
    return "it gave other logits than its own forward on a trial batch"


def _agrees_on_other_tokens(network: Network) -> bool:
    """If rounding sends a token of the shared prefix to another expert, most of one trial's logits move."""
    if not _routes_in_16_bits(network) or isinstance(network, VisionNetwork):
        return False
    probe = _probe(network.config.vocab_size, seed=1)
    hidden, head, *_ = network.states(probe.inputs, probe.trained)
    logits = head(hidden).float()
    with overriding([(network, "route", Route.WHOLE)]):
        return _agree(network, logits, network.states(probe.inputs, probe.trained).hidden.float())


def _routes_in_16_bits(network: Network) -> bool:
    return not _is_precise(network) and any(hasattr(module, "experts") for module in network.model.modules())


def _leak(network: Network) -> str | None:
    """Change the end of one example. Rounding can hide a leak in 16 bits, but here the others must not move at all."""
    probe = _probe(network.config.vocab_size)
    changed = probe.inputs["input_ids"].clone()
    changed[0, 6:] = changed[2, :6]
    before, after = (
        network.states({**probe.inputs, "input_ids": ids}, probe.trained).hidden[int(probe.trained[0].sum()) :].float()
        for ids in (probe.inputs["input_ids"], changed)
    )
    errors = (before - after).norm(dim=-1) / before.norm(dim=-1)
    # An expert's matmul rounds differently when it is given other numbers of tokens.
    leaks = errors.median() > 0.02 if _routes_in_16_bits(network) else errors.max() > 1e-4
    return "one example changed the others in a trial batch" if leaks else None
