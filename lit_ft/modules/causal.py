"""The Lightning module for text. It holds the options, and hands each of Lightning's hooks to what does the work.

`spec` describes the model without reading its weights, and `engine` is the loaded model on its devices. A pass is one
forward and backward computation, and a micro-batch that is too large for memory takes several.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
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

from lit_ft._compat.lightning.trainer import trainer_of
from lit_ft.checkpoints.model_check import check_loaded_model
from lit_ft.common.batch import Batch, Encoded, EvalBatch, Prediction
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import as_list, from_dict, to_serializable
from lit_ft.compute.budget import MemoryOptions
from lit_ft.compute.engine import Engine
from lit_ft.data.preview import NoSamples
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.generate import generation_settings
from lit_ft.generation.sampler import answers_per_prompt
from lit_ft.generation.self_generated import SelfGenerator
from lit_ft.models.builder import find_untrained_tokens
from lit_ft.models.lora import LoRA
from lit_ft.models.source import ModelSource, ScratchSource, resolve_path
from lit_ft.models.spec import ModelSpec, Preprocessor, Purpose
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.modules import previewing, refusals, reloading
from lit_ft.modules.answering import Prompt, answer
from lit_ft.objectives.objective import Objective, RunData
from lit_ft.objectives.recover import Recover
from lit_ft.objectives.supervised import Supervised
from lit_ft.optim.build import find_optimizer_spec
from lit_ft.optim.options import Optim
from lit_ft.parallel import Backend, backend_for
from lit_ft.processing.inputs import InputSpec
from lit_ft.reporting.rewards import ShownGroup
from lit_ft.training.attach import attach
from lit_ft.training.evaluation import Evaluation
from lit_ft.training.lineage import Lineage
from lit_ft.training.module import TrainableModule
from lit_ft.training.resume import complete_checkpoint
from lit_ft.training.run import active_run
from lit_ft.training.step import TrainingStep, wrap_training_step

_LIGHTNING_LOAD_ARGUMENTS = ("map_location", "strict", "weights_only")


class CausalLM(TrainableModule):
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
        objective: What is minimised: `DPO`, `ORPO`, `SimPO`, `KTO`, `GRPO`, `Distill`, `Recover` or your own. The
            default is the cross-entropy of the trained tokens.
        loss: A function from logits (tokens, vocabulary) and labels (tokens) to each token's loss.
        label_smoothing: Smoothing of the built-in cross-entropy. Validation loss is never smoothed.
        metrics: More scores for `test`, by name: torchmetrics that take lists of predictions and of targets.
        pass_tokens: The most tokens that are computed at once. A larger micro-batch takes several passes, with the same
            gradient. The default is what fits the device's free memory.
        activation_checkpointing: Gradient checkpointing: recompute all blocks, or this many, in the backward pass to
            save memory. `auto` does so for as few as it takes to fit the longest example.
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
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        pretrained = arguments["pretrained"] = resolve_path(pretrained)
        if not isinstance(packing, bool):
            check_choice("model.packing", packing, ["auto"])
        if objective is not None and (loss is not None or label_smoothing):
            raise UsageError("model.loss and model.label_smoothing are for the default objective. Remove one or other.")
        self._keep_arguments(arguments)

        source_class = ScratchSource if pretrained is None else ModelSource
        source = source_class(pretrained, config or {}, revision, trust_remote_code, allow_pickle)
        tokenizer_options = TokenizerOptions(tokenizer, special_tokens or {}, chat_template, chat_template_kwargs or {})
        self.spec = ModelSpec(
            Preprocessor(source, tokenizer_options),
            lora=None if lora is None else from_dict(LoRA, lora, "model.lora"),
            quantize=quantize,
            freeze_layers=freeze_layers,
            freeze=freeze or (),
        )
        self.optim = from_dict(Optim, optim, "model.optim")
        find_optimizer_spec(self.optim)  # refuses an unknown optimizer or argument at once
        self.objective = objective or Supervised(loss, label_smoothing)
        self.packing = packing
        self.sequence_parallel = sequence_parallel
        self.memory = MemoryOptions(pass_tokens, activation_checkpointing, activation_offload)
        self.generation = generation_settings(generation)
        self.evaluation = Evaluation(self.objective, metrics or {}, self.generation)

        self.strict_loading = False  # checkpoints leave frozen weights out
        self.last_fit_folder = None
        self.lineage = Lineage()
        self._has_restored_objective = False
        self._restores_quantization = False
        self._purpose = Purpose.TRAIN
        self._engine: Engine | None = None

    def __init_subclass__(cls) -> None:
        """Wrap a subclass's hooks, so that its callbacks join ours and its changes to the loss hold for every pass."""
        subclass_callbacks = cls.configure_callbacks
        if subclass_callbacks is not CausalLM.configure_callbacks:

            @wraps(subclass_callbacks)
            def configure_callbacks(self: CausalLM) -> list[Callback]:
                callbacks: list[Callback] = as_list(subclass_callbacks(self))  # Lightning allows a single one, or None
                return callbacks + attach(self)

            cls.configure_callbacks = configure_callbacks  # type: ignore[method-assign]
        if "training_step" in vars(cls):
            cls.training_step = wrap_training_step(cls.training_step)  # type: ignore[method-assign]

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Store the constructor's arguments, both as they are and in the form that configs and checkpoints hold."""
        self.arguments = arguments
        self.options = to_serializable(arguments)
        self.save_hyperparameters(self.options)

    def changed(self, **arguments: object) -> Self:
        """Return a new, unloaded module that has these arguments in place of this one's."""
        return type(self)(**{**self.arguments, **arguments})

    def set_optim(self, optim: Optim) -> None:
        """Use other optimizer options from the next fit on."""
        self.optim = optim
        self._keep_arguments({**self.arguments, "optim": optim})

    def never_train(self, restore_quantization: bool = True) -> None:
        """Promise, before the weights load, that no fit will follow.

        A model without an adapter is then held in the compute dtype, and needs no fp32 master weights. An
        adapter gets the config that its base model had in training, and with `restore_quantization` its quantization.
        """
        self._restores_quantization = restore_quantization
        self.spec = reloading.with_trained_config(self.spec)
        if self.spec.has_files and not self.spec.has_adapter:
            self._purpose = Purpose.EVALUATE

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the transformers model's own forward pass."""
        return self.model(*args, **kwargs)

    def generate(
        self, prompts: Sequence[Prompt], batch_size: int = 16, raw_prompts: bool = False, **generation: Any
    ) -> list[Any]:
        """Return the model's answer to each prompt, which is encoded as `predict` would encode it.

        An answer is a string. With a `num_return_sequences` above 1, each prompt gets a list of them.

        Args:
            prompts: Strings, lists of messages, or rows in any format.
            batch_size: The most prompts that are answered at once.
            raw_prompts: Leave the chat template out, as `data.raw_prompts` does.
            **generation: Settings such as `max_new_tokens`, which override the module's `generation`.
        """
        settings = generation_settings({**self.generation, **generation})
        texts = [answered.prediction for answered in answer(self, prompts, settings, batch_size, raw_prompts)]
        samples = answers_per_prompt(settings)
        return texts if samples == 1 else [texts[start : start + samples] for start in range(0, len(texts), samples)]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer, with any special tokens and chat template that the options gave it."""
        return self.spec.tokenizer

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, or peft's wrapper around it."""
        return self.engine.loaded.adapter or self.engine.loaded.model

    @property
    def is_loaded(self) -> bool:
        """Whether the weights have been loaded."""
        return self._engine is not None

    @property
    def engine(self) -> Engine:
        """The loaded model. If no trainer has loaded the weights yet, reading this loads them in fp32."""
        if self._engine is None:
            self._engine = self._load(backend_for(None), torch.float32)
            if trainer_of(self) is None:  # `module.cuda()` may have been called before there were any weights
                self.network.to(self.device)
        return self._engine

    def _load(self, backend: Backend, compute_dtype: torch.dtype) -> Engine:
        """Return a new engine, whose network is made a submodule so that Lightning moves and wraps it."""
        spec = reloading.at_trained_commits(self.spec)
        engine = Engine.build(spec, backend, self._purpose, compute_dtype)
        if backend.rank == 0:
            reloading.warn_of_other_base(spec)
        self.network = engine.network
        self.spec = engine.spec
        return engine

    def unload(self) -> None:
        """Drop the weights, so that the next run loads them again as they were at the start."""
        self.objective.release()
        vars(self).pop("step", None)
        del self.network
        self._engine = None
        self.last_fit_folder = None
        self.lineage = Lineage()
        gc.collect()  # the modules have reference cycles, and the new weights are about to need their memory

    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec:
        """Return what a data module needs to know of the model.

        `default_tokenizer` is the data module's suggestion, which a model without a tokenizer takes and keeps.
        """
        self.spec = self.spec.with_default_tokenizer(default_tokenizer)
        run = active_run(trainer_of(self))
        return InputSpec(
            self.spec.tokenizer,
            self.spec.source.context_length,
            self.spec.vision,
            "prompts" if run is not None and run.rewards_predictions else self.objective.rows,
            self.spec.source.stop_ids,
            self.sequence_parallel,
            self.objective.columns,
        )

    def adapt_to_data(self, sets: Mapping[str, Sequence[SequenceSet]], is_streaming: bool) -> None:
        """Do nothing, since no part of a language model follows from its data."""

    def check_sets(self, sets: Sequence[SequenceSet], stage: str) -> None:
        """Do nothing, since a language model can score any kind of rows."""

    @property
    def self_generator(self) -> SelfGenerator:
        """The writer of rows for the data source named `self`, which stands for text from the starting model."""
        trainer = trainer_of(self)
        run_folder = Path(trainer.default_root_dir) if trainer else None
        if isinstance(self.objective, Recover):  # the starting model has lost what its text is to bring back
            [original] = self.objective.other_models(self.spec)
            return SelfGenerator(original, self._compute_dtype, backend_for(trainer), run_folder)

        run = active_run(trainer)
        starts_from_present_weights = run is not None and run.is_fit and run.resumed_from is None
        changed_model = self.engine if self.lineage.stages and starts_from_present_weights else None
        return SelfGenerator(self.spec, self._compute_dtype, backend_for(trainer), run_folder, changed_model)

    def sample_for_preview(self, data: RunData, prompt: Encoded, may_use_gpu: bool) -> ShownGroup | NoSamples | None:
        """Return the scored samples of a prompt, or why there are none, or None if the objective has no rewards."""
        return previewing.sample_group(self, data, prompt, may_use_gpu)

    @property
    def _compute_dtype(self) -> torch.dtype:
        """The dtype of the matmuls under the module's trainer, or fp32 without one."""
        trainer = trainer_of(self)
        return refusals.compute_dtype(trainer.precision) if trainer else torch.float32

    def configure_callbacks(self) -> list[Callback]:
        """Set the trainer up for a run, with the callbacks that resume, log, save and export it."""
        return attach(self)

    def setup(self, stage: str) -> None:
        """Refuse options that can't be honoured, before any weights load."""
        refusals.check(self, fitting=stage == "fit")
        if self._restores_quantization and not self.is_loaded:
            self.spec = reloading.with_trained_quantization(self.spec, backend_for(self.trainer))

    def configure_model(self) -> None:
        """Load the model for the trainer's strategy and precision, or move one that is loaded already."""
        backend = backend_for(trainer_of(self))
        self.spec = self._spec_for_run()
        if self._engine is None:
            self._engine = self._load(backend, self._compute_dtype)
        else:
            if not (self._engine.is_sharded or backend.shards_weights):
                self._warn_of_frozen_template_tokens()
            self._engine.move_to(backend, self._compute_dtype)

        if backend.shards_weights:  # such a strategy moves nothing but the network, and a subclass may add modules
            for child in self.children():
                if child is not self.network:
                    child.to(backend.device)

    def _spec_for_run(self) -> ModelSpec:
        """Return the model's spec with what the run knows about the chat template's tokens.

        The data says which of them occur, and a checkpoint says which of them pretraining never saw. An adapter trains
        the embeddings of those.
        """
        run = active_run(trainer_of(self))
        if run is None:
            return self.spec
        spec = replace(self.spec, template_tokens=run.data.template_tokens)
        return spec if run.untrained_tokens is None else replace(spec, untrained_tokens=run.untrained_tokens)

    def _warn_of_frozen_template_tokens(self) -> None:
        """Warn if the chat template has tokens that pretraining never saw, and the loaded adapter can't train them."""
        if not self.spec.untrained_tokens and find_untrained_tokens(self.spec, self.engine.loaded.model):
            log.warning(
                "The base model never learnt some of the template's tokens, and this adapter, which was made "
                "before the data was known, can't train them. Let `fit` load the model."
            )

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Build the fit's training step, and return its optimizer and learning rate schedule."""
        self.step = TrainingStep(self.engine, self.objective, self.optim, self.trainer, self.sequence_parallel)
        return {"optimizer": self.step.optimizer, "lr_scheduler": {"scheduler": self.step.schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the micro-batch's loss, weighted so that the optimizer step's gradient is that of one large batch."""
        return self.step.loss(batch, self.trainer.global_step, batch_idx)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradient by the norm that the step has measured already.

        Lightning's own clipping would measure it again, and refuses a fused optimizer under bf16.
        """
        if gradient_clip_val:
            self.engine.backend.clip(self.step.trainable, gradient_clip_val, gradient_clip_algorithm == "value")

    def optimizer_zero_grad(self, *args: object) -> None:
        """Leave the gradients alone, since the training step frees them after each update.

        Lightning calls this after `training_step`, which would lose the gradient of all passes but the last.
        """

    def validation_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Score a batch, and answer its prompts if a callback has asked for that."""
        return self.evaluation.add(self.engine, batch, generate=self.evaluation.generates_in_validation)

    def test_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Score a batch, and answer its prompts."""
        return self.evaluation.add(self.engine, batch, generate=True)

    def predict_step(self, batch: EvalBatch, batch_idx: int, dataloader_idx: int = 0) -> list[Prediction]:
        """Return the answers to a batch's prompts."""
        return self.evaluation.add(self.engine, batch, generate=True, all_samples=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Put the checkpoint into lit-ft's form, which opens under any strategy."""
        complete_checkpoint(self, checkpoint)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Build a module from a checkpoint as Lightning does, with the run's objective unless another is given.

        A sharded checkpoint, which is a folder, works too.
        """
        checkpoint = reloading.open_checkpoint(checkpoint_path)
        if checkpoint is None:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

        with reloading.loading_checkpoint(checkpoint):
            if checkpoint.path.is_dir():
                overrides = {name: value for name, value in kwargs.items() if name not in _LIGHTNING_LOAD_ARGUMENTS}
                module = cls(**{**checkpoint.contents["hyper_parameters"], **overrides})
                module.engine.load_weights(checkpoint.weights, checkpoint.path)
            else:
                module = super().load_from_checkpoint(checkpoint.path, *args, **kwargs)
        check_loaded_model(checkpoint, module.spec, names_base=bool(kwargs.keys() & {"pretrained", "revision"}))
        module.lineage.move_to(checkpoint.record)

        names_a_loss = "objective" in kwargs or any(module.arguments[name] for name in reloading.LOSS_OPTIONS)
        if not names_a_loss and (objective := reloading.recorded_objective(checkpoint)):
            module._set_objective(objective)
            module._has_restored_objective = True
        return module

    def drop_restored_objective(self) -> bool:
        """Go back to the default objective if the present one came from a checkpoint, and return whether it did.

        A data module calls this if its rows don't suit the objective, which the user has then not asked for.
        """
        if not self._has_restored_objective:
            return False
        log.info(f"The checkpoint's {type(self.objective).__name__} doesn't take these rows, and is left out.")
        self._has_restored_objective = False
        self._set_objective(None)
        return True

    def _set_objective(self, objective: Objective | None) -> None:
        self.objective = objective or Supervised()
        self.evaluation = Evaluation(self.objective, self.arguments["metrics"] or {}, self.generation)
        self._keep_arguments({**self.arguments, "objective": objective})

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load this module's own state dict, or a checkpoint's, whose names are those of the transformers model."""
        model = self.engine.loaded.model  # this loads the network, without which the module has no parameters
        self.lineage.note_state_dict(state_dict)
        if all(name.startswith("network.") for name in state_dict):
            return super().load_state_dict(state_dict, *args, **kwargs)
        return model.load_state_dict(state_dict, *args, **kwargs)
