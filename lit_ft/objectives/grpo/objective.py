"""GRPO's options, and the way from a step's prompts to its loss.

A *draw* is the samples of one step's prompts, and a *group* is those of one prompt. Each sample is trained as a
sequence of its own, so a group may be split over passes. Within a pass, the prefix tree computes its prompt once.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import Batch, Encoded, Group, upload
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import as_list, run_seed
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import Snapshot
from lit_ft.compute.output import ModelOutput
from lit_ft.generation.episodes import EpisodeSampler, TurnLimits
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.rollouts import RolloutSampler
from lit_ft.generation.sampler import Sampler, SamplingParams
from lit_ft.generation.toolbox import Toolbox
from lit_ft.generation.vllm import adapters, client, trial
from lit_ft.models.spec import ModelSpec
from lit_ft.objectives.grpo.advantages import RewardScaling, compute_advantages
from lit_ft.objectives.grpo.experience import Experience, TrainedSample
from lit_ft.objectives.grpo.failures import CollapseWatch, UnrewardedWatch, non_finite_samples
from lit_ft.objectives.grpo.groups import Draw, GroupSampler
from lit_ft.objectives.grpo.loss import clipped_loss, importance_weights, kl_estimate
from lit_ft.objectives.grpo.monitoring import SHOWN_GROUPS, SignalWatch, has_signal, show_group, statistics_of
from lit_ft.objectives.objective import Mean, Objective, RunData, Sampling, Term, Terms
from lit_ft.objectives.step_context import StepContext
from lit_ft.processing.chat import Chat
from lit_ft.processing.tool_turns import OfferedTools, ToolTurns
from lit_ft.reporting.rewards import ShownGroup
from lit_ft.rewards.environments import EnvironmentReward
from lit_ft.rewards.model import names_reward_model, reward_model_spec
from lit_ft.rewards.scoring import Rewards

# A training sample's seed includes its step. Validation puts this number there, which no run's steps reach.
_VALIDATION_SEED = 2**32 - 1


class GRPO(Objective):
    """Group Relative Policy Optimization (Shao et al., 2024): reinforcement learning from rewards.

    The model answers each prompt several times, and is trained towards the answers whose reward is above the others'.
    `data.batch_size` counts prompts. The arguments have the names and meanings of TRL's.

    Args:
        reward_funcs: One reward or several. Each is a function in TRL's form, its import path, `file.py:name`, the
            name of a built-in score such as `exact_match` or `math`, or a reward model's folder or Hub id. An
            environment's `get_reward` is one more.
        reward_weights: The weight of each reward in their sum. By default all are 1.
        num_generations: The number of samples of each prompt.
        max_completion_length: The most tokens of a sample, with all its turns and tools' results.
        temperature: What the logits are divided by, in sampling and in the loss.
        beta: The weight of the KL divergence from the model as the fit found it. At 0 there is no reference model.
        scale_rewards: Divide advantages by the standard deviation of the `group`'s rewards, of the whole `batch`'s, or
            by `none`.
        loss_type: What the tokens' losses are divided by: the step's sampled tokens (`dapo`), each sample's length and
            the samples (`grpo`), or the samples times `max_completion_length` (`dr_grpo`).
        mask_truncated_completions: Don't train on samples that ran out of tokens. Their rewards still count.
        num_iterations: The number of optimizer steps that are taken on each batch of samples.
        epsilon: How far below 1 a token's probability ratio may fall before it is clipped, in the later of those steps.
        epsilon_high: How far above 1 it may rise. The default is `epsilon`.
        tools: The functions that the model may call, each with type hints and a docstring, or named as `file.py:name`.
        environment_factory: A class, or a function, that makes an environment for a sample. That has `reset(**row)` and
            perhaps `get_reward()`, and its other public methods are tools. With a map of several, each row names its
            own in the column `environment`.
        max_tool_calling_iterations: The most turns whose calls are run. By default only the tokens are limited.
        tool_timeout: The seconds after which a call gives the model an error. At 0 there is no limit, and tools
            that aren't `async` run one after another in the main thread.
        server: The URL of a `vllm serve` with the same base model, which samples in place of this process. It needs
            LoRA, and must see the run's folder.
    """

    rows = "prompts"
    dropout = False
    has_rewards = True
    default_lrs = (1e-4, 1e-6)

    def __init__(
        self,
        reward_funcs: list[str | Callable[..., object]] | str | Callable[..., object] | None = None,
        reward_weights: list[float] | None = None,
        *,
        num_generations: int = 8,
        max_completion_length: int = 512,
        temperature: float = 1.0,
        beta: float = 0.0,
        scale_rewards: Literal["group", "batch", "none"] | bool = "group",
        loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo",
        mask_truncated_completions: bool = False,
        num_iterations: int = 1,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        tools: list[str | Callable[..., object]] | str | Callable[..., object] | None = None,
        environment_factory: dict[str, str | Callable[..., object]] | str | Callable[..., object] | None = None,
        max_tool_calling_iterations: int | None = None,
        tool_timeout: float = 60.0,
        server: str | None = None,
    ) -> None:
        if isinstance(scale_rewards, bool):
            scale_rewards = "group" if scale_rewards else "none"
        self.reward_funcs: list[str | Callable[..., object]] = as_list(reward_funcs)
        self.reward_weights = reward_weights
        self.num_generations = num_generations
        self.max_completion_length = max_completion_length
        self.temperature = float(temperature)
        self.beta = beta
        self.scale_rewards: RewardScaling = scale_rewards
        self.loss_type = loss_type
        self.mask_truncated_completions = mask_truncated_completions
        self.num_iterations = num_iterations
        self.epsilon = epsilon
        self.epsilon_high = epsilon_high
        self.tools: list[str | Callable[..., object]] = as_list(tools)
        self.environment_factory = environment_factory or None
        self.max_tool_calling_iterations = max_tool_calling_iterations
        self.tool_timeout = tool_timeout
        self.server = server
        self._check_options()

        self._reference: Snapshot | None = None
        self._experience: Experience | None = None
        self._first_groups: list[ShownGroup] = []
        self._latest_groups: list[ShownGroup] = []

    def _check_options(self) -> None:
        """Refuse options that are out of range or don't fit together."""
        check_choice("GRPO.scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        check_choice("GRPO.loss_type", self.loss_type, ("dapo", "grpo", "dr_grpo"))
        may_have_reward = self.reward_funcs or self.environment_factory
        if not may_have_reward or not all(isinstance(spec, str) or callable(spec) for spec in self.reward_funcs):
            raise UsageError("GRPO.reward_funcs needs a reward or a list of them, such as exact_match or file.py:name.")
        weights = self.reward_weights
        if weights is not None and (len(weights) != len(self.reward_funcs) or not all(map(math.isfinite, weights))):
            raise UsageError(f"GRPO.reward_weights needs a number for each reward, {len(self.reward_funcs)} in all.")

        minimums = {"num_generations": 2, "max_completion_length": 1, "num_iterations": 1, "beta": 0, "epsilon": 0}
        if self.epsilon_high is not None:
            minimums["epsilon_high"] = 0
        if self.max_tool_calling_iterations is not None:
            minimums["max_tool_calling_iterations"] = 0
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is None or not value >= minimum:
                raise UsageError(f"GRPO.{name} must be at least {minimum}, not {value}.")
        if not self.temperature > 0:
            raise UsageError("GRPO.temperature must be above 0, or a prompt's samples would all be the same.")
        if self.tool_timeout is None or not 0 <= self.tool_timeout < math.inf:
            raise UsageError(f"GRPO.tool_timeout must be seconds, or 0 for no limit, not {self.tool_timeout}.")
        if self.server is not None:
            client.check_url("GRPO.server", self.server)

    @property
    def weight_copies(self) -> int:
        """The KL term's reference is one copy of the trained weights."""
        return int(self.beta > 0)

    @property
    def compares_with_start(self) -> bool:
        """The KL term compares the model with its starting weights."""
        return self.beta > 0

    @property
    def sampling(self) -> Sampling:
        """How much is sampled for each prompt."""
        return Sampling(self.num_generations, self.max_completion_length, is_local=self.server is None)

    @property
    def steps_per_batch(self) -> int:
        """A batch of prompts lasts for as many steps as its samples are trained on."""
        return self.num_iterations

    def other_models(self, spec: ModelSpec) -> list[ModelSpec]:
        """Return the specs of any reward models, and refuse a model that the server can't sample for."""
        if self.server is not None:
            adapters.check_spec(spec)
        names = [str(reward) for reward in self.reward_funcs if names_reward_model(reward)]
        return [reward_model_spec(name, "GRPO.reward_funcs", spec) for name in names]

    @cached_property
    def _toolbox(self) -> Toolbox | None:
        """The tools and environments, if there are any. Like the rewards, they are loaded only for a run."""
        return Toolbox(self.tools, self.environment_factory) if self.tools or self.environment_factory else None

    def offered_tools(self, tokenizer: PreTrainedTokenizerBase) -> OfferedTools | None:
        """Return the schemas of the tools, and refuse a chat template with which they can't be called."""
        if self._toolbox is None:
            return None
        if any(self._toolbox.offered.values()):
            ToolTurns(tokenizer).check()
        return self._toolbox.offered

    def check_data(self, data: RunData) -> None:
        """Refuse rewards that can't be loaded or can't score the rows."""
        if self.num_iterations > 1 and data.streaming:
            raise UsageError("A stream's rows come once. Set GRPO.num_iterations=1, or data.streaming=false.")
        self.load_rewards(data)
        if self.server is not None and not data.is_only_planned:
            client.VllmClient(self.server).models()  # a wrong URL or key shows before the weights load

    def load_rewards(self, data: RunData) -> Rewards:
        """Load and check the rewards. That waits for a run, so that a config can be opened without running its code."""
        environment_types = [] if self._toolbox is None else self._toolbox.environment_types
        own_rewards = [EnvironmentReward(kind) for kind in environment_types if hasattr(kind, "get_reward")]
        if not (self.reward_funcs or own_rewards):
            raise UsageError("GRPO has no reward. Set GRPO.reward_funcs, or give the environment a get_reward method.")
        weights = self.reward_weights and self.reward_weights + [1.0] * len(own_rewards)
        rewards = Rewards([*self.reward_funcs, *own_rewards], weights or None, "GRPO.reward_funcs")

        contents = data.prompt_contents()
        if contents.columns:
            rewards.check(contents.columns | ({"environments"} if environment_types else set()), contents.has_targets)
        return rewards

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Get ready to sample, and take the present weights as the reference unless an earlier fit goes on."""
        sampler: Sampler = LocalSampler(engine)
        if self.server is not None:
            lengths = (self.max_completion_length, data.max_length)
            sampler = trial.connect(self.server, engine, data.run_folder(), self.temperature, *lengths)
        vars(self).pop("_sampler", None)  # an earlier run's reward models go before the new ones load
        self._sampler = self._group_sampler(sampler, engine, data)
        self._trainer_state = data.trainer_state
        self._signal_watch = SignalWatch()
        self._collapse_watch = CollapseWatch()
        self._unrewarded_watch = UnrewardedWatch()

        if is_new_fit:
            self.load_step_state({})
        has_reference = self._reference is not None and self._reference.network is engine.network
        if self.beta > 0 and (is_new_fit or not has_reference):
            self._reference = Snapshot(engine)

    def _group_sampler(self, sampler: Sampler, engine: Engine, data: RunData) -> GroupSampler:
        """Return what draws groups from `sampler` and scores them."""
        params = SamplingParams(max_new_tokens=self.max_completion_length, temperature=self.temperature)
        tokenizer = engine.spec.tokenizer
        if self._toolbox is None:
            rollouts = RolloutSampler(sampler, tokenizer, params, data.max_length)
        else:
            params = replace(params, stop_token_ids=tuple(Chat(tokenizer).stop_ids(engine.network.model)))
            max_length = data.max_length or engine.spec.source.context_length
            limits = TurnLimits(self.max_tool_calling_iterations, self.tool_timeout or None)
            rollouts = EpisodeSampler(sampler, tokenizer, params, max_length, self._toolbox, limits, engine.backend)
        rewards = self.load_rewards(data)
        rewards.load_models(engine)
        return GroupSampler(rollouts, rewards, self.num_generations, engine.backend)

    def sample_group(self, engine: Engine, data: RunData, prompt: Encoded) -> ShownGroup:
        """Sample and score one prompt in this process, for a preview. It needs no `setup`, and changes no state."""
        sampler = self._group_sampler(LocalSampler(engine), engine, data)
        [group] = sampler.draw({0: prompt}, _validation_seed, data.trainer_state()).groups.values()
        [advantages] = compute_advantages([[sample.score.total for sample in group]], self.scale_rewards)
        return show_group(0, prompt, group, advantages, engine.spec.tokenizer)

    def release(self) -> None:
        """Drop the sampler and the reference, and with them the model."""
        self._reference = None
        vars(self).pop("_sampler", None)

    def prepare_step(self, groups: list[Group], context: StepContext) -> list[Group]:
        """Return this rank's samples that add to the gradient, which are drawn anew unless the step is a repeat."""
        prompts = {position: prompt for position, [prompt] in zip(context.positions, groups, strict=True)}
        if context.repeat == 0 or self._experience is None:
            self._experience = self._collect(prompts, context)

        if 0 in prompts:  # these totals are the whole step's, so one rank adds them
            context.extra_totals.update(self._experience.totals)
        return [[sequence] for sequence in self._experience.sequences_of(prompts).values()]

    def _collect(self, prompts: Mapping[int, Encoded], context: StepContext) -> Experience:
        """Draw the step's samples on all ranks, and keep those that need a pass."""

        def seed(position: int, sample: int, turn: int) -> int:
            return context.seed(context.positions.index(position), sample, turn)

        draw = self._sampler.draw(prompts, seed, self._trainer_state())
        rewards = [[sample.score.total for sample in group] for group in draw.groups.values()]
        advantages = dict(zip(draw.groups, compute_advantages(rewards, self.scale_rewards), strict=True))

        unmasked = [
            TrainedSample(position, sample.rollout, advantage)
            for position, group in draw.groups.items()
            for sample, advantage in zip(group, advantages[position], strict=True)
            if not (self.mask_truncated_completions and sample.rollout.is_truncated)
        ]
        experience = Experience(
            samples=[sample for sample in unmasked if sample.advantage or self.beta] + non_finite_samples(draw),
            totals={
                "samples": len(draw.groups) * self.num_generations,
                "sampled_tokens": sum(len(sample.rollout.log_probs) for sample in unmasked),
            },
            metrics={name: mean.total / mean.size for name, mean in statistics_of(draw).items() if mean.size},
        )
        if self.num_iterations > 1:
            experience.record_old_log_probs(prompts, context, self.temperature)

        self._signal_watch.observe(experience.metrics, teaches=any(sample.advantage for sample in unmasked))
        self._collapse_watch.observe(draw)
        if not self.beta:  # otherwise the KL term still trains on such rows
            self._unrewarded_watch.observe(draw, context)
        self._keep_for_report(draw, advantages, context)
        return experience

    def _keep_for_report(self, draw: Draw, advantages: Mapping[int, list[float]], context: StepContext) -> None:
        """Keep a few groups of the first draw and of the latest, if possible those whose rewards differ."""
        positions = sorted(draw.groups, key=lambda position: not has_signal(draw.groups[position]))
        tokenizer = context.engine.spec.tokenizer
        shown = []
        for position in positions[:SHOWN_GROUPS]:
            [prompt] = context.read_group(position)
            shown.append(show_group(context.step, prompt, draw.groups[position], advantages[position], tokenizer))

        if self._first_groups:
            self._latest_groups = shown
        else:
            self._first_groups = shown

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the sampled tokens' loss, and how far their probabilities are from the sampler's and reference's."""
        reference_log_probs = None
        if self._reference is not None:  # first, while the model's activations take no room
            reference_log_probs = self._reference(batch).log_probs_at(self.temperature)

        log_probs = output.log_probs_at(self.temperature)
        old_log_probs = log_probs.detach()
        if self.num_iterations > 1:
            old_log_probs = upload(batch.token_field("old_log_probs"), output.device)
        sampler_log_probs = upload(batch.token_field("sampler_log_probs"), output.device)
        advantages = _for_each_token(batch.sequence_field("advantage"), batch, output.device)

        ratios = (log_probs - old_log_probs).exp()
        epsilon_high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        losses, is_clipped = clipped_loss(ratios, advantages, self.epsilon, epsilon_high)

        reported: Terms = {"sampler_gap": ((old_log_probs - sampler_log_probs).abs(), "tokens")}
        if self.num_iterations > 1:
            reported["clipped"] = (is_clipped, "tokens")
        if self.server is not None:
            weights = importance_weights(old_log_probs, sampler_log_probs)
            losses = losses * weights
            reported["zero_weight"] = (weights == 0, "tokens")
        if reference_log_probs is not None:
            divergences = kl_estimate(log_probs, reference_log_probs) * ratios  # the ratio makes its gradient unbiased
            losses = losses + self.beta * divergences
            reported["kl"] = (divergences.detach(), "tokens")
        return {"loss": self._loss_term(losses, batch), **reported}

    def _loss_term(self, token_losses: Tensor, batch: Batch) -> Term:
        """Return the tokens' losses, (tokens,), with the total of the whole step that `loss_type` divides them by."""
        if self.loss_type == "dapo":
            return token_losses, "sampled_tokens"
        if self.loss_type == "dr_grpo":
            return token_losses / self.max_completion_length, "samples"
        return token_losses / _for_each_token(batch.trained.sum(1), batch, token_losses.device), "samples"

    def validate_prompts(self, prompts: Mapping[int, Encoded]) -> dict[str, Mean]:
        """Sample and score held-out prompts. The loss is minus the reward, so that the lowest is the best.

        The seeds are the same in every validation, so a change of the score comes from the weights alone.
        """
        draw = self._sampler.draw(prompts, _validation_seed, self._trainer_state())
        by_prompt = {index: statistics_of(Draw({index: group}, {})) for index, group in draw.groups.items()}
        scores = statistics_of(draw)
        for name in scores.keys() - draw.logged.keys():
            shares = {index: of_prompt.get(name, Mean(0.0, 0))[:2] for index, of_prompt in by_prompt.items()}
            scores[name] = scores[name]._replace(by_prompt=shares)

        are_logits_finite = math.isfinite(scores["entropy"].total)
        sign = -1 if are_logits_finite else math.nan
        reward = scores["reward"]
        losses = {index: (sign * total, size) for index, (total, size) in (reward.by_prompt or {}).items()}
        return {**scores, "loss": Mean(sign * reward.total, reward.size, losses)}

    def step_metrics(self) -> dict[str, float]:
        """Return the statistics of all the step's samples, including those that took no pass."""
        return {} if self._experience is None else self._experience.metrics

    def step_state(self) -> dict[str, object]:
        """Return the groups that the report shows, and the samples if further steps may train on them."""
        state: dict[str, object] = {"first_groups": self._first_groups, "latest_groups": self._latest_groups}
        if self.num_iterations > 1 and self._experience is not None:
            state["experience"] = self._experience.to_dict()
        return state

    def load_step_state(self, state: Mapping[str, Any]) -> None:
        """Go back to what `step_state` returned."""
        self._first_groups = state.get("first_groups", [])
        self._latest_groups = state.get("latest_groups", [])
        self._experience = Experience.from_dict(state["experience"]) if "experience" in state else None

    def findings(self) -> dict[str, object]:
        """Return a few groups of the first step and of the last, for the report."""
        return {"groups": [*self._first_groups, *self._latest_groups]}


def _validation_seed(prompt: int, sample: int, turn: int) -> tuple[int, ...]:
    """Return the seed of a sample that is not trained on."""
    return run_seed(), _VALIDATION_SEED, prompt, sample, turn


def _for_each_token(values: Tensor, batch: Batch, device: torch.device) -> Tensor:
    """Repeat each sequence's value, (sequences,) on the host, for each of its trained tokens: (tokens,)."""
    return upload(values.repeat_interleave(batch.trained.sum(1)), device)
