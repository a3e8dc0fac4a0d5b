"""Inspect a model's embedding matrices, which are its input embeddings and its LM head.

LoRA leaves both frozen. That is wrong for tokens that pretraining never trained, and for an adapter whose file brings
embedding matrices of its own, so this module finds those two cases.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.models.structure import head_of

# An embedding this close to zero or to another token's counts as untrained. The distance is a fraction of the median
# embedding's norm. SmolLM2's untrained tokens are at 0 to 0.07, and the others above 0.12.
_MIN_TRAINED_DISTANCE = 0.09
_TOKENS_PER_CHUNK = 8192  # how many embeddings are cast to fp32 at a time
_TOKENS_FOR_MEDIAN = 1000


def embedding_matrices_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the input embeddings and the LM head by their names, or nothing if it has no getters for them."""
    layers = [model.get_input_embeddings(), head_of(model)] if hasattr(model, "get_input_embeddings") else []
    return {name: module for name, module in model.named_modules() if module in layers}


@torch.no_grad()
def select_untrained_tokens(model: nn.Module, tokens: Sequence[int]) -> list[int]:
    """Return the ids among `tokens` that pretraining left untrained, in the input embeddings or in the LM head.

    Tokens that pretraining never saw all got the same updates, so their embeddings end at zero or beside each other.
    """
    if not tokens:
        return []

    matrices = {
        cast(Tensor, layer.weight) for layer in embedding_matrices_of(model).values()
    }  # only one, if they are tied
    untrained: set[int] = set()
    for matrix in matrices:
        untrained.update(_find_untrained_in_matrix(matrix, tokens))
    return sorted(untrained)


def _find_untrained_in_matrix(matrix: Tensor, tokens: Sequence[int]) -> list[int]:
    """Return the tokens whose embedding in a `(vocabulary, hidden)` matrix is close to zero or to another token's."""
    candidates = [token for token in tokens if token < len(matrix)]
    embeddings = matrix[candidates].float()  # (candidates, hidden)

    chunks = matrix.split(_TOKENS_PER_CHUNK)
    distances = torch.cat([torch.cdist(embeddings, chunk.float()) for chunk in chunks], 1)  # (candidates, vocabulary)
    # A token's distance from itself says nothing, so that entry holds its distance from zero.
    distances[range(len(candidates)), candidates] = embeddings.norm(dim=1)

    stride = max(1, len(matrix) // _TOKENS_FOR_MEDIAN)
    median_norm = matrix[::stride].float().norm(dim=1).median()
    is_close = distances.amin(1) < _MIN_TRAINED_DISTANCE * median_norm
    return [token for token, is_untrained in zip(candidates, is_close.tolist(), strict=True) if is_untrained]


def stored_vocabulary_sizes(model: nn.Module, adapter: Path) -> dict[str, int]:
    """Return the vocabulary size of each embedding matrix that an adapter's folder stores whole, by layer name.

    peft stores these matrices, without being asked, if the model's vocabulary was resized.
    """
    path = adapter / "adapter_model.safetensors"
    if not path.exists():
        return {}

    vocabulary_sizes = {}
    with safe_open(path, "pt") as file:
        stored_keys = file.keys()
        key_by_weight = {key.removeprefix("base_model.model.").replace(".base_layer.", "."): key for key in stored_keys}
        for layer_name in embedding_matrices_of(model):
            if key := key_by_weight.get(f"{layer_name}.weight"):
                vocabulary_sizes[layer_name] = file.get_slice(key).get_shape()[0]
    return vocabulary_sizes
