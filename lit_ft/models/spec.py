"""The description of a model to load. It is made from the user's options, reads no weights, and never changes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self

from transformers import PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.commits import Commits
from lit_ft.models.lora import LoRA
from lit_ft.models.source import ModelSource
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.processing.images import Vision


class Purpose(Enum):
    """What a model is loaded for, which decides the dtype of its weights and who puts it on its device."""

    TRAIN = auto()
    """A trainer runs it and may update it, so its trainable weights are held in fp32."""
    EVALUATE = auto()
    """A trainer runs it and never updates it, so all its weights are held in the compute dtype."""
    ASSIST = auto()
    """It is frozen and runs outside any trainer, such as a teacher, or a copy that generates training data."""
    EXPORT = auto()
    """It is never run, so its matrices stay in their files until they are written out."""

    @property
    def is_frozen(self) -> bool:
        """Whether no weight of the model needs a gradient."""
        return self in (Purpose.EVALUATE, Purpose.ASSIST)


@dataclass(frozen=True)
class Preprocessor:
    """A model's tokenizer and image processor, which are loaded on first use.

    Loading adds the user's tokens to the tokenizer, which may be the user's own object. So it must happen only once,
    and all specs that derive from one another share one `Preprocessor`.
    """

    source: ModelSource
    options: TokenizerOptions

    @cached_property
    def _tokenizer_and_added_tokens(self) -> tuple[PreTrainedTokenizerBase, list[int]]:
        return self.source.tokenizer(self.options)

    @cached_property
    def vision(self) -> Vision | None:
        """The image processor and the token that holds an image's place in the text, or None for a text model."""
        tokenizer, _ = self._tokenizer_and_added_tokens
        return self.source.vision(tokenizer)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer, with the user's special tokens and chat template."""
        tokenizer, _ = self._tokenizer_and_added_tokens
        return self.vision.processor.tokenizer if self.vision else tokenizer

    @property
    def added_tokens(self) -> list[int]:
        """The ids of the tokens that `model.special_tokens` added to the vocabulary."""
        _, added_tokens = self._tokenizer_and_added_tokens
        return added_tokens

    def with_source(self, source: ModelSource) -> Self:
        """Return the preprocessor of another source. A user's own tokenizer is not adapted a second time."""
        preprocessor = replace(self, source=source)
        if not isinstance(self.options.tokenizer, str | None):
            vars(preprocessor).update(vars(self), source=source)
        return preprocessor


@dataclass(frozen=True)
class ModelSpec:
    """Which model to load, and how to adapt, quantize and freeze it. `Engine.build` loads it."""

    preprocessor: Preprocessor
    lora: LoRA | None = None
    quantize: str | None = None
    freeze_layers: int | None = None
    freeze: Sequence[str] = ()
    """Globs over the names of parameters to freeze."""
    template_tokens: Sequence[int] = ()
    """The ids of the chat template's markup tokens, such as `<|im_end|>`, that occur in the training data."""
    untrained_tokens: list[int] | None = None
    """The template tokens that pretraining never saw, whose embeddings a new adapter trains.

    If it is None, they are found as the weights load.
    """
    teacher_commits: Commits = field(default_factory=dict)
    """The commits on the Hub at which the objective reads its other models, if a checkpoint has recorded any."""
    nonce: str = field(default_factory=secrets.token_hex, repr=False)
    """A random cache key for the text that a model object generates. Unlike files, an object can't be identified."""
    score_head: ScoreHead | None = None
    """A classifier's outputs, once the data or a checkpoint has decided them. Without them, it keeps its own."""

    def __post_init__(self) -> None:
        is_from_scratch = self.source.pretrained is None
        if is_from_scratch and (self.lora is not None or self.source.revision is not None):
            raise UsageError("A model from scratch has no pretrained weights. Remove model.lora and model.revision.")
        if self.quantize is not None:
            check_choice("model.quantize", self.quantize, ["nf4", "int8"])
        if self.freeze_layers is not None and self.freeze_layers < 0:
            raise UsageError(f"model.freeze_layers can't be negative, and is {self.freeze_layers}.")

    @property
    def source(self) -> ModelSource:
        """Where the config and the weights come from."""
        return self.preprocessor.source

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer, with the user's special tokens and chat template."""
        return self.preprocessor.tokenizer

    @property
    def vision(self) -> Vision | None:
        """The image processor and the token that holds an image's place in the text, or None for a text model."""
        return self.preprocessor.vision

    @property
    def generates(self) -> bool:
        """Whether the model writes text, as all but classifiers do."""
        return self.source.generates

    @property
    def has_adapter(self) -> bool:
        """Whether the loaded model has a LoRA adapter, be it a new one or one that came with the source."""
        return self.lora is not None or self.source.has_adapter

    @property
    def has_files(self) -> bool:
        """Whether the weights come from a folder or the Hub, and not from an object or a random initialization."""
        return isinstance(self.source.pretrained, str)

    @property
    def exports_merged(self) -> bool:
        """Whether an export must have the adapter added into the base's weights, and can't be the adapter alone.

        That never holds for a text model. It does for one that was joined to an image encoder here, which exists
        nowhere else for an adapter to be loaded onto.
        """
        return False

    @property
    def is_chat_model(self) -> bool:
        """Whether the model came with a chat template.

        A template that the user gives to a base model doesn't count, because the model has yet to learn it.
        """
        return bool(self.tokenizer.chat_template) and self.preprocessor.options.chat_template is None

    def with_default_tokenizer(self, name: str | None) -> Self:
        """Return a spec that uses this tokenizer, unless the user or the model's source names one already.

        A data module suggests it, as `ProteinData` does for a model from scratch.
        """
        options = self.preprocessor.options
        if name is None or options.tokenizer is not None or self.source.name:
            return self
        return replace(self, preprocessor=Preprocessor(self.source, replace(options, tokenizer=name)))

    def with_source(self, source: ModelSource) -> Self:
        """Return a spec that reads its model from another source."""
        return replace(self, preprocessor=self.preprocessor.with_source(source))

    def at_commits(self, commits: Commits) -> Self:
        """Return a spec that reads the Hub at the commits that a run has recorded, or this spec if it does already."""
        source = self.source
        if not commits or all(commits.get(key, commit) == commit for key, commit in source.commits.items()):
            return self
        return self.with_source(replace(source, pinned_commits={**source.pinned_commits, **commits}))

    def starting_model(self) -> Self:
        """Return the spec of the model as its source has it, without what is added or frozen for training.

        This is the model that is loaded to write self-generated training data.
        """
        return replace(self, lora=None, freeze_layers=None, freeze=(), untrained_tokens=[])

    def identity(self) -> dict[str, object]:
        """Return the options that must match for a checkpoint's weights to belong to this model, by option name.

        A resumed run compares them with those that its checkpoint recorded.
        """
        identity: dict[str, object] = {}
        if fingerprint := self.source.fingerprint():  # a model object that was made in memory has none
            identity["model.pretrained"] = fingerprint
        _, identity["model.revision"] = self.source.base
        identity["model.quantize"] = self.quantize
        identity["model.lora"] = None
        if self.lora is not None:
            arguments = self.lora.peft_arguments()
            identity["model.lora"] = {name: arguments[name] for name in ("r", "lora_alpha", "use_rslora")}
        if self.score_head is not None:
            identity["model.problem_type"] = self.score_head.problem
            identity["model.labels"] = list(self.score_head.labels)
        return identity
