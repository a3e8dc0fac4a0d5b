"""The Lightning module for classifiers and reward models: a model with a small head in place of its vocabulary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NoReturn, cast

from torch import nn

from lit_ft._compat.lightning.trainer import trainer_of
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.encoding.labels import read_label
from lit_ft.data.sets import SequenceSet
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.classifier.source import ClassifierSource
from lit_ft.models.spec import Preprocessor
from lit_ft.modules import head_choice
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.head_choice import HeadOptions
from lit_ft.objectives.scores import Classification, PairwiseReward
from lit_ft.processing.inputs import InputSpec, ScoredInputs
from lit_ft.training.run import active_run
from lit_ft.training.score_evaluation import ScoreEvaluation

_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
_OPTIONS_OF_GENERATION = ("objective", "loss", "generation", "metrics")
_UNDECIDED_HEAD = ScoreHead("single_label_classification", ())


class SequenceClassifier(CausalLM):
    """A classifier or a regressor on rows with a `label`, and a reward model on preference pairs.

    It takes the options of `CausalLM`, apart from `objective`, `loss`, `generation` and `metrics`.

    Args:
        pretrained: A causal model, an encoder such as DistilBERT, or a classifier, given as for `CausalLM`.
        labels: The classes, in order. A label that is a whole number then stands for one of them. By default they
            are those that the model has, and those of the training data.
        problem_type: What a label is. By default a list is several classes, numbers with fractions are values, and
            anything else is one class.
        margin: How far a chosen answer's reward should lead the rejected one's. A row's own `margin` wins.
        center_rewards_coefficient: The weight of `(chosen + rejected)²` in the loss, which keeps rewards around zero.
    """

    def __init__(
        self,
        pretrained: str | nn.Module | None = None,
        *,
        labels: list[str] | None = None,
        problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None,
        margin: float = 0.0,
        center_rewards_coefficient: float = 0.0,
        **options: Any,
    ) -> None:
        if pretrained is None:
            raise UsageError("SequenceClassifier needs model.pretrained: a Hub id or a folder.")
        super().__init__(pretrained, **options)
        self._keep_arguments(
            {
                **self.arguments,
                "labels": labels,
                "problem_type": problem_type,
                "margin": margin,
                "center_rewards_coefficient": center_rewards_coefficient,
            }
        )
        names = [read_label(label) for label in labels or ()]
        self._head_options = HeadOptions(tuple(map(str, names)), problem_type)
        self._check_options(names)

        text = self.spec.source
        source = ClassifierSource(
            text.pretrained, text.overrides, text.revision, text.trust_remote_code, text.allow_pickle
        )
        self.spec = replace(self.spec, preprocessor=Preprocessor(source, self.spec.preprocessor.options))
        self._use_head(self._head_options.applied_to(None))

    def _check_options(self, label_names: Sequence[object]) -> None:
        """Refuse options that are out of range, or that only a model which generates can honour."""
        arguments = self.arguments
        for name in _OPTIONS_OF_GENERATION:
            if arguments[name]:
                raise UsageError(f"A classifier generates nothing, and its rows decide its loss. Remove model.{name}.")
        for key in ("num_labels", "id2label", "label2id", "problem_type", "pad_token_id", "output_router_logits"):
            if (arguments["config"] or {}).get(key) not in (None, False):
                raise UsageError(f"A classifier sets model.config.{key} itself. Remove it, and see model.labels.")

        if arguments["problem_type"] is not None:
            check_choice("model.problem_type", arguments["problem_type"], _PROBLEM_TYPES)
        if not all(isinstance(name, str) for name in label_names) or len(set(label_names)) < len(label_names):
            raise UsageError("model.labels must be a list of different names.")
        if label_names and arguments["problem_type"] == "regression":
            raise UsageError("A regressor has no classes. Remove model.labels.")
        if not (math.isfinite(arguments["margin"]) and 0 <= arguments["center_rewards_coefficient"] < math.inf):
            raise UsageError("model.margin must be a number, and model.center_rewards_coefficient at least 0.")

        model = arguments["pretrained"]
        if isinstance(model, nn.Module) and not any(
            "SequenceClassification" in type(layer).__name__ for layer in model.modules()
        ):
            raise UsageError("A model object must be a *ForSequenceClassification. Give any other by name or folder.")

    def _use_head(self, head: ScoreHead | None) -> None:
        """Have the model get this head as it loads, and be trained and scored accordingly."""
        self.spec = replace(self.spec, score_head=head)
        head = head or _UNDECIDED_HEAD
        arguments = self.arguments
        if head.problem == "reward":
            self.objective = PairwiseReward(arguments["margin"], arguments["center_rewards_coefficient"])
        else:
            self.objective = Classification(head, arguments["label_smoothing"])
        self.evaluation = ScoreEvaluation(self.objective, head)

    @property
    def _source(self) -> ClassifierSource:
        return cast(ClassifierSource, self.spec.source)

    @property
    def _present_head(self) -> ScoreHead | None:
        """The head that has been trained: the run's checkpoint's, the loaded model's, or that of the model's files."""
        run = active_run(trainer_of(self))
        if run is not None and run.score_head is not None:
            return ScoreHead.from_stored(run.score_head)
        return self.engine.spec.score_head if self.is_loaded else self._source.stored_head

    @property
    def _is_training(self) -> bool:
        """Whether the data that is being read is trained on, in a fit or in its preview."""
        run = active_run(trainer_of(self))
        return run is None or run.is_fit

    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec:
        """Return what a data module needs to know of the model."""
        spec = super().input_spec(default_tokenizer)
        if self._source.is_encoder and spec.context_length:  # RoBERTa's config counts two positions that it never uses
            spec.context_length = min(spec.context_length, self.tokenizer.model_max_length)
        head = self._head_options.applied_to(self._present_head)
        is_reward_model = head is not None and head.problem == "reward"
        return replace(spec, scored=ScoredInputs(self._head_options.labels, is_reward_model))

    def adapt_to_data(self, sets: Mapping[str, Sequence[SequenceSet]], is_streaming: bool) -> None:
        """Choose the head that the sets of each stage need, and refuse any set that it can't score."""
        options, present = self._head_options, self._present_head
        trained_sets = [*sets.get("train", ()), *sets.get("replay", ())] if self._is_training else []
        if trained_sets:
            head = head_choice.head_to_train(options, present, trained_sets)
            self._check_training_options(head, is_streaming)
            log.info(head_choice.describe_head(head, present, trained_sets))
        else:
            head = self._head_to_score(present, [data for stage in ("val", "test") for data in sets.get(stage, ())])

        self._use_head(head)
        for stage, stage_sets in sets.items():
            self.check_sets(stage_sets, stage)

    def check_sets(self, sets: Sequence[SequenceSet], stage: str) -> None:
        """Refuse sets that the head can't score, and name their labels that it lacks."""
        assert self.spec.score_head is not None
        for data in sets:
            head_choice.check_set(self.spec.score_head, data, stage)

    def _check_training_options(self, head: ScoreHead, is_streaming: bool) -> None:
        """Refuse the options that this head's loss has no use for."""
        arguments = self.arguments
        if is_streaming and not (head.is_scalar or arguments["labels"]):
            raise UsageError("The classes of streamed rows are not known beforehand. List them in model.labels.")
        if arguments["label_smoothing"] and head.problem != "single_label_classification":
            raise UsageError("model.label_smoothing is for rows of one class each. Remove it.")
        if head.problem != "reward" and (arguments["margin"] or arguments["center_rewards_coefficient"]):
            raise UsageError("model.margin and model.center_rewards_coefficient are for pairs. Remove them.")

    def _head_to_score(self, present: ScoreHead | None, labelled_sets: Sequence[SequenceSet]) -> ScoreHead:
        """Return the head of a run that trains nothing. A model without one scores as a fit's starting model does."""
        head = self._head_options.applied_to(present)
        if head is not None and None not in head.sources_in(present):
            return head
        if not labelled_sets:
            raise UsageError(
                f"{self._source.name} has no trained head for these outputs. Fit it first, or name a trained run."
            )
        log.warning(f"{self._source.name} has no trained head for these outputs, so its scores are those of a guess.")
        return head or head_choice.head_to_train(self._head_options, None, labelled_sets)

    def configure_model(self) -> None:
        """Load the model with the head that the data has decided, or give that head to a model that is loaded."""
        head = self.spec.score_head
        if self.is_loaded and head is not None:
            self.engine.change_score_head(head)
        super().configure_model()

    def generate(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse to generate, since the model has no vocabulary to write with."""
        raise UsageError("A classifier generates nothing. `trainer.predict` gives each row's label.")

    @property
    def self_generator(self) -> NoReturn:
        """A classifier can't write the data source `self`."""
        raise UsageError("A classifier generates nothing, so `self` is no data for it. Name a file.")
