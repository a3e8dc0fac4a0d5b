"""Lightning's DeepSpeed strategy with lit-ft's corrections, and the checks of a DeepSpeed config."""

import json
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Optimizer

from lit_ft._compat.lightning.strategies import OpenDeepSpeed
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.overrides import overriding
from lit_ft.parallel.one_file import SavesOneFile
from lit_ft.parallel.sharding import Sharding

# Keys of a DeepSpeed config that would change the result, and the option that does their job.
_OPTION_FOR_KEY = {
    "optimizer": "model.optim",
    "scheduler": "model.optim.schedule",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "train_batch_size": "data.batch_size",
}
_LOSSY_KEYS = ("zero_quantized_weights", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zenflow")

# Limits for a run on the CPU, in numbers of weights.
_CPU_BUCKET_SIZE = 5_000_000
_CPU_GATHERED_WEIGHTS = 10_000_000


class ZeROStrategy(SavesOneFile, OpenDeepSpeed):
    """Lightning's DeepSpeed strategy, made to run on a CPU too and to leave sharding, loading and saving to lit-ft."""

    config: dict[str, Any]
    engine: Any = None
    """DeepSpeed's engine. There is none outside a fit, except at stage 3."""

    def check_config(self, trainer: Trainer) -> None:
        """Refuse a DeepSpeed config or trainer options that lit-ft doesn't support.

        Those would train differently from one process, or keep state in a form that lit-ft's checkpoints can't read.
        """
        if '"auto"' in json.dumps(self.config):
            raise UsageError(
                "The DeepSpeed config has values of 'auto', which only transformers' Trainer fills in. Remove them."
            )
        if not self.is_config_final:  # once it is final, Lightning itself has written some of these keys
            for key, option in _OPTION_FOR_KEY.items():
                if key in self.config:
                    raise UsageError(f"The DeepSpeed config sets {key!r}. Remove that, and use {option}.")
        self._check_zero_section()
        Sharding.zero(self.stage, self.world_size).check_trainer(trainer.precision, trainer.gradient_clip_algorithm)
        self._check_precision(trainer)
        self._check_clipping(trainer)

    def _check_zero_section(self) -> None:
        """Refuse a `zero_optimization` section without a stage, with a lossy option, or with offload to NVMe."""
        zero = self.config.get("zero_optimization") or {}
        if zero.get("stage") not in (1, 2, 3):
            raise UsageError("The DeepSpeed config has no ZeRO stage from 1 to 3. Set one, or use strategy ddp.")
        for key in _LOSSY_KEYS:
            if zero.get(key):
                raise UsageError(f"The DeepSpeed config sets {key!r}, which changes the result. Remove it.")
        for key in ("offload_optimizer", "offload_param"):
            if (zero.get(key) or {}).get("device") == "nvme":
                raise UsageError("Checkpoints can't read state that is offloaded to NVMe. Offload to 'cpu'.")

    def _check_precision(self, trainer: Trainer) -> None:
        """Refuse a precision that only the DeepSpeed config sets, and ZeRO 1 with bf16 summed in fp32."""
        is_bf16 = trainer.precision == "bf16-mixed"
        sums_in_fp32 = (self.config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
        if is_bf16 and sums_in_fp32 and self.stage == 1:
            raise UsageError(
                "Checkpoints can't read ZeRO 1 with a grad_accum_dtype of fp32. Use stage 2, or remove that."
            )

        for key in ("fp16", "bf16", "torch_autocast"):
            is_enabled = (self.config.get(key) or {}).get("enabled")
            agrees_with_trainer = key == "bf16" and is_bf16
            if is_enabled and not agrees_with_trainer:
                raise UsageError(f"The DeepSpeed config enables {key!r}. Remove that, and use trainer.precision.")

    def _check_clipping(self, trainer: Trainer) -> None:
        """Refuse two different limits in the trainer and the DeepSpeed config."""
        limit = trainer.gradient_clip_val
        if limit and self.config.get("gradient_clipping", limit) != limit:
            raise UsageError("The DeepSpeed config's gradient_clipping differs from the Trainer's. Remove one.")

    @property
    def stage(self) -> int:
        """The ZeRO stage, from 1 to 3."""
        return self.config["zero_optimization"]["stage"]

    @property
    def root_device(self) -> torch.device:
        """This rank's device. A CPU has an index too, because DeepSpeed reads it."""
        device = super().root_device
        return torch.device("cpu", 0) if device.type == "cpu" else device

    def setup_environment(self) -> None:
        """Set up the process group, without Lightning's refusal of any device but a GPU."""
        from deepspeed.accelerator import get_accelerator

        if get_accelerator().device_name() != self.root_device.type:
            raise UsageError(f"DeepSpeed has chosen another device. Set DS_ACCELERATOR={self.root_device.type}.")
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        """Set up the process group as Lightning does, or on a CPU make a gloo group and hand it to DeepSpeed."""
        if self.root_device.type != "cpu":
            super().setup_distributed()
            return
        import deepspeed

        DDPStrategy.setup_distributed(self)
        self.export_ranks()
        deepspeed.init_distributed("gloo")

    def format_config(self) -> None:
        """Complete the DeepSpeed config with the trainer's options, and with the settings that lit-ft needs."""
        self.config["train_micro_batch_size_per_gpu"] = 1  # used for DeepSpeed's throughput figures only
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
            accumulation_dtype = "bf16" if self.stage == 1 else "fp32"
            self.config.setdefault("data_types", {}).setdefault("grad_accum_dtype", accumulation_dtype)
        if self.root_device.type == "cpu":
            self._shrink_buffers()

    def _shrink_buffers(self) -> None:
        """Limit ZeRO's communication buffers and gathered weights, for a run on the CPU.

        The defaults take gigabytes to hide a network's latency, which on a CPU costs more than sharding saves.
        """
        zero = self.config["zero_optimization"]
        for key in ("reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size"):
            zero[key] = min(zero.get(key, math.inf), _CPU_BUCKET_SIZE)
        for key in ("stage3_max_live_parameters", "stage3_max_reuse_distance"):
            zero.setdefault(key, _CPU_GATHERED_WEIGHTS)

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Finalize the config, and return a context that doesn't partition the modules that are built in it.

        `ZeROBackend.shard_model` partitions them, after LoRA has been added and seeded as on one device.
        """
        self.finalize_config()
        return nullcontext()

    def init_deepspeed(self) -> None:
        """Build DeepSpeed's engine if this call needs one, in place of any that an earlier call left on the module.

        A call is one of `fit`, `validate`, `test` or `predict`. Only `fit` needs an engine, except at stage 3.
        """
        module = self.lightning_module
        assert module is not None
        previous_engine = vars(module).pop("_zero_engine", None)
        if previous_engine is not None:
            previous_engine.destroy()  # its hooks are still on the modules
        self.engine = None
        self.optimizers = []  # Lightning keeps those of an earlier fit

        if module.trainer.training or self.zero_stage_3:
            super().init_deepspeed()
            self.engine = self.model
            vars(module)["_zero_engine"] = self.engine  # through `vars`, so that it doesn't become a submodule
        else:
            self.model_to_device()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        """Run backward without dividing the loss by the accumulation count, which Lightning has done already."""
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def teardown(self) -> None:
        """End the trainer's call, and at stage 3 leave the module on its device.

        Lightning would move the partitioned parameters to the CPU, where a later call can't use them.
        """
        module = self.lightning_module
        self.model = module
        with overriding([(module, "cpu", lambda: module)] if self.zero_stage_3 else []):
            super().teardown()
