"""Preference losses. Each is a mean over the pairs, or the rows, of the whole step.

An objective returns *terms* such as `(losses, "pairs")`. The values are later summed, and divided by the count of that
name over the whole optimizer step. `output.lengths` and `output.sequence_log_probs` cover only the trained tokens of
each sequence, which are its answer.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import Batch, Group, upload
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.kto_baseline import estimate_baseline
from lit_ft.objectives.objective import Objective, RunData, Term, Terms
from lit_ft.objectives.reference import Reference
from lit_ft.objectives.step_context import StepContext

# Rewards closer than this are a tie. At the start all are 0 but for rounding, which depends on how a step is divided.
_TIE = 1e-4
# A mean log-probability is held below this, so that its odds stay finite.
_MAX_MEAN_LOG_PROB = -1e-7


class Preference(Objective):
    """The base class of preference losses, which train without dropout and at a low learning rate."""

    rows: Literal["examples", "pairs", "verdicts", "prompts"] = "pairs"
    dropout = False
    default_lrs = (5e-5, 1e-6)

    def __init__(self, beta: float) -> None:
        if not beta > 0:
            raise UsageError(f"{type(self).__name__}.beta must be above 0, not {beta}.")
        self.beta = beta


class WithReference(Preference):
    """The base class of preference losses that compare the model with its starting weights: the reference."""

    precompute = False
    reference: Reference | None = None

    @property
    def weight_copies(self) -> int:
        """How many copies of the trained weights the objective keeps, for the estimate of memory."""
        return 0 if self.precompute else 1

    @property
    def compares_with_start(self) -> bool:
        """Rewards are log-ratios against the starting model, so this is true."""
        return True

    def check_data(self, data: RunData) -> None:
        """Refuse to precompute the reference for streaming data."""
        if self.precompute and data.streaming:
            raise UsageError("A stream can't be read ahead. Set model.objective.precompute=false.")

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Take the model's present weights as the reference, unless this run evaluates or resumes an earlier fit."""
        if not is_new_fit and self.reference is not None and self.reference.engine is engine:
            return
        self.reference = Reference(engine, data.all_batches(self.rows) if self.precompute else None)

    def release(self) -> None:
        """Drop the reference, and with it the model that it was taken from."""
        self.reference = None

    def log_ratios(self, output: ModelOutput, batch: Batch) -> Tensor:
        """Return each sequence's log-probability under the model less that under the reference, (sequences,)."""
        assert self.reference is not None
        reference_log_probs = self.reference(batch)  # first, while the model's activations take no room
        return output.sequence_log_probs - reference_log_probs


def split_by_role(values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Split one value for each sequence into those of the chosen answers and those of the rejected ones."""
    chosen = upload(torch.tensor(batch.chosen, dtype=torch.long), values.device)
    rejected = upload(torch.tensor(batch.rejected, dtype=torch.long), values.device)
    return values[chosen], values[rejected]


def preference_metrics(output: ModelOutput, batch: Batch, rewards: Tensor, is_paired: bool = True) -> Terms:
    """Return the terms that every preference loss reports, given each sequence's reward, (sequences,).

    A pair counts as right if its chosen answer leads, and an unpaired answer if its reward has the right sign. A tie is
    half right.
    """
    chosen, rejected = split_by_role(rewards.detach(), batch)
    terms: Terms = {"reward_margin": [(chosen, "chosen"), (-rejected, "rejected")]}
    if is_paired:
        terms["reward_accuracy"] = (_credit_for_leads(chosen - rejected), "pairs")
    else:
        terms["reward_accuracy"] = (_credit_for_leads(rewards.detach() * _signs_of_roles(batch, rewards)), "rows")

    for name, values in {"log_prob": output.sequence_log_probs.detach(), "length": output.lengths}.items():
        chosen_values, rejected_values = split_by_role(values, batch)
        terms[f"chosen_{name}"] = (chosen_values, "chosen")
        terms[f"rejected_{name}"] = (rejected_values, "rejected")
    return terms


def _credit_for_leads(leads: Tensor) -> Tensor:
    """Return 1 for each lead above zero, 0 for each below, and a half for each that is zero but for rounding."""
    return ((leads > _TIE).float() + (leads >= -_TIE).float()) / 2


def _signs_of_roles(batch: Batch, like: Tensor) -> Tensor:
    """Return 1 for each good answer of a batch and -1 for each bad one, on the device of another tensor."""
    return upload(torch.from_numpy(batch.roles == "chosen") * 2.0 - 1, like.device)


class DPO(WithReference):
    """Direct Preference Optimization (Rafailov et al., 2023), against the model as the fit found it.

    Args:
        beta: How closely the model is held to the reference.
        loss_type: `sigmoid`, `robust`, `ipo` or `hinge`.
        label_smoothing: The share of pairs that are taken to be ranked wrongly. For `sigmoid` and `robust`.
        sft_weight: The weight of the chosen answers' token loss.
        precompute: Work out the reference's log-probabilities before the first step, and keep no copy of the weights.
    """

    def __init__(
        self,
        beta: float = 0.1,
        loss_type: Literal["sigmoid", "robust", "ipo", "hinge"] = "sigmoid",
        label_smoothing: float = 0.0,
        sft_weight: float = 0.0,
        precompute: bool = False,
    ) -> None:
        super().__init__(beta)
        check_choice("DPO.loss_type", loss_type, ("sigmoid", "robust", "ipo", "hinge"))
        in_range = 0 <= label_smoothing < 0.5 and sft_weight >= 0
        if not in_range or (label_smoothing and loss_type in ("ipo", "hinge")):
            raise UsageError("DPO takes an sft_weight from 0, and for sigmoid and robust a label_smoothing below 0.5.")

        self.loss_type = loss_type
        self.label_smoothing = label_smoothing
        self.sft_weight = sft_weight
        self.precompute = precompute

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the pairs' loss, the chosen answers' weighted token loss, and the preference metrics."""
        log_ratios = self.log_ratios(output, batch)
        compared = log_ratios / output.lengths if self.loss_type == "ipo" else log_ratios
        chosen, rejected = split_by_role(compared, batch)
        pair_losses = self._pair_losses(self.beta * (chosen - rejected))

        chosen_log_probs, _ = split_by_role(output.sequence_log_probs, batch)
        loss: list[Term] = [(pair_losses, "pairs"), (-self.sft_weight * chosen_log_probs, "chosen_tokens")]
        return {"loss": loss, **preference_metrics(output, batch, self.beta * log_ratios)}

    def _pair_losses(self, margins: Tensor) -> Tensor:
        """Return each pair's loss, (pairs,), from its margin: the chosen answer's reward less the rejected one's."""
        noise = self.label_smoothing
        if self.loss_type == "ipo":
            return ((margins - 0.5) / self.beta).square()
        if self.loss_type == "hinge":
            return F.relu(1 - margins)
        if self.loss_type == "robust":
            return ((1 - noise) * F.softplus(-margins) - noise * F.softplus(margins)) / (1 - 2 * noise)
        return (1 - noise) * F.softplus(-margins) + noise * F.softplus(margins)


class ORPO(Preference):
    """Odds Ratio Preference Optimization (Hong et al., 2024): supervised training with a penalty, and no reference.

    Args:
        beta: The weight of the odds ratio's term.
    """

    default_lrs = (1e-4, 8e-6)

    def __init__(self, beta: float = 0.1) -> None:
        super().__init__(beta)

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the odds ratio's penalty, the chosen answers' token loss, and the preference metrics."""
        mean_log_probs = output.sequence_log_probs / output.lengths
        log_complements = (-mean_log_probs.clamp(max=_MAX_MEAN_LOG_PROB).expm1()).log()  # log(1 − p)
        chosen_log_odds, rejected_log_odds = split_by_role(mean_log_probs - log_complements, batch)

        chosen_log_probs, _ = split_by_role(output.sequence_log_probs, batch)
        token_losses = -chosen_log_probs
        penalties = self.beta * F.softplus(rejected_log_odds - chosen_log_odds)
        loss: list[Term] = [(penalties, "pairs"), (token_losses, "chosen_tokens")]
        return {"loss": loss, **preference_metrics(output, batch, self.beta * mean_log_probs)}


class SimPO(Preference):
    """Simple Preference Optimization (Meng et al., 2024): mean log-probabilities as rewards, and no reference.

    Args:
        beta: The scale of the rewards.
        gamma: The margin by which the chosen answer's reward should lead.
    """

    def __init__(self, beta: float = 2.0, gamma: float = 0.5) -> None:
        super().__init__(beta)
        self.gamma = gamma

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the pairs' loss and the preference metrics."""
        rewards = self.beta * output.sequence_log_probs / output.lengths
        chosen, rejected = split_by_role(rewards, batch)
        pair_losses = F.softplus(rejected - chosen + self.gamma)
        return {"loss": (pair_losses, "pairs"), **preference_metrics(output, batch, rewards)}


class KTO(WithReference):
    """Kahneman-Tversky Optimization (Ethayarajh et al., 2024), for single answers that are marked good or bad.

    Args:
        beta: How closely the model is held to the reference.
        desirable_weight: The weight of a good answer.
        undesirable_weight: The weight of a bad one.
    """

    rows = "verdicts"  # unpaired preferences: a good answer has the role `chosen`, and a bad one `rejected`

    def __init__(self, beta: float = 0.1, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        super().__init__(beta)
        if not min(desirable_weight, undesirable_weight) >= 0:
            raise UsageError("KTO's weights can't be negative.")

        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight
        self.baseline: Tensor | float = 0.0
        """The log-ratio that a good answer should exceed in the present step, and a bad one stay below."""

    def prepare_step(self, groups: list[Group], context: StepContext) -> list[Group]:
        """Estimate the step's baseline, and return the groups unchanged."""
        assert self.reference is not None and self.reference.model is not None
        self.baseline = estimate_baseline(context, self.reference.model)
        return groups

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the answers' loss against the step's baseline, and the preference metrics."""
        return self._terms(output, batch, self.baseline)

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the terms of training against a baseline of 0, since there is no step to estimate one from."""
        return self._terms(output, batch, 0.0)

    def _terms(self, output: ModelOutput, batch: Batch, baseline: Tensor | float) -> Terms:
        """Return the answers' loss against a baseline, and the preference metrics."""
        log_ratios = self.log_ratios(output, batch)
        signs = _signs_of_roles(batch, log_ratios)
        weights = torch.where(signs > 0, self.desirable_weight, self.undesirable_weight)
        losses = weights * (-signs * self.beta * (log_ratios - baseline)).sigmoid()
        return {"loss": (losses, "rows"), **preference_metrics(output, batch, self.beta * log_ratios, is_paired=False)}
