"""The Lightning module. It holds the options, and hands each of Lightning's hooks to the part that does the work."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_ft._compat.lightning.trainer import NotesCheckpointPath, trainer_of
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.batch import Batch, EvalBatch, Prediction
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import from_dict, listed, to_serializable
from lit_ft.compute.budget import MemoryOptions
from lit_ft.compute.engine import Engine
from lit_ft.data.own_loaders import for_own_loaders
from lit_ft.generation.generate import generation_settings
from lit_ft.generation.own_text import Author
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.lora import LoRA
from lit_ft.models.source import ModelSource, ScratchSource, resolve_path
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.modules import refusals
from lit_ft.modules.answering import Prompt, answer
from lit_ft.modules.evaluation import Evaluation
from lit_ft.modules.step import TrainingStep, changing_the_loss
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.supervised import Supervised
from lit_ft.optim.build import find_recipe
from lit_ft.optim.options import Optim
from lit_ft.parallel import backend_for
from lit_ft.processing.inputs import InputSpec
from lit_ft.training.attach import attach
from lit_ft.training.resume import complete_checkpoint


class CausalLM(NotesCheckpointPath):
    """A causal language model, fine-tuned in full or with LoRA.

    Args:
        pretrained: A Hub id, a model's or a run's folder, an adapter's (which then trains on), or a model object.
            Without one, `config` describes a model that is trained from scratch.
        lora: Adapters. Without them, every weight is trained.
        quantize: Hold the frozen weights in 4 or 8 bits. Needs LoRA and bitsandbytes.
        freeze_layers: Freeze the embeddings and this many blocks nearest the input.
        freeze: Globs over the names of parameters to freeze.
        packing: Compute no padding, and shared prefixes once. `auto` does so wherever it is exact.
        optim: The optimizer, its groups and its schedule.
        generation: Arguments of transformers' `GenerationConfig`. The default is greedy, for 256 tokens at most.
        objective: What is minimised: `DPO`, `ORPO`, `SimPO`, `KTO`, `Distill` or your own. The default is the
            cross-entropy of the trained tokens.
        loss: A function from logits (tokens, vocabulary) and labels (tokens) to each token's loss.
        label_smoothing: Smoothing of the built-in cross-entropy. Validation loss is never smoothed.
        metrics: More scores for `test`, by name: torchmetrics that take lists of predictions and of targets.
        pass_tokens: The most tokens that are computed at once. A larger micro-batch takes several passes, with the same
            gradient. The default is what fits the device's free memory.
        activation_checkpointing: Repeat the forward pass of all blocks, or of this many, in backward, to save memory.
            `auto` does so for as few as it takes to fit the longest example.
        activation_offload: Checkpoint the blocks, and keep their inputs in the host's memory. For long contexts.
        sequence_parallel: The number of ranks that share each training pass, for examples too long for one device.
        tokenizer: A Hub id, a folder, an object, or `protein`. The default is the model's own.
        special_tokens: `pad_token`, `eos_token`, `bos_token`, `unk_token`, and a list under `extra`. New ones get
            embeddings, which are trained and saved.
        chat_template: A Jinja template, its file, or `builtin`, in place of the tokenizer's.
        chat_template_kwargs: Values for the template's variables, such as `{enable_thinking: false}`. They become the
            defaults of the exported template. A row's own `chat_template_kwargs` win.
        config: Changes to the model's transformers config, such as `{attention_dropout: 0.1}`. From scratch, it is
            the whole config, with a `model_type`.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Run code that comes with the model.
        allow_pickle: Read weights that are not in safetensors files.
    """

    def __init__(
        self,
        pretrained: str | nn.Module | None = None,
        *,
        lora: LoRA | None = None,
        quantize: Literal["nf4", "int8"] | None = None,
        freeze_layers: int | None = None,
        freeze: list[str] | None = None,
        packing: Literal["auto"] | bool = "auto",
        optim: Optim = Optim(),  # noqa: B008 (never changed; a default object lets the CLI show its fields)
        generation: dict[str, Any] | None = None,
        objective: Objective | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        label_smoothing: float = 0.0,
        metrics: dict[str, Metric] | None = None,
        pass_tokens: int | None = None,
        activation_checkpointing: Literal["auto"] | bool | int = "auto",
        activation_offload: bool = False,
        sequence_parallel: int = 1,
        tokenizer: Any = None,
        special_tokens: dict[str, str | list[str]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        pretrained = options["pretrained"] = resolve_path(pretrained)
        if not isinstance(packing, bool):
            check_choice("model.packing", packing, ["auto"])
        if objective is not None and (loss is not None or label_smoothing):
            raise UsageError("model.loss and model.label_smoothing are for the default objective. Remove one or other.")
        self._keep_arguments(options)
        source = ScratchSource if pretrained is None else ModelSource
        self.builder = ModelBuilder(
            source(pretrained, config or {}, revision, trust_remote_code, allow_pickle),
            TokenizerOptions(tokenizer, special_tokens or {}, chat_template, chat_template_kwargs or {}),
            None if lora is None else from_dict(LoRA, lora, "model.lora"),
            quantize,
            freeze_layers,
            freeze or [],
        )
        self.optim = from_dict(Optim, optim, "model.optim")
        find_recipe(self.optim)
        self.objective = objective or Supervised(loss, label_smoothing)
        self.packing, self.pass_tokens, self.sequence_parallel = packing, pass_tokens, sequence_parallel
        self.memory = MemoryOptions(pass_tokens, activation_checkpointing, activation_offload)
        self.generation = generation_settings(generation)
        self.evaluation = Evaluation(self.objective, metrics or {}, self.generation)
        self.strict_loading = False
        self.last_fit_folder: Path | None = None
        self._engine: Engine | None = None

    def __init_subclass__(cls) -> None:
        """A subclass's callbacks join ours, and what it does to the loss holds for every pass."""
        if (own := cls.configure_callbacks) is not CausalLM.configure_callbacks:
            cls.configure_callbacks = wraps(own)(lambda self: [*listed(own(self)), *attach(self, for_own_loaders)])  # type: ignore
        if "training_step" in vars(cls):
            cls.training_step = changing_the_loss(cls.training_step)  # type: ignore[method-assign]

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.options = arguments, to_serializable(arguments)
        self.save_hyperparameters(self.options)

    def changed(self, **arguments: Any) -> Self:
        """A new module with some other options."""
        return type(self)(**{**self.arguments, **arguments})

    def set_optim(self, optim: Optim) -> None:
        self.optim = optim
        self._keep_arguments({**self.arguments, "optim": optim})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The transformers model's own forward pass."""
        return self.model(*args, **kwargs)

    def generate(
        self, prompts: Sequence[Prompt], batch_size: int = 16, raw_prompts: bool = False, **generation: Any
    ) -> list[str]:
        """The answers to strings, lists of messages or rows, each encoded as `predict` would.

        `raw_prompts` is the data's option of that name.
        Other keyword arguments, such as `max_new_tokens`, go before those of the module's `generation`.
        """
        settings = generation_settings({**self.generation, **generation})
        return [row.prediction for row in answer(self, prompts, settings, batch_size, raw_prompts)]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.builder.tokenizer

    @property
    def engine(self) -> Engine:
        """The loaded model. This loads the weights if nothing has yet."""
        if self._engine is None:
            self._engine = Engine(self.builder)
            self.network = self._engine.network
            if trainer_of(self) is None:  # as `module.cuda()` has asked
                self.network.to(self.device)
        return self._engine

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, or peft's around it."""
        return self.engine.loaded.adapter or self.engine.loaded.model

    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec:
        """What a data module needs. It may suggest a tokenizer for a model that has none."""
        builder = self.builder
        if builder.tokenizer_options.tokenizer is None and not builder.source.name:
            builder.tokenizer_options.tokenizer = default_tokenizer
        source = builder.source
        return InputSpec(
            builder.tokenizer,
            source.context_length,
            builder.vision,
            self.objective.rows,
            source.stop_ids,
            self.sequence_parallel,
            self.objective.columns,
        )

    @property
    def author(self) -> Author:
        """What writes the rows of the source `self`."""
        trainer = trainer_of(self)
        dtype = refusals.compute_dtype(trainer.precision) if trainer else torch.float32
        return Author(self.builder, dtype, backend_for(trainer), Path(trainer.default_root_dir) if trainer else None)

    def configure_callbacks(self) -> list[Callback]:
        return attach(self, for_own_loaders)

    def setup(self, stage: str) -> None:
        refusals.check(self, fitting=stage == "fit")

    def configure_model(self) -> None:
        trainer = trainer_of(self)
        dtype, backend = refusals.compute_dtype(trainer.precision) if trainer else torch.float32, backend_for(trainer)
        self.builder.template_tokens = getattr(getattr(trainer, "datamodule", None), "template_tokens", ())
        if self._engine is None:
            self._engine = Engine(self.builder, dtype, backend)
        else:
            self._engine.place(dtype, backend)
        self.network = self._engine.network  # a submodule, so that Lightning moves and wraps it
        for child in self.children() if backend.shards_weights else ():  # a subclass's own, which no strategy moves
            if child is not self.network:
                child.to(backend.device)
        self._engine.splits_batches = not refusals.obstacle_to_passes(self.optim, backend)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        self.step = TrainingStep(self.engine, self.objective, self.optim, self.trainer, self.sequence_parallel)
        return {"optimizer": self.step.optimizer, "lr_scheduler": {"scheduler": self.step.schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.step.loss(batch, self.trainer.global_step, batch_idx)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own would measure the norm again, and refuses a fused optimizer under bf16."""
        if gradient_clip_val:
            self.engine.backend.clip(self.step.trainable, gradient_clip_val, gradient_clip_algorithm == "value")

    def optimizer_zero_grad(self, *args: Any) -> None:
        """Lightning would do this after `training_step`, and lose the earlier passes."""

    def validation_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.evaluation.add(self.engine, batch, generate=self.evaluation.generates_in_validation)

    def test_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.evaluation.add(self.engine, batch, generate=True)

    def predict_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> list[Prediction]:
        return self.evaluation.add(self.engine, batch, generate=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        complete_checkpoint(self, checkpoint)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Takes a checkpoint that is a folder too."""
        if not (isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_dir()):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        saved = Checkpoint.open(Path(checkpoint_path))
        own = {name: value for name, value in kwargs.items() if name not in ("map_location", "strict", "weights_only")}
        module = cls(**{**saved.contents["hyper_parameters"], **own})
        module.engine.load_weights(saved.weights, saved.path)
        return module

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes a checkpoint's weights too, which go by the names that they have in the model."""
        model, is_own = self.engine.loaded.model, all(name.startswith("network.") for name in state_dict)
        return (super().load_state_dict if is_own else model.load_state_dict)(state_dict, *args, **kwargs)
