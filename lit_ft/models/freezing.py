"""`model.freeze_layers` and `model.freeze`."""

from collections.abc import Sequence

from torch import nn

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.models.structure import blocks_of, decoder_of, embeddings_of, head_of
from lit_ft.optim.groups import check_globs, matches


def freeze_layers(model: nn.Module, layers: int) -> None:
    """Freeze the embeddings and the blocks nearest the input, their adapters too."""
    decoder = decoder_of(model)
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


def freeze_other_towers(model: nn.Module) -> None:
    """Some causal models come with a vision tower. Text never reaches it, and DDP would wait for its gradients."""
    language = {p for part in (decoder_of(model), head_of(model)) if part is not None for p in part.parameters()}
    if unused := [p for p in model.parameters() if p.requires_grad and p not in language]:
        for parameter in unused:
            parameter.requires_grad_(False)
        log.info("Only the language model is trained. The model's other towers are frozen.")
