"""The embeddings and the head under an adapter: rows that the base never learnt, and tables that an adapter brings."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from torch import Tensor, nn

from lit_ft.models.structure import head_of

# As a share of the usual row's length. SmolLM2's unused tokens are at 0 to 0.07, and its learnt ones above 0.12.
_LEAST_DISTANCE = 0.09
_ROWS_AT_ONCE = 8192


def tables_of(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the token embeddings and the head."""
    tables = [model.get_input_embeddings(), head_of(model)] if hasattr(model, "get_input_embeddings") else []  # type: ignore[operator]
    return {name: module for name, module in model.named_modules() if module in tables}


@torch.no_grad()
def unlearnt_tokens(model: nn.Module, tokens: Sequence[int]) -> list[int]:
    """Tokens that pretraining never saw all got the same updates, so their rows end at zero or beside each other."""
    found: set[int] = set()
    for table in {cast(Tensor, module.weight) for module in tables_of(model).values()} if tokens else ():
        known = [token for token in tokens if token < len(table)]
        rows, parts = table[known].float(), table.split(_ROWS_AT_ONCE)
        distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], 1)
        distances[range(len(known)), known] = rows.norm(dim=1)
        is_near = (
            distances.amin(1) < _LEAST_DISTANCE * table[:: max(1, len(table) // 1000)].float().norm(dim=1).median()
        )
        found.update(token for token, near in zip(known, is_near.tolist(), strict=True) if near)
    return sorted(found)


def stored_tables(model: nn.Module, adapter: Path) -> dict[str, int]:
    """The tables that an adapter's file holds whole, and their rows. peft stores them by itself after a resize."""
    if not (path := adapter / "adapter_model.safetensors").exists():
        return {}
    with safe_open(path, "pt") as file:
        keys = {key.removeprefix("base_model.model.").replace(".base_layer.", "."): key for key in file.keys()}  # noqa: SIM118
        own = {name: keys.get(f"{name}.weight") for name in tables_of(model)}
        return {name: file.get_slice(key).get_shape()[0] for name, key in own.items() if key}
