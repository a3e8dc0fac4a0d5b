"""torch's `_foreach_` operators, which handle a list of tensors in one launch on a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, whose dtype may differ.

    A GPU does that in one launch if all the tensors are contiguous, and each of the two lists has a single dtype.
    """
    torch._foreach_copy_(list(targets), list(sources))
