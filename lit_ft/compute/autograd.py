"""The type of `ctx` in hand-written `torch.autograd.Function`s."""

from typing import Protocol

from torch import Tensor


class AutogradContext(Protocol):
    """The object that carries state from a `Function`'s forward pass to its backward pass.

    A function that stores more attributes on it declares them in a subclass.
    """

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    """The arguments of `save_for_backward`. A None that was saved comes back as None."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep the tensors until the backward pass, where they are `saved_tensors`."""
