"""DeepSpeed's ZeRO: each rank keeps a shard of a flat fp32 copy of each parameter group."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lit_ft._compat import deepspeed as partitions
from lit_ft._compat.lightning.strategies import OpenDeepSpeed
from lit_ft._compat.torch import without_backward_hooks
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.overrides import overriding
from lit_ft.parallel.backend import Addition, Backend, Named, OptimizerState, Shard, StoredTensor, receive
from lit_ft.parallel.fsdp import FSDPBackend
from lit_ft.parallel.sharding import Sharding

# Keys of a DeepSpeed config that would change the result, and the option that does their job.
_OURS_TO_SET = {
    "optimizer": "model.optim",
    "scheduler": "model.optim.schedule",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "train_batch_size": "data.batch_size",
}
_LOSSY = ("zero_quantized_weights", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zenflow")


class ZeROStrategy(OpenDeepSpeed):
    """Lightning's strategy, made to run on a CPU too and to leave the loss's scale, loading and saving to lit-ft."""

    config: dict[str, Any]
    engine: Any = None

    def check(self, trainer: Trainer) -> None:
        zero = self.config.get("zero_optimization") or {}
        if '"auto"' in json.dumps(self.config):
            raise UsageError(
                "The DeepSpeed config has values of 'auto', which only transformers' Trainer fills in. Remove them."
            )
        for key, option in _OURS_TO_SET.items():
            if key in self.config and not self.is_config_final:
                raise UsageError(f"The DeepSpeed config sets {key!r}. Remove that, and use {option}.")
        if zero.get("stage") not in (1, 2, 3):
            raise UsageError("The DeepSpeed config has no ZeRO stage from 1 to 3. Set one, or use strategy ddp.")
        if lossy := next((key for key in _LOSSY if zero.get(key)), None):
            raise UsageError(f"The DeepSpeed config sets {lossy!r}, which changes the result. Remove it.")
        if any((zero.get(key) or {}).get("device") == "nvme" for key in ("offload_optimizer", "offload_param")):
            raise UsageError("Checkpoints can't read state that is offloaded to NVMe. Offload to 'cpu'.")
        sums_in_fp32 = (self.config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
        if sums_in_fp32 and (zero["stage"], trainer.precision) == (1, "bf16-mixed"):
            raise UsageError(
                "Checkpoints can't read ZeRO 1 with a grad_accum_dtype of fp32. Use stage 2, or remove that."
            )
        if trainer.precision == "16-mixed":
            raise UsageError("Under DeepSpeed, use trainer.precision bf16-mixed or 32-true.")
        for key in ("fp16", "bf16", "torch_autocast"):
            if (self.config.get(key) or {}).get("enabled") and (key, trainer.precision) != ("bf16", "bf16-mixed"):
                raise UsageError(f"The DeepSpeed config enables {key!r}. Remove that, and use trainer.precision.")
        if trainer.gradient_clip_algorithm == "value":
            raise UsageError("DeepSpeed can't clip by value. Set trainer.gradient_clip_algorithm=norm.")
        clip = trainer.gradient_clip_val
        if clip and self.config.get("gradient_clipping", clip) != clip:
            raise UsageError("The DeepSpeed config's gradient_clipping differs from the Trainer's. Remove one.")

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device("cpu", 0) if device.type == "cpu" else device  # DeepSpeed reads the index

    def setup_environment(self) -> None:
        from deepspeed.accelerator import get_accelerator

        if get_accelerator().device_name() != self.root_device.type:
            raise UsageError(f"DeepSpeed has chosen another device. Set DS_ACCELERATOR={self.root_device.type}.")
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if self.root_device.type != "cpu":
            super().setup_distributed()
            return
        import deepspeed

        DDPStrategy.setup_distributed(self)
        self.export_ranks()
        deepspeed.init_distributed("gloo")

    def format_config(self) -> None:
        self.config["train_micro_batch_size_per_gpu"] = 1  # used for its throughput figures only
        self.config["zero_allow_untested_optimizer"] = True
        self.config["zero_force_ds_cpu_optimizer"] = False
        self.config["memory_breakdown"] = False
        try:
            super().format_config()
        except MisconfigurationException as error:
            raise UsageError(f"The DeepSpeed config can't be used: {first_line(error)}.") from None
        if "bf16" in self.config:
            self.config["bf16"]["check_grad_overflow"] = True
            # At stage 1, fp32 would select another of DeepSpeed's optimizers, with other partitions.
            summed_in = "bf16" if self.config["zero_optimization"]["stage"] == 1 else "fp32"
            self.config.setdefault("data_types", {}).setdefault("grad_accum_dtype", summed_in)
        if self.root_device.type == "cpu":
            self._shrink_buffers(self.config["zero_optimization"])

    @staticmethod
    def _shrink_buffers(zero: dict[str, Any]) -> None:
        """The defaults take gigabytes to hide a network's latency, which on a CPU costs more than sharding saves."""
        for key in ("reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size"):
            zero[key] = min(zero.get(key, math.inf), 5_000_000)
        for key in ("stage3_max_live_parameters", "stage3_max_reuse_distance"):
            zero.setdefault(key, 10_000_000)

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        self.finalize_config()
        return nullcontext()  # `shard_model` partitions, after LoRA is added and seeded as on one device

    def init_deepspeed(self) -> None:
        assert self.lightning_module is not None
        previous = self.lightning_module.__dict__.pop("_zero_engine", None)
        if previous is not None:
            previous.destroy()  # its hooks are still on the modules
        self.engine, self.optimizers = None, []  # Lightning keeps an earlier fit's
        if self.lightning_module.trainer.training or self.zero_stage_3:
            super().init_deepspeed()
            self.engine = self.lightning_module.__dict__["_zero_engine"] = self.model
        else:
            self.model_to_device()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        # Lightning has divided by the accumulation count already.
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def teardown(self) -> None:
        self.model = module = self.lightning_module
        # Lightning would move the partitioned parameters to the CPU, where a later call can't use them.
        with overriding([(module, "cpu", lambda: module)] if self.zero_stage_3 else []):
            super().teardown()

    # The module fills these in, in the form that every strategy shares.
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        Strategy.save_checkpoint(self, *args, **kwargs)


def _await_input_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """DeepSpeed frees a block when its input has a gradient. If that needs none, it does so before backward has run."""
    if inputs and not inputs[0].requires_grad and any(parameter.requires_grad for parameter in block.parameters()):
        return (inputs[0].detach().requires_grad_(torch.is_grad_enabled()), *inputs[1:])
    return None


class ZeROBackend(Backend):
    strategy: ZeROStrategy
    flattens_parameters = True

    def __init__(self, strategy: ZeROStrategy) -> None:
        super().__init__(strategy)
        self.shards_weights = strategy.zero_stage_3
        self._hooks: list[RemovableHandle] = []

    @property
    def name(self) -> str:
        return f"deepspeed_stage_{self.strategy.config['zero_optimization']['stage']}"

    @property
    def offloads(self) -> bool:  # type: ignore[override]
        return bool(self.strategy.config["zero_optimization"].get("offload_optimizer"))

    @property
    def sharding(self) -> Sharding:
        return Sharding.zero(self.strategy.config["zero_optimization"]["stage"], self.shard_count, self.offloads)

    @property
    def _zero(self) -> Any:
        """DeepSpeed's optimizer, if this is a fit."""
        return self.strategy.optimizers[0] if self.strategy.optimizers else None

    def for_another_model(self) -> Backend:
        """DeepSpeed's hooks serve one model, so FSDP shards the other."""
        return FSDPBackend(self.strategy) if self.shards_weights else Backend(self.strategy)

    def own_part(self, whole: Tensor) -> Tensor:
        size = -(-whole.numel() // self.world_size)
        return whole.flatten()[self.rank * size :][:size]

    def shard_model(self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_own: bool) -> None:
        if not self.shards_weights:
            return
        import deepspeed
        from deepspeed.utils.z3_leaf_module import set_z3_leaf_module

        receive(network.buffers(), self.device)
        for unit in (*blocks, network):
            whole = [parameter for parameter in unit.parameters() if not partitions.is_partitioned(parameter)]
            parts = [self.own_part(parameter.data).clone() for parameter in whole if has_own]
            for parameter in whole:
                parameter.data = parameter.data.to(dtype)
            deepspeed.zero.Init(module=unit, config_dict_or_path=self.strategy.config)  # sends rank 0's values
            for parameter, part in zip(whole, parts, strict=False):
                partitions.working_shard(parameter).data[: len(part)] = part
        # As under FSDP: a block is gathered whole, whichever experts run, and the rest stays for the whole pass,
        # because ranks call the head different numbers of times.
        for block in blocks:
            set_z3_leaf_module(block, True)
            block.register_forward_pre_hook(_await_input_gradient)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        for parameter in network.parameters():
            if parameter not in in_blocks:
                deepspeed.zero.register_external_parameter(network, parameter)

    def _flat_shard(self, parameter: nn.Parameter) -> partitions.FlatShard:
        return partitions.flat_shard(parameter, self._zero, self.rank)

    def _is_whole(self, parameter: nn.Parameter) -> bool:
        return not self.shards_weights and (self._zero is None or not parameter.requires_grad)

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return partitions.whole_shape(parameter)

    def master(self, parameter: nn.Parameter) -> Tensor:
        if self._is_whole(parameter):
            return parameter.detach()
        shard = self._flat_shard(parameter)
        return torch.empty(0, device=self.device) if shard.flat is None else shard.of(shard.flat)

    def _view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        if self._is_whole(parameter):
            return whole
        shard = self._flat_shard(parameter)
        return whole.flatten()[shard.in_parameter :][: shard.size]

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        if self._is_whole(parameter):
            return shard
        whole = torch.zeros(self.shape(parameter), device=self.device)
        self.shard_of(parameter, whole).copy_(shard)
        torch.distributed.all_reduce(whole)
        return whole

    def masters_changed(self) -> None:
        zero = self._zero
        if not self.shards_weights:
            if zero is not None:
                zero.update_lp_params()
            return
        engine = self.strategy.engine
        for parameter in engine.module.parameters():
            if zero is not None and parameter.requires_grad:
                partitions.working_shard(parameter)[: len(self.master(parameter))] = self.master(parameter)
        engine.empty_partition_cache()  # small parameters stay gathered, with their old values

    def is_step_boundary(self) -> bool:
        return self.strategy.engine.is_gradient_accumulation_boundary()

    def extra_backward(self, loss: Tensor) -> None:
        engine = self.strategy.engine
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(loss, scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(None)

    @contextmanager
    def without_reduction(self, network: nn.Module) -> Iterator[None]:
        with without_backward_hooks(network):  # at stage 3, a block's gradients are reduced when backward leaves it
            yield
        if self.shards_weights:
            self.strategy.engine.empty_partition_cache()

    def add_to_gradients(self, parameters: Named, addition: Addition) -> None:
        """Each rank adds its shard before the ranks are averaged. Afterwards, offload has measured the norm already."""

        def add(name: str, parameter: nn.Parameter, gradient: Tensor) -> Tensor:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            self.shard_of(parameter, gradient).add_(
                addition(name, parameter).to(gradient.device), alpha=self.world_size
            )
            return gradient

        self._hooks = [parameter.register_hook(partial(add, name, parameter)) for name, parameter in parameters.items()]

    def check_gradients(self, parameters: Named) -> None:
        """DeepSpeed measures the gradient and skips the step itself."""
        while self._hooks:
            self._hooks.pop().remove()

    def clip(self, parameters: Named, limit: float, by_value: bool) -> None:
        """DeepSpeed clips by itself."""

    def gradient_norm(self) -> float:
        return math.nan if self._zero.overflow else float(self.strategy.engine.get_global_grad_norm())

    def optimizer_state(self, optimizer: Optimizer, parameters: Named) -> OptimizerState:
        states = self._zero.optimizer.state
        # All shards have taken the same steps, so any one shows the keys and the scalars.
        sample: dict[str, Any] = next((state for state in states.values() if state), {})

        def own(parameter: nn.Parameter, key: str, value: object) -> object:
            if not (isinstance(value, Tensor) and value.ndim):
                return self._own_state(parameter, value)
            shard = self._flat_shard(parameter)
            return Shard(parameter, value[:0] if shard.flat is None else shard.of(states[shard.flat][key]))

        return {name: {key: own(p, key, v) for key, v in sample.items()} for name, p in parameters.items() if sample}

    def load_optimizer_state(self, optimizer: Optimizer, parameters: Named, state: OptimizerState) -> None:
        zero = self._zero
        states = zero.optimizer.state
        states.clear()
        if not state:
            return
        sample = next(iter(state.values()))
        for flat in partitions.flat_masters(zero, self.shards_weights):
            for key, value in sample.items():
                if getattr(value, "ndim", 0):
                    states[flat][key] = torch.zeros_like(flat)
                else:
                    states[flat][key] = value.to(flat.device, copy=True) if isinstance(value, Tensor) else value
        for name, parameter in parameters.items():
            shard = self._flat_shard(parameter)
            for key, value in state.get(name, {}).items():
                if shard.flat is not None and isinstance(value, Tensor | StoredTensor) and value.ndim:
                    shard.of(states[shard.flat][key]).copy_(self.shard_of(parameter, value))
