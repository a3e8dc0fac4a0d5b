"""DeepSpeed's ZeRO, under which each rank keeps a range of a flat fp32 copy of each parameter group.

Those copies, the flat buffers, hold the master weights, which the optimizer updates. Forward passes read the model's
own parameters, which are copied from them after each step.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lit_ft._compat import deepspeed as partitions
from lit_ft._compat.torch import muting_forward_hooks, without_backward_hooks
from lit_ft.parallel.backend import (
    Backend,
    GradientTerm,
    NamedParameters,
    OptimizerState,
    Shard,
    StoredTensor,
    broadcast_from_rank_zero,
)
from lit_ft.parallel.fsdp import FSDPBackend
from lit_ft.parallel.sharding import Sharding
from lit_ft.parallel.zero_strategy import ZeROStrategy


class ZeROBackend(Backend):
    """The backend for ZeRO's stages 1 to 3. A shard is a range of the flattened parameter, and may be empty.

    At stages 1 and 2 the master weights are sharded, and the model's parameters are whole. At stage 3 those are sharded
    too, and a rank's partition of one, in the compute dtype, is called its working shard.
    """

    strategy: ZeROStrategy
    flattens_parameters = True

    def __init__(self, strategy: ZeROStrategy) -> None:
        super().__init__(strategy)
        self.shards_weights = strategy.zero_stage_3
        self._gradient_hooks: list[RemovableHandle] = []

    @property
    def name(self) -> str:
        """The strategy's name in messages."""
        return f"deepspeed_stage_{self.strategy.stage}"

    @property
    def sharding(self) -> Sharding:
        """How ZeRO divides the weights, gradients and optimizer state among the ranks."""
        offload = bool(self.strategy.config["zero_optimization"].get("offload_optimizer"))
        return Sharding.zero(self.strategy.stage, self.shard_count, offload)

    @property
    def _zero_optimizer(self) -> Any:
        """DeepSpeed's optimizer, which wraps the configured one, or None outside a fit."""
        return self.strategy.optimizers[0] if self.strategy.optimizers else None

    def for_another_model(self) -> Backend:
        """Return the backend for a frozen model. DeepSpeed's hooks serve one model, so at stage 3 FSDP shards it."""
        return FSDPBackend(self.strategy) if self.shards_weights else Backend(self.strategy)

    def future_shard_of(self, whole: Tensor) -> Tensor:
        """Return the range of a flattened parameter that this rank will keep once `shard_model` has run.

        At stage 3, loading uses it to read only that part of a weight from the model's files.
        """
        size = -(-whole.numel() // self.world_size)  # rounded up
        return whole.flatten()[self.rank * size :][:size]

    def shard_model(
        self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_local_values: bool
    ) -> None:
        """Partition the network's parameters at stage 3, and set the units in which they are gathered.

        With `has_local_values`, each rank has loaded the values of its own partitions. Otherwise it gets rank 0's.
        The parameters are cast to `dtype`, the compute dtype.
        """
        if not self.shards_weights:
            return
        import deepspeed
        from deepspeed.utils.z3_leaf_module import set_z3_leaf_module

        broadcast_from_rank_zero(network.buffers(), self.device)
        for unit in (*blocks, network):
            self._partition(unit, dtype, has_local_values)

        # As under FSDP, a block is gathered whole, whichever of its experts run.
        for block in blocks:
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_require_input_gradient)

        # The rest stays gathered for the whole pass, because ranks call the LM head different numbers of times.
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        for parameter in network.parameters():
            if parameter not in in_blocks:
                deepspeed.zero.register_external_parameter(network, parameter)

    def _partition(self, module: nn.Module, dtype: torch.dtype, keep_local_values: bool) -> None:
        """Cast and partition those of a module's parameters that are still whole.

        DeepSpeed gives every rank the values of rank 0. With `keep_local_values`, this rank's are put back afterwards.
        """
        import deepspeed

        parameters = [parameter for parameter in module.parameters() if not partitions.is_partitioned(parameter)]
        local_values = []
        if keep_local_values:
            local_values = [self.future_shard_of(parameter.data).clone() for parameter in parameters]

        for parameter in parameters:
            parameter.data = parameter.data.to(dtype)
        deepspeed.zero.Init(module=module, config_dict_or_path=self.strategy.config)

        if keep_local_values:
            for parameter, values in zip(parameters, local_values, strict=True):
                partitions.working_shard(parameter).data[: len(values)] = values

    def _locate_shard(self, parameter: nn.Parameter) -> partitions.FlatShard:
        """Return where this rank's shard of a parameter lies in DeepSpeed's flat buffers."""
        return partitions.flat_shard(parameter, self._zero_optimizer, self.rank)

    def _is_unsharded(self, parameter: nn.Parameter) -> bool:
        """Return whether every rank has all of a parameter: below stage 3, one that no optimizer is training."""
        return not self.shards_weights and (self._zero_optimizer is None or not parameter.requires_grad)

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        """Return the shape of the whole parameter, even if it is partitioned."""
        return partitions.whole_shape(parameter)

    def master(self, parameter: nn.Parameter) -> Tensor:
        """Return a view of this rank's shard of the master weights, which is flat if the parameter is sharded."""
        if self._is_unsharded(parameter):
            return parameter.detach()
        shard = self._locate_shard(parameter)
        return torch.empty(0, device=self.device) if shard.buffer is None else shard.view_in(shard.buffer)

    def _shard_view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        """Return the range of the flattened `whole` that matches this rank's shard of the parameter."""
        if self._is_unsharded(parameter):
            return whole
        shard = self._locate_shard(parameter)
        return whole.flatten()[shard.start_in_parameter :][: shard.size]

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        """Join the ranks' shards into a tensor with the parameter's shape. All ranks call this together."""
        if self._is_unsharded(parameter):
            return shard

        # The shards differ in size, so each rank fills its range of zeros and the ranks add them up.
        whole = torch.zeros(self.shape(parameter), device=self.device)
        self.shard_of(parameter, whole).copy_(shard)
        torch.distributed.all_reduce(whole)
        return whole

    def sync_from_masters(self) -> None:
        """Copy the master weights into the weights that forward passes read."""
        zero_optimizer = self._zero_optimizer
        if not self.shards_weights:
            if zero_optimizer is not None:
                zero_optimizer.update_lp_params()
            return

        engine = self.strategy.engine
        for parameter in engine.module.parameters():
            if zero_optimizer is not None and parameter.requires_grad:
                master = self.master(parameter)
                partitions.working_shard(parameter)[: len(master)] = master
        engine.empty_partition_cache()  # small parameters stay gathered, with their old values

    def is_step_boundary(self) -> bool:
        """Return whether the optimizer really steps. Lightning asks DeepSpeed to step after every micro-batch."""
        return self.strategy.engine.is_gradient_accumulation_boundary()

    def extra_backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to those of the step, without DeepSpeed taking it as the step's last pass.

        A micro-batch that doesn't fit in memory at once has several backward passes. This runs all but the last.
        """
        engine = self.strategy.engine
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(loss, scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(None)  # it counts micro-batches again

    @contextmanager
    def gathered(self, network: nn.Module) -> Iterator[None]:
        """Gather all the network's parameters at stage 3, and keep DeepSpeed's hooks from fetching or freeing any."""
        if not self.shards_weights:
            yield
            return
        from deepspeed import zero

        self.strategy.engine.empty_partition_cache()  # so that none is being prefetched, or counts as in use
        with zero.GatheredParameters(list(network.parameters())), muting_forward_hooks(network, "deepspeed"):
            yield

    @contextmanager
    def without_reduction(self, network: nn.Module) -> Iterator[None]:
        """Surround a forward pass and its `torch.autograd.grad`, whose results are not reduced over the ranks."""
        with without_backward_hooks(network):  # at stage 3, a block's gradients are reduced when backward leaves it
            yield
        if self.shards_weights:
            self.strategy.engine.empty_partition_cache()

    def add_to_gradients(self, parameters: NamedParameters, term: GradientTerm) -> None:
        """Have a term added to each parameter's gradient during the next backward pass.

        This is how EWC applies its penalty. `term` gives this rank's shard for a parameter's name and the parameter.

        Each rank adds its shard before the gradients are averaged over the ranks. Afterwards would be too late, since
        with offload DeepSpeed has measured the norm by then.
        """

        def add_term(name: str, parameter: nn.Parameter, gradient: Tensor) -> Tensor:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            shard = self.shard_of(parameter, gradient)
            shard.add_(term(name, parameter).to(gradient.device), alpha=self.world_size)  # the average divides by it
            return gradient

        self._gradient_hooks = [
            parameter.register_hook(partial(add_term, name, parameter)) for name, parameter in parameters.items()
        ]

    def check_gradients(self, parameters: NamedParameters) -> None:
        """Remove the hooks of `add_to_gradients`. DeepSpeed measures the norm and skips a bad step by itself."""
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def clip(self, parameters: NamedParameters, limit: float, by_value: bool) -> None:
        """Do nothing, because DeepSpeed clips by itself."""

    def gradient_norm(self) -> float:
        """Return the last step's gradient norm before clipping, or NaN if DeepSpeed skipped the step."""
        return math.nan if self._zero_optimizer.overflow else float(self.strategy.engine.get_global_grad_norm())

    def optimizer_state(self, optimizer: Optimizer, parameters: NamedParameters) -> OptimizerState:
        """Return the optimizer's state by parameter name, cut out of the state that it keeps for the flat buffers."""
        state_by_buffer = self._zero_optimizer.optimizer.state
        # All buffers have taken the same steps, so any one shows the keys and the scalars.
        sample = next((state for state in state_by_buffer.values() if state), None)
        if sample is None:
            return {}

        def entry(parameter: nn.Parameter, key: str, sample_value: object) -> object:
            if not (isinstance(sample_value, Tensor) and sample_value.ndim):  # a scalar, such as the step
                return self._local_state(parameter, sample_value)
            shard = self._locate_shard(parameter)
            if shard.buffer is None:
                return Shard(parameter, sample_value[:0])
            return Shard(parameter, shard.view_in(state_by_buffer[shard.buffer][key]))

        return {
            name: {key: entry(parameter, key, value) for key, value in sample.items()}
            for name, parameter in parameters.items()
        }

    def load_optimizer_state(self, optimizer: Optimizer, parameters: NamedParameters, state: OptimizerState) -> None:
        """Replace the state of the flat buffers with this rank's shards of a checkpoint's state."""
        state_by_buffer = self._zero_optimizer.optimizer.state
        state_by_buffer.clear()
        if not state:
            return

        sample = next(iter(state.values()))  # all parameters have the same keys and scalars
        for buffer in partitions.flat_masters(self._zero_optimizer, stage_3=self.shards_weights):
            for key, value in sample.items():
                state_by_buffer[buffer][key] = _initial_state(buffer, value)

        for name, parameter in parameters.items():
            shard = self._locate_shard(parameter)
            if shard.buffer is None:
                continue
            for key, value in state.get(name, {}).items():
                if isinstance(value, Tensor | StoredTensor) and value.ndim:
                    shard.view_in(state_by_buffer[shard.buffer][key]).copy_(self.shard_of(parameter, value))


def _initial_state(buffer: Tensor, sample_value: object) -> object:
    """Return an entry of a flat buffer's optimizer state: zeros for one with a value per weight, or else the scalar.

    `sample_value` is the same entry of any one parameter in the checkpoint, such as its "exp_avg" or "step".
    """
    if getattr(sample_value, "ndim", 0):
        return torch.zeros_like(buffer)
    return sample_value.to(buffer.device, copy=True) if isinstance(sample_value, Tensor) else sample_value


def _require_input_gradient(block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """Make a trained block's hidden states require a gradient, as a forward pre-hook.

    DeepSpeed frees a block's weights when its input has got a gradient. If the input needs none, it frees them before
    the block's backward has run. The result is the block's new inputs, or None to keep them.
    """
    if not inputs or inputs[0].requires_grad:
        return None
    if not any(parameter.requires_grad for parameter in block.parameters()):
        return None
    hidden_states = inputs[0].detach().requires_grad_(torch.is_grad_enabled())
    return (hidden_states, *inputs[1:])
