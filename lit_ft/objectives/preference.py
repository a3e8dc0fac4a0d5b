"""Preference losses. Each is a mean over the pairs, or the rows, of the whole step."""

from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import Batch, upload
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms
from lit_ft.objectives.reference import Reference, log_probs

if TYPE_CHECKING:
    from lit_ft.data.base import PlannedData

_TIE = 1e-4  # at the start all rewards are 0 but for rounding, which depends on how a step is divided


class Preference(Objective):
    rows: Literal["examples", "pairs", "verdicts"] = "pairs"
    dropout, default_lrs = False, (5e-5, 1e-6)

    def __init__(self, beta: float) -> None:
        if not beta > 0:
            raise UsageError(f"{type(self).__name__}.beta must be above 0, not {beta}.")
        self.beta = beta


class WithReference(Preference):
    precompute = False
    reference: Reference | None = None

    @property
    def weight_copies(self) -> int:
        return int(not self.precompute)

    def setup(self, engine: Engine, data: "PlannedData", is_new_fit: bool) -> None:
        if is_new_fit or self.reference is None or self.reference.engine is not engine:
            if self.precompute and data.streaming:
                raise UsageError("A stream can't be read ahead. Set model.objective.precompute=false.")
            sets = [one for own in data.sets.values() for one in own if one.kind == self.rows and one.lengths.any()]
            if self.precompute and "test" not in data.sets:  # by the time of a test, the weights have moved
                sets += [one for one in data.read(data.sources["test"], "test") if one.kind == self.rows]
            batches = (batch.scored for one in sets for batch in data.example_loader(one) if batch.scored)
            self.reference = Reference(engine, batches if self.precompute else None)

    def log_ratios(self, output: ModelOutput, batch: Batch) -> Tensor:
        assert self.reference is not None
        start = self.reference(batch)  # first, while the model's activations take no room
        return output.sequence_log_probs - start


def sides(values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The values of the chosen answers, and those of the rejected."""
    chosen, rejected = (
        upload(torch.tensor(own, dtype=torch.long), values.device) for own in (batch.chosen, batch.rejected)
    )
    return values[chosen], values[rejected]


def reported(output: ModelOutput, batch: Batch, rewards: Tensor, is_paired: bool = True) -> Terms:
    chosen, rejected = sides(rewards.detach(), batch)
    terms: Terms = {"reward_margin": [(chosen, "chosen"), (-rejected, "rejected")]}
    if is_paired:
        terms["reward_accuracy"] = chosen - rejected > _TIE, "pairs"
    else:
        terms["reward_accuracy"] = torch.cat([chosen > _TIE, rejected < -_TIE]), "rows"
    for name, values in (("log_prob", output.sequence_log_probs.detach()), ("length", output.lengths)):
        for side, own in zip(("chosen", "rejected"), sides(values, batch), strict=True):
            terms[f"{side}_{name}"] = own, side
    return terms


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
        if not (0 <= label_smoothing < 0.5 and sft_weight >= 0) or (label_smoothing and loss_type in ("ipo", "hinge")):
            raise UsageError("DPO takes an sft_weight from 0, and for sigmoid and robust a label_smoothing below 0.5.")
        self.loss_type, self.label_smoothing = loss_type, label_smoothing
        self.sft_weight, self.precompute = sft_weight, precompute

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        ratios = self.log_ratios(output, batch)
        chosen, rejected = sides(ratios / output.lengths if self.loss_type == "ipo" else ratios, batch)
        z, noise = self.beta * (chosen - rejected), self.label_smoothing
        if self.loss_type == "ipo":
            loss = ((z - 0.5) / self.beta).square()
        elif self.loss_type == "hinge":
            loss = F.relu(1 - z)
        elif self.loss_type == "robust":
            loss = ((1 - noise) * F.softplus(-z) - noise * F.softplus(z)) / (1 - 2 * noise)
        else:
            loss = (1 - noise) * F.softplus(-z) + noise * F.softplus(z)
        supervised = -self.sft_weight * sides(output.sequence_log_probs, batch)[0]
        return {"loss": [(loss, "pairs"), (supervised, "chosen_tokens")], **reported(output, batch, self.beta * ratios)}


class ORPO(Preference):
    """Odds Ratio Preference Optimization (Hong et al., 2024): supervised training with a penalty, and no reference.

    Args:
        beta: The weight of the odds ratio's term.
    """

    default_lrs = (1e-4, 8e-6)

    def __init__(self, beta: float = 0.1) -> None:
        super().__init__(beta)

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        means = output.sequence_log_probs / output.lengths
        chosen, rejected = sides(means - (-means.clamp(max=-1e-7).expm1()).log(), batch)
        supervised = -sides(output.sequence_log_probs, batch)[0]
        loss = [(self.beta * F.softplus(rejected - chosen), "pairs"), (supervised, "chosen_tokens")]
        return {"loss": [*loss], **reported(output, batch, self.beta * means)}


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
        rewards = self.beta * output.sequence_log_probs / output.lengths
        chosen, rejected = sides(rewards, batch)
        return {"loss": (F.softplus(rejected - chosen + self.gamma), "pairs"), **reported(output, batch, rewards)}


class KTO(WithReference):
    """Kahneman-Tversky Optimization (Ethayarajh et al., 2024), for single answers that are marked good or bad.

    Args:
        beta: How closely the model is held to the reference.
        desirable_weight: The weight of a good answer.
        undesirable_weight: The weight of a bad one.
    """

    rows = "verdicts"

    def __init__(self, beta: float = 0.1, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        super().__init__(beta)
        if not min(desirable_weight, undesirable_weight) >= 0:
            raise UsageError("KTO's weights can't be negative.")
        self.desirable_weight, self.undesirable_weight = desirable_weight, undesirable_weight
        self.baseline: Tensor | float = 0.0

    def begin_step(self, engine: Engine, batch: Batch) -> None:
        """The baseline is the mean log-ratio of each of the step's prompts with the answer of the row before."""
        assert batch.mismatched is not None and self.reference is not None and self.reference.model is not None
        frozen, sums = self.reference.model, torch.zeros(2, device=engine.network.device)

        def ratios(part: Batch) -> Tensor:
            return log_probs(engine, part) - frozen(part).sequence_log_probs

        for part in engine.passes(batch.mismatched):
            sums[0] += engine.infer(partial(ratios, part)).sum()
            sums[1] += int((part.streams != "").sum())
        total, count = engine.backend.all_reduce(sums)
        self.baseline = (total / count).clamp(min=0)

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        return self._terms(output, batch, self.baseline)

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Outside a step there is no baseline."""
        return self._terms(output, batch, 0.0)

    def _terms(self, output: ModelOutput, batch: Batch, baseline: Tensor | float) -> Terms:
        ratios = self.log_ratios(output, batch)
        good, bad = sides(self.beta * (ratios - baseline), batch)
        loss = torch.cat([self.desirable_weight * (-good).sigmoid(), self.undesirable_weight * bad.sigmoid()])
        return {"loss": (loss, "rows"), **reported(output, batch, self.beta * ratios, is_paired=False)}
