"""Which scores a task sequence's score matrix can hold, given its model, its objective and its tasks' rows."""

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.sets import SequenceSet
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.preference import Preference

_NUM_BUILT_IN_TEXT_METRICS = 2  # exact_match and rouge_l, which come before the user's metrics
_REWARD_METRICS = ("reward_accuracy", "reward_margin")


def check_metric(model: CausalLM, metric: str) -> None:
    """Refuse a metric that this model can't be scored by, whatever the tasks are."""
    if metric in _REWARD_METRICS and model.objective.compares_with_start and not _is_reward(model, metric):
        raise UsageError(
            f"A sequence scores each model by itself, without the reference that {metric} needs. "
            "Use the metric chosen_log_prob, or one of generated answers, such as exact_match."
        )
    if not is_metric(model, metric):
        check_choice("metric", metric, _known_metrics(model))


def check_scored_set(model: CausalLM, metric: str, task_name: str, scored_set: SequenceSet) -> None:
    """Refuse a task whose scored rows lack what the metric needs."""
    if not model.spec.generates:
        return
    if scored_set.kind == "prompts" and not scored_set.has_targets and not _is_reward(model, metric):
        raise UsageError(f"The task {task_name} has no targets, which {metric} needs. Use the metric reward.")

    is_of_objective = scored_set.kind == model.objective.rows
    loss_metrics = (is_of_objective and _preference_metrics(model)) or ["token_accuracy"]
    if metric not in loss_metrics and not scored_set.has_query.any():
        raise UsageError(f"The task {task_name} has no prompts to answer. Use the metric {loss_metrics[0]}.")


def is_metric(model: CausalLM, name: str) -> bool:
    """Return whether the score matrix may hold the score of this name."""
    return name in _known_metrics(model) or _is_user_score(model, name) or _is_reward(model, name)


def _known_metrics(model: CausalLM) -> list[str]:
    """Return the scores that the score matrix can hold, as far as their names are known before any is computed."""
    objective_metrics = ["reward"] if model.objective.has_rewards else _preference_metrics(model)
    return [*model.evaluation.ranking_scores, *objective_metrics]


def _preference_metrics(model: CausalLM) -> list[str]:
    """Return the scores of the objective's preference rows that mean something without a reference model."""
    objective = model.objective
    if not isinstance(objective, Preference):
        return []
    return ["chosen_log_prob"] if objective.compares_with_start else [*_REWARD_METRICS, "chosen_log_prob"]


def _is_reward(model: CausalLM, name: str) -> bool:
    """Return whether a name may be that of the objective's summed reward, or of one of the rewards in the sum."""
    return model.objective.has_rewards and name.partition("_")[0] == "reward"


def _is_user_score(model: CausalLM, name: str) -> bool:
    """Return whether a name may be one of several scores of a user's metric, which start with the metric's name."""
    user_metrics = list(model.evaluation.text_metrics)[_NUM_BUILT_IN_TEXT_METRICS:]
    return any(name.startswith(f"{metric}_") for metric in user_metrics)
