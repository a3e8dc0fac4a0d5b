"""Run combinations, and say of each whether it equals its simplest run, is refused, or shows a fault."""

import math
import shutil
import subprocess
from contextlib import chdir, suppress
from pathlib import Path

import torch
from lightning import Callback
from safetensors.torch import load_file

from lit_ft.cli import export
from tests import reference, tiny
from tests.parallel.test_matrix import outcomes_in
from tests.processes import together
from tests.search import choices, runs
from tests.search.runs import Run, describe_fault, outcome_of
from tests.training.helpers import history

EQUAL = "equal"
SENSITIVE = "sensitive"
"""The run misses its tolerance, but is within `_ROUNDING_MARGIN` times what one rounding error does to the simplest."""
_ROUNDING_MARGIN = 10
_TOLERANCE = 1e-3
"""How far a run may be from the simplest one. For weights it is a share of how far that run moved them."""
_SMALL_METRIC = 0.1
"""A metric's difference counts as a share of the metric, or of this if the metric is smaller."""
_INT8_TOLERANCE = 0.1
"""int8 rounds activations, and one at a rounding edge falls either way with the order of a sum."""
_SECONDS_FOR_EACH_ON_RANKS = 120


def _distance(first, second):
    assert first.keys() == second.keys()
    return float(torch.cat([(first[name].double() - second[name].double()).flatten() for name in first]).norm())


class UpdateSize(Callback):
    """Measures how far a fit moves the trained weights."""

    def on_train_start(self, trainer, module):
        self.start = tiny.weights(module)

    def on_train_end(self, trainer, module):
        self.size = _distance(self.start, tiny.weights(module))


class Nudge(Callback):
    """Changes the weights by about one rounding error before the first step. Frozen layers round too."""

    @torch.no_grad()
    def on_train_start(self, trainer, module):
        for weight in module.model.parameters():
            if weight.dtype == torch.float32:
                weight += torch.finfo().eps * weight * torch.randn_like(weight)


def _assert_export_is_the_model(run, module):
    """Check that the run's export has the logits of its module, and so has an adapter once it is merged."""

    def assert_same_logits(folder, **options):
        exported = run.material.module_class(str(folder), **options)
        actual, expected = reference.logits(exported.model), reference.logits(module.model)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=lambda text: f"{folder.name}: {text}")

    quantize = choices.QUANTIZATIONS[run.combination.quantization]
    assert_same_logits(run.folder / "model", quantize=quantize)
    if module.engine.spec.has_adapter and quantize != "int8":  # a merged model doesn't round its activations
        export.main("export", [str(run.folder), str(run.folder / "merged"), "--merge", "--dtype", "fp32"])
        assert_same_logits(run.folder / "merged")


def _simplest_of(run, name):
    simplest = Run(run.root, run.combination.simplest(), run.folder.with_name(name))
    shutil.rmtree(simplest.folder, ignore_errors=True)
    return simplest


def _largest_gap(folder, expected, update_size, is_int8):
    """Return the largest relative difference between two runs' folders, and what it is in."""
    gaps = {"the weights": _distance(tiny.exported(folder), tiny.exported(expected)) / update_size}

    for metrics, wanted in zip(history(folder), history(expected), strict=True):
        assert metrics.keys() == wanted.keys()
        for name, value in wanted.items():
            may_flip = is_int8 and "accuracy" in name  # a prediction near a tie may fall either way
            if not (may_flip or (math.isnan(value) and math.isnan(metrics[name]))):
                place = f"{name} at step {wanted['step']:.0f}, which is {metrics[name]} and not {value}"
                gaps[place] = abs(metrics[name] - value) / max(abs(value), _SMALL_METRIC)

    if (expected / "ewc.safetensors").exists():
        state, wanted = (load_file(run / "ewc.safetensors") for run in (folder, expected))
        for kind in ("fisher", "anchor"):
            zeros = {name: torch.zeros_like(tensor) for name, tensor in wanted.items() if name.startswith(kind)}
            of_kind = ({name: tensors[name] for name in zeros} for tensors in (state, wanted))
            gaps[f"EWC's {kind}"] = tiny.update_error(zeros, *of_kind)

    return max((math.inf if math.isnan(gap) else gap, place) for place, gap in gaps.items())


def _compare_with_simplest(run):
    """Return `EQUAL` or `SENSITIVE`, or fail an assertion."""
    simplest, update = _simplest_of(run, "simplest"), UpdateSize()
    _assert_export_is_the_model(simplest, simplest.fit(update))

    is_int8 = run.combination.quantization == "int8"
    gap, place = _largest_gap(run.folder, simplest.folder, update.size, is_int8)
    if gap < (_INT8_TOLERANCE if is_int8 else _TOLERANCE):
        return EQUAL

    nudged = _simplest_of(run, "nudged")
    nudged.fit(Nudge())
    gap_from_rounding, _ = _largest_gap(nudged.folder, simplest.folder, update.size, is_int8)
    message = f"The runs differ by {gap:.2g} in {place}. Rounding alone gives {gap_from_rounding:.2g}."
    assert gap < _ROUNDING_MARGIN * gap_from_rounding, message
    return SENSITIVE


def _begin(run):
    """Do what comes before the run's own processes start."""
    run.material.write()
    if run.combination.resume == "moved":
        runs.begin_elsewhere(run)


def _finish_on_ranks(root, combinations):
    """Run the combinations on two ranks, and return their outcomes. After a fault, the rest get a new launch."""
    outcomes = {}
    while waiting := [str(combination) for combination in combinations if str(combination) not in outcomes]:
        with chdir(root), suppress(subprocess.TimeoutExpired):
            ranks = [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}]
            timeout = _SECONDS_FOR_EACH_ON_RANKS * len(waiting)
            together(ranks, "-m", "tests.search.runs", root, *waiting, timeout=timeout)
        by_rank = [outcomes_in(Path(root, f"process-{rank}.out").read_text()) for rank in (0, 1)]
        for name in waiting:
            no_answer = "A rank hung or died:\n" + Path(root, "process-0.err").read_text()[-2000:]
            of_ranks = [outcome.get(name, no_answer) for outcome in by_rank]
            kinds = {outcome.partition(":")[0] for outcome in of_ranks}
            if kinds not in ({"ran"}, {"refused"}):
                outcomes[name] = "On two ranks:\n" + "\n".join(dict.fromkeys(of_ranks))
                break
            outcomes[name] = of_ranks[0]
    return {combination: outcomes[str(combination)] for combination in combinations}


def verdicts(root, combinations):
    """Yield each combination with `EQUAL`, `SENSITIVE`, `refused: ` and the reason, or the description of a fault."""

    def compared(run, outcome):
        if outcome != "ran":
            return outcome
        try:
            return _compare_with_simplest(run)
        except Exception:
            return describe_fault()

    on_ranks = []
    for combination in combinations:
        run = Run(root, combination)
        outcome = outcome_of(_begin, run)
        if outcome != "ran":
            yield combination, outcome
        elif run.ranks > 1:
            on_ranks.append(combination)
        else:
            yield combination, compared(run, outcome_of(runs.finish, run))
    for combination, outcome in _finish_on_ranks(root, on_ranks).items():
        yield combination, compared(Run(root, combination), outcome)
