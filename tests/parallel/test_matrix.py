"""Every feature under every strategy, on two real processes, against the one-process run."""

import functools
import json
import os
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_ft.checkpoints import checkpoint_file, parts
from lit_ft.parallel import StoredTensor
from tests import tiny, tiny_classifier, tiny_vision
from tests.data.test_protein import write_families
from tests.objectives.grpo import caller
from tests.parallel.cases import CASES, ON_TWO_NODES, STRATEGIES, Setting
from tests.processes import together
from tests.training.helpers import history

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("matrix"), pytest.mark.usefixtures("no_plots")]
ALL_CASES = CASES | ON_TWO_NODES
EXACT = 1e-5
"""The tolerance of a run in fp32, where only the order of sums differs."""
FRACTION = re.compile(r"(?<=: )-?\d+\.\d+(?:e-\d+)?")
"""Matches a probability or a reward in a file of predictions."""

# The whole matrix doesn't fit CI's time. ZeRO 1 runs the same code of ours as ZeRO 2, and ZeRO 3 is slow on a CPU.
UNDER_ZERO_1 = {"full", "lora", "passes", "bf16", "resume_full", "reward_model"}
UNDER_ZERO_3 = UNDER_ZERO_1 | {
    *("grpo", "offload", "ewc_full", "tied_checkpointed", "experts"),
    *("dpo", "images_lora"),
}
NOT_UNDER_ZERO_2 = {
    *("grpo_guarded", "dpo_precomputed", "recover", "images", "composed"),
    *("classifier", "encoder", "grpo_judged", "ewc_experts", "lwf_full", "by_class_path"),
    *("from_scratch", "added_tokens", "padded", "galore_adafactor", "paged_adamw_8bit"),
}
"""The cases that `fsdp` runs, and whose use of ZeRO is like another's."""
UNDER_DDP_ALONE = {
    *("resume_lora", "ewc_lora", "lwf_lora", "lora_checkpointed", "continual_bf16", "images_continual"),
    *("sampled", "on_policy", "openings", "own_objective", "streaming", "validation_by_the_clock", "sgd"),
    *("grpo_iterated", "grpo_tools", "passes_lora", "kto", "own_text"),
}
"""The cases whose use of shards another case repeats."""


def is_run(strategy, name):
    """Return whether a case runs under a strategy. With `WHOLE_MATRIX=1`, all that can do."""
    case = CASES[name]
    if strategy in case.not_under:
        return False
    if os.environ.get("WHOLE_MATRIX") or strategy == "ddp" or strategy in case.refused_by:
        return True
    if strategy == "deepspeed_stage_2" and name in NOT_UNDER_ZERO_2:
        return False
    by_stage = {"deepspeed_stage_1": UNDER_ZERO_1, "deepspeed_stage_3": UNDER_ZERO_3}
    return name in by_stage.get(strategy, CASES.keys() - UNDER_DDP_ALONE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("matrix")
    made_below = {"wide", "caller", "chat", "chat_adapter", "classes", "reward", "distilbert"}
    for family in {case.family for case in ALL_CASES.values()} - made_below:
        (tiny if family in tiny.FAMILIES else tiny_vision).save(family, root / family)
    tiny.save("llama", root / "wide", intermediate_size=512)  # large enough for fused blocks
    tiny_classifier.save_with_head(root / "llama", root / "classes")
    tiny_classifier.save_with_head(root / "llama", root / "reward", "reward")
    tiny_classifier.save_encoder("distilbert", root / "distilbert")
    caller.save(root / "caller")
    tiny.save_adapter(tiny.save_chat_model(root / "chat"), root / "chat_adapter")
    tiny_vision.save_encoder(root / "encoder")
    write_families(root / "proteins")
    (root / "ask.fa").write_text(">a\nMKLV\n>b\nM??V\n>c\nMKL?\n>d\n?K??\n")
    for seed, name in enumerate("ab"):
        tiny.write_task(root / name, seed)
    return root


@functools.cache
def alone(root, name):
    """Run a case in one process, once, and return its folder."""
    case = ALL_CASES[name]
    case.run(case, Setting(root, root / "alone" / name))
    return root / "alone" / name


@functools.cache
def launch(root, strategy, names):
    """Run the named cases in one launch, and return each rank's outcomes by case and its error output."""
    shutil.copy(alone(root, "resume_from_one_process") / "checkpoints/step-00000003.ckpt", root / "start.ckpt")
    (root / strategy).mkdir()
    nodes = [{"NODES": "2", "NODE_RANK": node} for node in "01"] if strategy == "two_nodes" else [{}]
    with chdir(root / strategy):
        ranks = together(
            [{"LOCAL_RANK": rank, **node} for node in nodes for rank in "01"],
            "-m",
            "tests.parallel.cases",
            root,
            root / strategy,
            strategy,
            *names,
            timeout=1800,  # ZeRO 3 waits for a collective at each layer, which is slow on a busy machine
        )
    return [(outcomes_in(rank.stdout), rank.stderr) for rank in ranks]


def outcomes_in(output):
    lines = [line for line in output.splitlines() if line.startswith("CASE ")]
    return dict(json.loads(line.removeprefix("CASE ")) for line in lines)


def whole_checkpoint(path):
    def read(value):
        return value.read(0, value.shape.numel()).view(value.shape) if isinstance(value, StoredTensor) else value

    return parts.map_nested(checkpoint_file.read(path), read)


def without_prediction_scores(metrics):
    return {name: value for name, value in metrics.items() if "accuracy" not in name and "perplexity" not in name}


def optimizer_tensors(checkpoint):
    states = checkpoint["optimizer_states"][0]
    return {f"{name}/{key}": torch.as_tensor(value) for name, state in states.items() for key, value in state.items()}


def fractions_in(text):
    return [float(fraction) for fraction in FRACTION.findall(text)]


def predictions_in(run):
    return {path.relative_to(run): path.read_text() for path in run.glob("predictions/**/*.jsonl")}


def shapes_of(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def assert_same_run(folder, expected, tolerance=EXACT):
    assert tiny.largest_difference(tiny.exported(folder), tiny.exported(expected)) < tolerance
    assert len(history(folder)) == len(history(expected))
    for metrics, wanted in zip(history(folder), history(expected), strict=True):
        if tolerance > EXACT:  # a prediction near a tie may fall either way
            metrics, wanted = without_prediction_scores(metrics), without_prediction_scores(wanted)
        assert metrics == pytest.approx(wanted, rel=10 * tolerance, abs=tolerance / 10, nan_ok=True)
    if (expected / "ewc.safetensors").exists():
        states = [load_file(run / "ewc.safetensors") for run in (folder, expected)]
        assert tiny.largest_difference(*states) < tolerance * max(1, *(value.max() for value in states[1].values()))
    dumps = [predictions_in(Path(run)) for run in (folder, expected)]
    assert dumps[0].keys() == dumps[1].keys()
    for name, text in dumps[1].items():
        assert FRACTION.sub("", dumps[0][name]) == FRACTION.sub("", text)
        assert fractions_in(dumps[0][name]) == pytest.approx(fractions_in(text), abs=10 * tolerance)


@pytest.mark.parametrize(
    ("strategy", "name"),
    [(strategy, name) for strategy in STRATEGIES for name in CASES if is_run(strategy, name)]
    + [("two_nodes", name) for name in ON_TWO_NODES],
)
def test_a_strategy_gives_the_one_process_run_or_refuses(root, strategy, name, request):
    selected = [test.callspec.params for test in request.session.items if test.function is request.function]
    names = tuple(params["name"] for params in selected if params["strategy"] == strategy)
    case = ALL_CASES[name]
    for outcomes, messages in launch(root, strategy, names):
        assert name in outcomes, f"an earlier case ended the launch: {list(outcomes)[-1:]}\n{messages[-2000:]}"
        assert outcomes[name].startswith("refused" if strategy in case.refused_by else "ran"), outcomes[name]
    folder = root / strategy / name
    if strategy in case.refused_by:
        assert not list(folder.glob("*"))
        return
    expected = alone(root, name)
    assert_same_run(folder, expected, case.tolerance)
    # Checkpoints are the same under every strategy, so any one resumes or exports anywhere.
    theirs, ours = (whole_checkpoint(max(run.glob("checkpoints/*"))) for run in (folder, expected))
    assert theirs["lit_ft"]["version"] == (2 if case.in_parts or strategy == "two_nodes" else 1)
    assert tiny.largest_difference(theirs["state_dict"], ours["state_dict"]) < case.tolerance
    if case.tolerance > EXACT:  # such a bound may be wider than all that the steps changed
        start = tiny.weights(Setting(root, folder).parts(case)[1])
        assert tiny.update_error(start, theirs["state_dict"], ours["state_dict"]) < min(0.015, 10 * case.tolerance)
    their_state, our_state = optimizer_tensors(theirs), optimizer_tensors(ours)
    assert shapes_of(their_state) == shapes_of(our_state)
    if case.tolerance == EXACT and name != "galore":  # a singular vector's sign is free
        assert tiny.largest_difference(their_state, our_state) < EXACT
