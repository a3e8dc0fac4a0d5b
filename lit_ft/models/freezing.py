"""Freeze the parameters that `model.freeze_layers` and `model.freeze` name, and any image or audio encoder."""

from collections.abc import Sequence

from torch import nn

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.models.structure import blocks_of, decoder_of, embeddings_of, head_of
from lit_ft.optim.groups import check_globs, matches_glob


def freeze_layers(model: nn.Module, layers: int) -> None:
    """Freeze the language model's embeddings and its first `layers` blocks, with any adapters in them."""
    decoder = decoder_of(model)
    blocks = blocks_of(decoder)
    if layers > len(blocks):
        raise UsageError(f"model.freeze_layers is {layers}, but the model has {len(blocks)} blocks.")

    head = head_of(model)
    head_was_trainable = head is not None and any(parameter.requires_grad for parameter in head.parameters())
    for module in (*embeddings_of(decoder), *blocks[:layers]):
        module.requires_grad_(False)
    if head is not None and head_was_trainable and not head.weight.requires_grad:
        log.info("The head is tied to the embeddings, so model.freeze_layers freezes it too.")


def freeze_globs(model: nn.Module, globs: Sequence[str]) -> None:
    """Freeze the parameters whose names match any of the globs, and refuse a glob that matches no trainable one."""
    all_parameters = model.named_parameters(remove_duplicate=False)  # a tied parameter matches by either name
    trainable = {name: parameter for name, parameter in all_parameters if parameter.requires_grad}
    check_globs("model.freeze", globs, trainable)

    for name, parameter in trainable.items():
        if any(matches_glob(name, glob) for glob in globs):
            parameter.requires_grad_(False)


def freeze_other_towers(model: nn.Module) -> None:
    """Freeze every parameter outside the language model and its head.

    Some causal models come with another tower, such as an image encoder. Training on text never runs it, and DDP would
    wait for its gradients.
    """
    language_parameters = set(decoder_of(model).parameters())
    if (head := head_of(model)) is not None:
        language_parameters.update(head.parameters())

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    unused = [parameter for parameter in trainable if parameter not in language_parameters]
    for parameter in unused:
        parameter.requires_grad_(False)
    if unused:
        log.info("Only the language model is trained. The model's other towers are frozen.")
