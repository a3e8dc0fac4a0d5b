"""The Lightning module. It holds the options, and hands each of Lightning's hooks to the part that does the work."""

import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lit_ft import training as record
from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.batch import Batch, Prediction, Tensors
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import from_dict, is_placeholder, plain
from lit_ft.compute.head import cross_entropy
from lit_ft.compute.network import Network, Route, TermMaker
from lit_ft.compute.passes import default_budget, split_into_passes, weightless
from lit_ft.compute.routes import choose_route
from lit_ft.generation.generate import generation_settings
from lit_ft.generation.predictor import Answerer
from lit_ft.models import saving
from lit_ft.models.builder import Assembly, Built
from lit_ft.models.lora import LoRA
from lit_ft.models.source import Origin, Scratch, located
from lit_ft.models.structure import in_eval_mode
from lit_ft.modules import export, refusals
from lit_ft.modules.evaluation import Evaluation
from lit_ft.modules.step import Step, token_term
from lit_ft.optim.build import build_optimizer, find_recipe
from lit_ft.optim.groups import build_groups, describe_groups
from lit_ft.optim.in_backward import StepInBackward
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import Schedule, factor_by_step
from lit_ft.parallel import verbs_for
from lit_ft.processing.images import Vision


class CausalLM(LightningModule):
    """A causal language model, fine-tuned in full or with LoRA.

    Args:
        pretrained: A Hub id, a model folder, an adapter folder (whose adapter then trains on), or a model object.
            Without one, `config` describes a model that is trained from scratch.
        lora: Adapters. Without them, every weight is trained.
        quantize: Hold the frozen weights in 4 or 8 bits. Needs LoRA and bitsandbytes.
        freeze_layers: Freeze the embeddings and this many blocks nearest the input.
        freeze: Globs over the names of parameters to freeze.
        packing: Compute no padding, and shared prefixes once. `auto` does so wherever it is exact.
        optim: The optimizer, its groups and its schedule.
        generation: Arguments of transformers' `GenerationConfig`. The default is greedy, for 256 tokens at most.
        loss: A function from logits (tokens, vocabulary) and labels (tokens) to each token's loss.
        label_smoothing: Smoothing of the built-in cross-entropy. Validation loss is never smoothed.
        metrics: More scores for `test`, by name: torchmetrics that take lists of predictions and of targets.
        pass_tokens: A micro-batch with more tokens than this is computed in several passes, with the same gradient.
            The default is 2,048 on a CPU, or 1,024 in fp32, and 16,384 elsewhere.
        activation_checkpointing: Repeat each block's forward pass in backward, to save memory.
        tokenizer: A Hub id, a folder, an object, or `protein`. The default is the model's own.
        special_tokens: `pad_token`, `eos_token`, `bos_token`, `unk_token`, and a list under `extra`. New ones get
            embeddings, which are trained and saved.
        chat_template: A Jinja template, its file, or `builtin`, in place of the tokenizer's.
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
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        label_smoothing: float = 0.0,
        metrics: dict[str, Metric] | None = None,
        pass_tokens: int | None = None,
        activation_checkpointing: bool = False,
        tokenizer: Any = None,
        special_tokens: dict[str, str | list[str]] | None = None,
        chat_template: str | None = None,
        config: dict[str, Any] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        pretrained = options["pretrained"] = located(pretrained)
        if pretrained is None and "model_type" not in (config or {}):
            raise UsageError(
                "Name a model with model.pretrained: a Hub id or a folder. "
                "Or, to train one from scratch, give model.config a model_type."
            )
        if pretrained is None and (lora is not None or revision is not None):
            raise UsageError("A model from scratch has no pretrained weights. Remove model.lora and model.revision.")
        if not isinstance(packing, bool):
            check_choice("model.packing", packing, ["auto"])
        if quantize is not None:
            check_choice("model.quantize", quantize, ["nf4", "int8"])
        if not 0 <= label_smoothing < 1 or (label_smoothing and loss is not None):
            raise UsageError("model.label_smoothing must be from 0 to below 1, and is for the built-in loss only.")
        if pass_tokens is not None and pass_tokens < 1:
            raise UsageError(f"model.pass_tokens must be at least 1, not {pass_tokens}.")
        self._record_arguments(options)
        self.origin = (Scratch if pretrained is None else Origin)(
            pretrained, config or {}, revision, trust_remote_code, allow_pickle
        )
        lora = None if lora is None else from_dict(LoRA, lora, "model.lora")
        self.assembly = Assembly(self.origin, lora, quantize, freeze_layers, freeze or [], activation_checkpointing)
        self.optim = from_dict(Optim, optim, "model.optim")
        find_recipe(self.optim)
        self.packing, self.pass_tokens = packing, pass_tokens
        self.generation = generation_settings(generation)
        self.evaluation = Evaluation(metrics or {})
        if label_smoothing:
            loss = partial(F.cross_entropy, reduction="sum", label_smoothing=label_smoothing)
        self.loss_terms: dict[str, TermMaker] = {"loss": partial(token_term, loss or cross_entropy)}
        self.verbs = verbs_for(None)
        self.strict_loading = False
        self.default_tokenizer: str | None = None
        """What the data module suggests for a model that has none."""
        self._built: Built | None = None

    def _record_arguments(self, arguments: dict[str, Any]) -> None:
        self._arguments, self.options = arguments, plain(arguments)
        self._set_hparams(self.options)
        self._hparams_initial = dict(self.options)

    def changed(self, **arguments: Any) -> Self:
        """A new module with some other options."""
        return type(self)(**{**self._arguments, **arguments})

    def continued(self, export: Path | None) -> Self:
        """A new module with these options. It starts from one of this model's exports, or where this one started."""
        start = {} if export is None else {"pretrained": export, "revision": None, "tokenizer": None}
        if export is not None and self.origin.pretrained is None:
            start["config"] = None
        return self.changed(**start)

    # What the data module asks for, before any weights load

    @cached_property
    def _tokenizer_and_additions(self) -> tuple[Any, list[int]]:
        given, special_tokens, template = (
            self._arguments[name] for name in ("tokenizer", "special_tokens", "chat_template")
        )
        given = self.default_tokenizer if given is None and not self.origin.name else given
        return self.origin.tokenizer(given, special_tokens or {}, template)

    @property
    def image_processing(self) -> Vision | None:
        return None

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer_and_additions[0]

    @property
    def context_length(self) -> int | None:
        config = self.origin.config and self.origin.config.get_text_config()
        length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return length if length and length > 0 else None

    # Set-up

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """The earliest moment in `fit` and its siblings at which the module meets its trainer."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            record.install(trainer)

    def setup(self, stage: str) -> None:
        self.teardown(stage)  # Lightning leaves it out after an error or an interrupt
        self.verbs, has_adapter = verbs_for(self.trainer), self.assembly.has_adapter
        refusals.compute_dtype(self.trainer.precision)
        refusals.check_quantization(
            self.assembly.quantize, self.origin.quantized_by, has_adapter, self.verbs, stage == "fit"
        )
        if self.pass_tokens and (obstacle := refusals.obstacle_to_passes(self.optim, self.verbs)):
            raise UsageError(f"model.pass_tokens can't split a batch under {obstacle}. Lower data.batch_size instead.")
        if stage == "fit":
            refusals.check_optimizer(self.optim, has_adapter, self.trainer, self.verbs)
            endless = self.trainer.max_epochs == -1 and self.trainer.max_steps == -1
            factor_by_step(self.optim, self._lr, math.inf if endless else 1)

    def configure_model(self) -> None:
        dtype = refusals.compute_dtype(self._trainer.precision) if self._trainer else torch.float32
        self._built = self.assembly.build(*self._tokenizer_and_additions, dtype, self.verbs, self._built)
        self.network: Network = self._built.network
        self.answerer = Answerer(self.network, self.tokenizer, self.generation, self.context_length)

    @property
    def built(self) -> Built:
        if self._built is None:
            self.configure_model()
        assert self._built is not None
        return self._built

    @property
    def model(self) -> Any:
        """The transformers model, or peft's around it. This loads the weights if nothing has yet."""
        return self.built.adapter or self.built.network.model

    def trainable(self) -> dict[str, nn.Parameter]:
        """By the model's own names."""
        return {name: p for name, p in self.built.network.model.named_parameters() if p.requires_grad}

    def shapes(self) -> dict[str, torch.Size]:
        """Of the trainable parameters, whole."""
        return {name: self.verbs.shape(parameter) for name, parameter in self.trainable().items()}

    @property
    def _lr(self) -> float:
        return self.optim.lr if self.optim.lr is not None else 5e-4 if self.assembly.has_adapter else 5e-5

    def configure_optimizers(self) -> Any:
        optim, trainer = self.optim, self.trainer
        groups = build_groups(
            self.assembly.describe(self.built, self.verbs, self._lr), optim, self._lr, find_recipe(optim)[0].special
        )
        optimizer = build_optimizer(optim, groups, scales_loss=trainer.precision == "16-mixed")
        schedule = Schedule(optimizer, factor_by_step(optim, self._lr, trainer.estimated_stepping_batches))
        in_backward = StepInBackward(optimizer) if optim.steps_in_backward else None
        self.step = Step(self.network, self.verbs, self.trainable(), in_backward)
        log.info(describe_groups(groups, self.built.size, f"{optim.name}, in {trainer.precision} on {self.verbs.name}"))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def choose_route(self) -> None:
        """Settle how batches are computed. It needs the strategy to be set up."""
        if self.device.type == "cpu" and not (self.verbs.shards_weights or self.assembly.saves_memory):
            self.network.shortcuts.begin(self.network.model, self.network.compute_dtype, self.trainer.state.fn == "fit")
        if self.built.routed:
            return
        with self.evaluating(), self.trainer.precision_plugin.forward_context():
            # In a list, because ZeRO 3 looks into whatever a forward pass returns.
            [reason] = self.network(lambda network: [choose_route(network, self.packing is not False, self.device)])
        route = self.network.route = self.verbs.from_rank_zero(self.network.route)
        if self.packing is True and route is not Route.PACKED:
            raise UsageError(f"model.packing is true, but packing is not exact for this model: {reason}. Use auto.")
        log.info(f"Batches run {route.value}{f', because {reason}' if reason else ''}.")
        self.built.routed = True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with in_eval_mode(self.network), torch.no_grad(), self.verbs.outside_training(self.network):
            yield

    def on_fit_start(self) -> None:
        self.train()  # `from_pretrained` leaves a model in eval mode: no dropout, no checkpointing
        self.choose_route()

    def teardown(self, stage: str) -> None:
        if self._built is not None:
            self.network.shortcuts.end()

    def on_train_start(self) -> None:
        record.of(self.trainer).between_steps()

    # Training

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """`tokens` stay on the host. As a `UserDict`, they are not moved by DDP either."""
        rest = super().transfer_batch_to_device(
            {n: v for n, v in batch.items() if n != "tokens"}, device, dataloader_idx
        )
        return {**rest, "tokens": UserDict(batch["tokens"])} if "tokens" in batch else rest

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.step.seed(self.trainer.global_step, batch_idx)
        loss = self.step.loss(self.passes(batch["tokens"]), batch["step_tokens"], list(self.loss_terms.values()))
        # Lightning divides by this, and the step's token count has done so already.
        return loss * self.trainer.accumulate_grad_batches

    def passes(self, tokens: Tensors) -> list[Tensors]:
        if refusals.obstacle_to_passes(self.optim, self.verbs):
            return [tokens]
        budget = self.pass_tokens or default_budget(self.device, self.network.compute_dtype)
        passes = split_into_passes(tokens, budget, packed=self.network.route is Route.PACKED)
        return [weightless(tokens)] * (self.verbs.passes_for_all(len(passes)) - len(passes)) + passes

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.step.before_update(optimizer)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own would measure the norm again, and refuses a fused optimizer under bf16."""
        if gradient_clip_val:
            self.verbs.clip(self.step.trainable, gradient_clip_val, by_value=gradient_clip_algorithm == "value")

    def optimizer_zero_grad(self, *args: Any) -> None:
        """Lightning would do this after `training_step`, and lose the earlier passes."""

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if record.loop_of(self.trainer).is_between_steps:
            self.step.free_gradients()

    # Evaluation

    def _begin_evaluation(self) -> None:
        self.choose_route()
        self.evaluation.begin(self.device)

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        self._score(batch)
        return self._answer(batch) if self.evaluation.generates_in_validation else []

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        self._score(batch)
        return self._answer(batch)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[Prediction]:
        return self._answer(batch)

    def _score(self, batch: Batch) -> None:
        term = partial(token_term, cross_entropy)
        for tokens in self.passes(batch["tokens"]):
            with self.verbs.outside_training(self.network):
                scores = self.network(partial(Network.scores, tokens=tokens, makers=[term]))
            self.evaluation.add_scores(batch["set"], scores, batch["apart"])

    def _answer(self, batch: Batch) -> list[Prediction]:
        if "prompts" not in batch:
            return []
        predictions = self.answerer.answer(batch, self.verbs)
        self.evaluation.add_predictions(batch["set"], predictions)
        return predictions

    def on_validation_epoch_end(self) -> None:
        record.of(self.trainer).add_scores(self.evaluation.results("val"))

    def on_test_epoch_end(self) -> None:
        record.of(self.trainer).add_scores(self.evaluation.results("test"))

    # Checkpoints and the export. All ranks call these together.

    def identity(self) -> dict[str, Any]:
        """What must be the same for a checkpoint's weights to mean the same, under the names that a user knows."""
        lora = self.assembly.lora
        base = self.origin.fingerprint()  # an object that was made on the spot has none
        return {
            **({"model.pretrained": base} if base else {}),
            "model.revision": self.origin.base[1],
            "model.quantize": self.assembly.quantize,
            "model.lora": lora and {name: lora.peft_arguments()[name] for name in ("r", "lora_alpha", "use_rslora")},
        }

    def gather_weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds: the trained weights and the buffers, on the CPU of rank 0."""
        buffers = {name: buffer.cpu() for name, buffer in saving.persistent_buffers(self.built.network.model).items()}
        return {**self.verbs.gather(self.trainable()), **buffers}

    def load_weights(self, weights: dict[str, Tensor], origin: object) -> None:
        trainable, buffers = self.trainable(), saving.persistent_buffers(self.network.model)
        shapes = {**self.shapes(), **{n: b.shape for n, b in buffers.items()}}
        checkpoint_file.check_fits(origin, weights, shapes)
        self.verbs.load_weights(trainable, weights)
        for name, buffer in buffers.items():
            buffer.copy_(weights[name])

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes a checkpoint's weights too, which go by the model's own names."""
        is_own = all(name.startswith("network.") for name in state_dict)
        model = self.built.network.model
        return (super().load_state_dict if is_own else model.load_state_dict)(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" in checkpoint and self.trainer.optimizers:
            state = self.verbs.gather_optimizer_state(self.trainer.optimizers[0], self.trainable())
            checkpoint["optimizer_states"] = [state]
        options = {name: value for name, value in self.options.items() if not is_placeholder(value)}
        if options.get("chat_template"):  # its file may be gone when the checkpoint is opened
            options["chat_template"] = self.tokenizer.chat_template
        names = {"pretrained": self.origin.name or None, "tokenizer": self.tokenizer.name_or_path or None}
        if options.get("tokenizer") is None and not self.origin.name:
            options.pop("tokenizer", None)
        checkpoint["hyper_parameters"] = {**names, **options}  # objects are known by where they came from
        checkpoint[checkpoint_file.KEY] = record.of(self.trainer).describe(self)

    def model_writer(self, chat_template: str | None) -> Callable[[Path], None]:
        return export.gathered_writer(self, chat_template)

    @property
    def exports_merged(self) -> bool:
        """Whether it has an adapter that would be of no use apart from its base."""
        return False
