"""The part of a model card that says where the model comes from, stage by stage."""

from collections.abc import Sequence

from lit_ft.checkpoints.record import Origin, Training
from lit_ft.common.console import format_count

_OBJECTIVE_NAMES = {
    "Supervised": "supervised",
    "Classification": "classification",
    "PairwiseReward": "reward model",
    None: "unknown",
}


def describe_origin(origin: Origin | None) -> str:
    """Return a sentence on the model that the training began with, its commit and its licence."""
    if origin is None:
        return "It was trained from scratch."
    sentence = f"It began as `{origin['name']}`" if origin["name"] else "It began as a local model"
    if origin["commit"]:
        sentence += f", at commit `{origin['commit']}`"
    if name := origin["license"].get("license_name") or origin["license"].get("license"):
        return f"{sentence}, whose licence is {escape_markdown(name)}."
    return f"{sentence}, whose licence is not recorded."


def describe_length(stages: Sequence[Training]) -> str:
    """Return how long a model was trained in all, such as `252 steps in 3 stages`."""
    trained = _trained_stages(stages)
    steps = format_count(sum(stage["steps"] for stage in trained), "step")
    return steps if len(trained) < 2 else f"{steps} in {len(trained)} stages"


def _trained_stages(stages: Sequence[Training]) -> list[Training]:
    """Return the stages, with those of a merge's models in place of the merge."""
    trained = []
    for stage in stages:
        merged = [_trained_stages(of_model) for of_model in stage.get("merged", [])]
        trained += [earlier for of_model in merged for earlier in of_model] if merged else [stage]
    return trained


def table_of_stages(stages: Sequence[Training]) -> str:
    """Return a Markdown table with each stage's objective, data and steps. A merge's models come before it."""
    header = ["| stage | objective | data | steps | trained | against forgetting |", "|---|---|---|---|---|---|"]
    return "\n".join([*header, *_lines(stages, prefix="")])


def _lines(stages: Sequence[Training], prefix: str) -> list[str]:
    """Return the table's lines of some stages, whose numbers follow `prefix`."""
    lines = []
    for number, stage in enumerate(stages, 1):
        merged = stage.get("merged", [])
        for model_number, of_model in enumerate(merged, 1):
            lines += _lines(of_model, f"{prefix}model {model_number}, ")

        objective = escape_markdown(_OBJECTIVE_NAMES.get(stage["objective"], str(stage["objective"])))
        if merged:
            cells = [objective, f"models 1 to {len(merged)}", "", "", ""]
        else:
            sets = [
                f"{escape_markdown(name)} ({'streamed' if rows is None else format_count(rows, 'row')})"
                for name, rows in stage["data"].items()
            ]
            weights = {True: "LoRA", False: "all weights", None: ""}[stage["has_adapter"]]
            cells = [
                objective,
                ", ".join(sets) or "not recorded",
                f"{stage['steps']:,}",
                weights,
                ", ".join(stage["guards"]),
            ]
        lines.append(f"| {prefix}{number} | {' | '.join(cells)} |")
    return lines


def escape_markdown(name: str) -> str:
    """Return a user's name for something with HTML entities for all characters that could be taken as markup."""
    return "".join(char if char.isalnum() or char in " _-." else f"&#{ord(char)};" for char in name)
