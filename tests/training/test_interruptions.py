"""A run copes with signals, a second writer and a full disk."""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from lightning import Callback

from lit_ft import CausalLM, FineTuneData, PredictionWriter, UsageError
from tests import tiny
from tests.processes import python
from tests.training.helpers import fit, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")


class During(Callback):
    """Calls `action` once, at the start of the second batch."""

    def __init__(self, action):
        self.action = action

    def on_train_batch_start(self, trainer, module, batch, index, *_):
        if index == 1 and self.action:
            action = self.action
            self.action = None
            action()

    on_predict_batch_start = on_test_batch_start = on_train_batch_start


def answer(llama, stage="predict", folder="run", callbacks=(), **writer):
    """Write the answers to six rows with `trainer.predict` or `trainer.test`, whichever `stage` names."""
    module = CausalLM(llama, generation={"max_new_tokens": 4})
    data = FineTuneData(**{stage: tiny.rows(6)}, batch_size=2)
    trainer = tiny.trainer(folder, callbacks=[PredictionWriter(**writer), *callbacks])
    getattr(trainer, stage)(module, data)


@contextmanager
def full_disk(size=64):
    """Yield a function after whose call the kernel lets no file grow past `size` bytes, until the block ends."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def ctrl_c():
    """Install Python's default handler for Ctrl-C, and check that the test leaves it in place."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_saves_and_says_so(llama, capsys, ctrl_c):
    with pytest.raises(SystemExit, match="130"):
        fit(llama, "run", [During(lambda: signal.raise_signal(signal.SIGINT))])
    assert saved_steps("run")[-1] == 1
    assert "stopped by Ctrl-C after step 1. ckpt_path=last resumes it after step 1." in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_ctrl_c_ends_at_once(llama):
    twice = "lambda: [signal.raise_signal(2), signal.raise_signal(2), print('went on')]"
    start = f"from {__name__} import *; signal.signal(2, signal.default_int_handler)"
    done = python("-c", f"{start}; fit({llama!r}, 'run', [During({twice})])")
    assert done.returncode == -signal.SIGINT and "went on" not in done.stdout and "Press Ctrl-C again" in done.stderr
    fit(llama, "run", ckpt_path="last")  # it left no stale lock


@pytest.mark.parametrize("stage", ["predict", "test"])
def test_sigterm_ends_generation_and_leaves_the_earlier_file(llama, stage):
    answer(llama, stage)
    before = Path(f"run/predictions/{stage}.jsonl").read_bytes()
    with pytest.raises(SystemExit, match="143"):
        answer(llama, stage, callbacks=[During(lambda: signal.raise_signal(signal.SIGTERM))])
    assert [path.read_bytes() for path in Path("run/predictions").iterdir()] == [before]


@pytest.mark.slow
def test_last_without_a_checkpoint_says_that_it_starts_anew(llama, capsys):
    fit(llama, "run", ckpt_path="last", max_epochs=1)
    assert "has no checkpoint yet, so the run starts from the beginning" in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_and_a_file_of_predictions_have_one_writer(llama):
    def refused(second):
        """Return callbacks that start `second` in the middle of a run, and check that it is refused."""

        def attempt():
            with pytest.raises(UsageError, match="Another process is writing to"):
                second()
            seen.append(second)

        return [During(attempt)]

    seen = []
    fit(llama, "run", refused(lambda: fit(llama, "run", ckpt_path="last")), max_epochs=1)
    answer(llama, callbacks=refused(lambda: answer(llama)))

    other_module = CausalLM(llama, generation={"max_new_tokens": 1})
    other_data = FineTuneData(predict=tiny.rows(2))

    def predict_from_another_folder():
        tiny.trainer("b", callbacks=PredictionWriter("run/predictions")).predict(other_module, other_data)

    answer(llama, callbacks=refused(predict_from_another_folder))
    assert len(seen) == 3 and len(tiny.read_jsonl("run/predictions/predict.jsonl")) == 6
    assert not list(Path("run").rglob(".*"))


@pytest.mark.slow
def test_a_full_disk_is_an_error_without_a_traceback(llama, cli):
    fit(llama, "run", max_epochs=1)
    answer(llama)
    with full_disk() as fill:
        fill()
        with pytest.raises(UsageError, match=r"Could not write .*config.yaml: file too large. Make room"):
            fit(llama, "other")
        with pytest.raises(UsageError, match=r"Could not write .*predict.jsonl"):
            answer(llama, token_ids=True)
    with full_disk(4096) as fill:
        fill()
        status, _, message = cli("export", "run", "out", "--merge")
    assert status == 2 and "error: Could not write out" in message
    assert not os.path.lexists("out") and len(tiny.read_jsonl("run/predictions/predict.jsonl")) == 6
    assert not list(Path().rglob(".*"))


def test_sigterm_on_a_full_disk_promises_no_resume(llama, capsys):
    def fill_and_terminate():
        fill()
        signal.raise_signal(signal.SIGTERM)

    with full_disk(8192) as fill, pytest.raises(SystemExit):
        fit(llama, "run", [During(fill_and_terminate)], data={"val": None})
    assert "after step 1. It has no checkpoint." in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["-c", "bad.yaml"], ["--config=bad.yaml"]])
def test_a_mistake_in_yaml_names_its_file_and_line(cli, flags):
    Path("bad.yaml").write_text("model:\n  lora:\n    r: 4\n   alpha: 2\n")
    status, _, message = cli("fit", *flags)
    assert status == 2 and message.startswith("error: bad.yaml line 4: not valid YAML")
