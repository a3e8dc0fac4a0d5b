"""`model.freeze_layers` and `model.freeze`."""

from collections.abc import Sequence

from torch import nn

from lit_ft.console import log
from lit_ft.errors import UsageError
from lit_ft.models.structure import blocks_of, embeddings_of, head_of
from lit_ft.optim.groups import check_globs, matches


def freeze_layers(model: nn.Module, decoder: nn.Module, layers: int) -> None:
    """Freeze the embeddings and the blocks nearest the input, their adapters too."""
    blocks = blocks_of(decoder)
    if layers > len(blocks):
        raise UsageError(f"model.freeze_layers is {layers}, but the model has {len(blocks)} blocks.")
    head = head_of(model)
    head_was_trained = head is not None and any(parameter.requires_grad for parameter in head.parameters())
    for module in (*embeddings_of(decoder), *blocks[:layers]):
        module.requires_grad_(False)
    if head is not None and head_was_trained and not head.weight.requires_grad:
        log.info("The head is tied to the embeddings, so model.freeze_layers freezes it too.")


def freeze_globs(model: nn.Module, globs: Sequence[str]) -> None:
    trainable = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    check_globs("model.freeze", globs, trainable)
    for name, parameter in trainable.items():
        if any(matches(name, glob) for glob in globs):
            parameter.requires_grad_(False)
