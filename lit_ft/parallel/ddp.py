"""DDP, under which each rank has everything, and gradients are reduced in flat buffers that are called buckets.

The buckets are as large as all the gradients, and last for the whole fit. A backward pass that reduces moves each
gradient into its bucket at once. Any earlier pass of the step would make gradients of its own beside the buckets, so
it is given views of them to add to.
"""

from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_ft._compat.lightning import strategies as lightning
from lit_ft._compat.torch import rebuild_buckets
from lit_ft.parallel.backend import Backend, NamedParameters
from lit_ft.parallel.sharding import Sharding


class _BucketViews:
    """Each parameter's view of its bucket."""

    def __init__(self) -> None:
        self._views: dict[nn.Parameter, Tensor] = {}
        self._is_final = False

    def update(self, ddp: DistributedDataParallel, parameters: NamedParameters) -> None:
        """Take the views of the buckets that the next step will use. All ranks call this together, between steps.

        DDP makes new buckets once, in the order of the first step's gradients. That is done here, and not in the
        second step's forward pass, so that the old views can be dropped first.
        """
        if not self._is_final:
            self._views = {}
            self._views, self._is_final = rebuild_buckets(ddp, list(parameters.values()))

    def use_as_gradients(self) -> None:
        """Give each parameter that has no gradient yet its view, filled with zeros."""
        for parameter, view in self._views.items():
            if parameter.grad is None:
                parameter.grad = view.zero_()


_bucket_views: WeakKeyDictionary[DistributedDataParallel, _BucketViews] = WeakKeyDictionary()
"""The views of each running fit. They would keep the buckets in memory if they outlived its DDP wrapper."""


class DDPBackend(Backend):
    """The backend for DDP."""

    @property
    def sharding(self) -> Sharding:
        """Nothing is sharded, and the gradients have buckets."""
        return Sharding.ddp(lightning.ddp_options(self.strategy))

    def free_gradients(self, parameters: NamedParameters) -> None:
        """Drop the gradients, and get the buckets ready for the next step. All ranks call this together."""
        super().free_gradients(parameters)
        ddp = self.strategy.model
        if isinstance(ddp, DistributedDataParallel) and self.sharding.buckets == "shared":
            _bucket_views.setdefault(ddp, _BucketViews()).update(ddp, parameters)

    def before_passes(self, count: int) -> None:
        """Have the gradients added up in the buckets, if one of these passes won't reduce them."""
        ddp = self.strategy.model
        if not isinstance(ddp, DistributedDataParallel) or ddp not in _bucket_views:
            return
        if count > 1 or not ddp.require_backward_grad_sync:
            _bucket_views[ddp].use_as_gradients()
