"""Every feature under every strategy, on two real processes, against the one-process run."""

import functools
import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_ft.checkpoints import checkpoint_file, parts
from lit_ft.parallel import StoredTensor
from tests import tiny, tiny_vision
from tests.data.test_protein import write_families
from tests.parallel.cases import CASES, ON_TWO_NODES, STRATEGIES, MemoryConfig
from tests.processes import together
from tests.training.helpers import history

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("matrix"), pytest.mark.usefixtures("no_pictures")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("matrix")
    for family in {case.family for case in (CASES | ON_TWO_NODES).values()} - {"wide"}:
        (tiny if family in tiny.FAMILIES else tiny_vision).save(family, root / family)
    tiny.save("llama", root / "wide", intermediate_size=512)  # large enough for fused blocks
    tiny_vision.save_encoder(root / "encoder")
    write_families(root / "proteins")
    (root / "ask.fa").write_text(">a\nMKLV\n>b\nM??V\n>c\nMKL?\n>d\n?K??\n")
    for seed, name in enumerate("ab"):
        tiny.write_task(root / name, seed)
    return root


@functools.cache
def alone(root, name):
    case = (CASES | ON_TWO_NODES)[name]
    case.run(case, MemoryConfig(root, root / "alone" / name))
    return root / "alone" / name


@functools.cache
def launch(root, strategy, names):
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
        )
    return [
        (dict(json.loads(line[5:]) for line in rank.stdout.splitlines() if line.startswith("CASE ")), rank.stderr)
        for rank in ranks
    ]


def whole_checkpoint(path):
    def read(value):
        return value.read(0, value.shape.numel()).view(value.shape) if isinstance(value, StoredTensor) else value

    return parts.replaced(checkpoint_file.read(path), read)


def assert_same_run(folder, expected, tolerance=1e-5):
    assert tiny.largest_difference(tiny.exported(folder), tiny.exported(expected)) < tolerance
    assert len(history(folder)) == len(history(expected))
    for row, wanted in zip(history(folder), history(expected), strict=True):
        if tolerance > 1e-5:  # a prediction near a tie may fall either way
            row, wanted = (
                {k: v for k, v in r.items() if "accuracy" not in k and "perplexity" not in k} for r in (row, wanted)
            )
        assert row == pytest.approx(wanted, rel=10 * tolerance, abs=tolerance / 10, nan_ok=True)
    if (expected / "ewc.safetensors").exists():
        states = [load_file(run / "ewc.safetensors") for run in (folder, expected)]
        assert tiny.largest_difference(*states) < tolerance * max(1, *(value.max() for value in states[1].values()))
    dumps = [{path.name: path.read_text() for path in Path(run).glob("predictions/*")} for run in (folder, expected)]
    assert dumps[0] == dumps[1]


@pytest.mark.parametrize(
    ("strategy", "name"),
    [(s, name) for s in STRATEGIES for name, case in CASES.items() if s not in case.not_under]
    + [("two_nodes", name) for name in ON_TWO_NODES],
)
def test_a_strategy_gives_the_one_process_run_or_refuses(root, strategy, name, request):
    selected = [item.callspec.params for item in request.session.items if item.function is request.function]
    case = (CASES | ON_TWO_NODES)[name]
    for outcomes, messages in launch(root, strategy, tuple(p["name"] for p in selected if p["strategy"] == strategy)):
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
    assert theirs["lit_ft"]["version"] == 1 + (case.in_parts or strategy == "two_nodes")
    assert tiny.largest_difference(theirs["state_dict"], ours["state_dict"]) < case.tolerance
    if case.tolerance > 1e-5:  # such a bound may be wider than all that the steps changed
        start = tiny.weights(MemoryConfig(root, folder).parts(case)[1])
        assert tiny.update_error(start, theirs["state_dict"], ours["state_dict"]) < min(0.015, 10 * case.tolerance)
    states = [
        {
            f"{n}/{key}": torch.as_tensor(value)
            for n, state in c["optimizer_states"][0].items()
            for key, value in state.items()
        }
        for c in (theirs, ours)
    ]
    assert {key: value.shape for key, value in states[0].items()} == {
        key: value.shape for key, value in states[1].items()
    }
    if case.tolerance == 1e-5 and name != "galore":  # a singular vector's sign is free
        assert tiny.largest_difference(*states) < 1e-5
