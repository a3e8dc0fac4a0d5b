"""Run one combination to its end, by its way of resuming. As a script, this is one of two ranks that run several."""

import json
import os
import re
import signal
import sys
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from lightning import Callback

from lit_ft import Checkpoints, FineTuneData, UsageError
from lit_ft.cli import main
from lit_ft.reporting import report
from tests import tiny, tiny_classifier
from tests.parallel.cases import as_if_large
from tests.search import choices
from tests.search.choices import STEP_ROWS, STEPS, Combination
from tests.search.material import Material
from tests.training.helpers import KillAt, Killed

# Adam turns rounding noise in a gradient near zero into a whole step, unless its epsilon is well above that noise.
# The schedule is constant after its warm-up, so that a run that is made longer has had the same learning rates.
_OPTIM = {"lr": 3e-3, "weight_decay": 0.1, "warmup": 2, "schedule": "constant", "args": {"eps": 1e-4}}
_INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class TerminateAt(Callback):
    """Sends its process SIGTERM during a step, as a scheduler does."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step + 1 == self.step and trainer.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)


class Run:
    """Builds the module, data and trainer of a combination, anew at each call."""

    def __init__(self, root, combination, folder=None):
        self.root = root
        self.combination = combination
        self.material = Material(root, combination)
        self.folder = folder or Path(root, "runs", "-".join(combination))
        self.division = choices.DIVISIONS[combination.division]
        self.ranks = 2 if self.division.strategy else 1
        self.guard = choices.GUARDS[combination.guard]
        self.stop_step = 1 + zlib.crc32(str(combination).encode()) % (STEPS - 1)
        """How many steps the run has taken when it is interrupted."""

    def objective(self):
        return choices.OBJECTIVES[self.combination.objective].build(self.material)

    def loss_options(self):
        if not self.material.is_classifier:
            return {"objective": self.objective(), "generation": {"max_new_tokens": 3}}
        needs_classes = self.material.kind.endswith("classification") and self.combination.reading != "cached"
        return {"labels": tiny_classifier.CLASSES} if needs_classes else {}

    def module(self):
        return self.material.module_class(
            self.material.start,
            quantize=choices.QUANTIZATIONS[self.combination.quantization],
            optim=_OPTIM,
            **self.loss_options(),
            **choices.ADAPTERS[self.combination.adapter],
            **self.division.model,
        )

    def data(self):
        return FineTuneData(
            self.material.train,
            self.material.val,
            replay=self.material.replay if self.guard.replays else None,
            batch_size=STEP_ROWS // (self.ranks * self.division.accumulation),
            max_length=128,
            **choices.READINGS[self.combination.reading],
        )

    def callbacks(self):
        # Under int8's rounding, a label that the Fisher samples may fall either way, and it has few of them.
        labels = "empirical" if self.combination.quantization == "int8" else "sampled"
        reference = self.material.replay if self.material.is_classifier else self.material.general
        ewc_options = {"reference": reference, "examples": 3, "labels": labels}
        return [*self.guard.callbacks(ewc_options), Checkpoints(every_steps=1)]

    def trainer(self, callbacks, steps=STEPS):
        return tiny.trainer(
            self.folder,
            callbacks=callbacks,
            strategy=self.division.strategy or "auto",
            devices=self.ranks,
            accumulate_grad_batches=self.division.accumulation,
            gradient_clip_val=0.5,
            max_epochs=-1,
            max_steps=steps,
            val_check_interval=2 * self.division.accumulation,
            check_val_every_n_epoch=None,
            enable_model_summary=False,
        )

    def fit(self, *more_callbacks, steps=STEPS):
        """Train with new objects, from the run's last checkpoint if it has one."""
        module = self.module()
        self.trainer([*self.callbacks(), *more_callbacks], steps).fit(module, self.data(), ckpt_path="last")
        return module

    def fit_until_killed(self):
        with pytest.raises(Killed):
            self.fit(KillAt(self.stop_step))


def unbroken(run):
    run.fit()


def killed(run):
    run.fit_until_killed()
    run.fit()


def terminated(run):
    with suppress(SystemExit):
        run.fit(TerminateAt(run.stop_step))
        raise AssertionError("SIGTERM did not stop the run")
    run.fit()


def extended(run):
    """The run finishes and exports its model, and is then made longer."""
    run.fit(steps=2)
    run.fit()


def notebook(run):
    """One module, one data module and one set of callbacks are interrupted, score their checkpoint, and go on."""
    module, data, callbacks = run.module(), run.data(), run.callbacks()
    with pytest.raises(Killed):
        run.trainer([*callbacks, KillAt(run.stop_step)]).fit(module, data)
    scoring = Run(run.root, run.combination, run.folder.with_name(f"{run.folder.name}-scored"))
    scoring.trainer([]).validate(module, data, ckpt_path=max(run.folder.glob("checkpoints/*")), verbose=False)
    run.trainer(callbacks).fit(module, data, ckpt_path="last")


def loaded(run):
    """The checkpoint supplies the module, with any objective but those that run a user's code."""
    run.fit_until_killed()
    checkpoint = max(run.folder.glob("checkpoints/*"))
    own_objective = {"objective": run.objective()} if run.combination.objective.startswith("sampled") else {}
    module = run.material.module_class.load_from_checkpoint(checkpoint, **own_objective)
    run.trainer(run.callbacks()).fit(module, run.data(), ckpt_path=checkpoint)


def _class_path(instance):
    return f"{type(instance).__module__}.{type(instance).__name__}"


def command_line(run):
    """The command names only the run's folder, and what `config.yaml` leaves out because it isn't lit-ft's."""
    run.fit_until_killed()
    arguments = ["--trainer.default_root_dir", str(run.folder), "--ckpt_path", "last", "--drift", "false"]
    for callback in run.callbacks():
        if not _class_path(callback).startswith("lit_ft"):
            arguments += ["--trainer.callbacks+", _class_path(callback)]
    if run.combination.objective == "sampled":
        arguments += ["--model.objective", _class_path(run.objective())]
    main(["fit", *arguments])


def begin_elsewhere(run):
    """Take the first steps of a `moved` run as one padded batch in one process, and save them as a large run does."""
    with as_if_large():
        Run(run.root, run.combination._replace(division="padded"), run.folder).fit_until_killed()


def moved(run):
    """The run goes on from the checkpoint of `begin_elsewhere`."""
    assert list(run.folder.glob("checkpoints/*"))
    run.fit()


def describe_fault():
    """Return the traceback of the exception at hand, without the frames of torch and Lightning."""
    lines = traceback.format_exception(sys.exception())
    return "".join(line for line in lines if not re.match(r' *File ".*/site-packages/(torch|lightning)/', line))


def outcome_of(action, run):
    """Call `action(run)`, and return `ran`, a refusal, or a traceback. An error after a step is no refusal."""
    checkpoints = set(run.folder.glob("checkpoints/*"))
    try:
        action(run)
    except UsageError as error:
        if set(run.folder.glob("checkpoints/*")) == checkpoints:
            return f"refused: {error}"
        return describe_fault()
    except SystemExit as exit:
        if exit.code in _INTERRUPTED:  # a run takes the search's own Ctrl-C for a request to stop
            raise
        return describe_fault()
    except (Exception, pytest.fail.Exception):
        return describe_fault()
    return "ran"


def finish(run):
    """Bring a run to its end, with the function above that is named after its way of resuming."""
    globals()[run.combination.resume](run)


if __name__ == "__main__":
    report.write_report = lambda folder: None
    for name in sys.argv[2:]:
        outcome = outcome_of(finish, Run(sys.argv[1], Combination(*name.split(","))))
        print("CASE", json.dumps([name, outcome]), flush=True)
        if outcome.startswith("Traceback"):  # the ranks are no longer in step
            os._exit(1)
