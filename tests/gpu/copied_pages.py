"""A substitute for paged FlashAttention, so that CUDA graphs can be checked under a torch that lacks it, as 2.11 does.

lit-ft itself decodes with the portable attention there, and without graphs.
"""

from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch

from lit_ft._compat.torch import flash_forward

IS_NEEDED = "block_table" not in str(torch.ops.aten._flash_attention_forward.default._schema)


def _flash_on_copies(inputs, layout, dropout, block_table, **options):
    """Copy each sequence's pages into one range of equal length, and give the kernel those."""
    query, *pools = inputs
    query_bounds, _, longest_query, most_keys = layout
    copies = [pool[block_table].flatten(0, 2) for pool in pools]
    bounds = query_bounds, query_bounds * most_keys, longest_query, most_keys
    return flash_forward([query, *copies], bounds, dropout, **options)


def copying_pages(is_needed: bool = IS_NEEDED) -> AbstractContextManager:
    """Return a context in which decode steps use the substitute, if it is needed."""
    return patch("lit_ft.generation.paged_flash.flash_forward", _flash_on_copies) if is_needed else nullcontext()
