"""What a stream holds after the first rows, which alone are checked before training."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from lit_ft import CausalLM, Checkpoints, FineTuneData, UsageError
from lit_ft.data import finetune
from tests import tiny
from tests.training.helpers import KillAt, Killed, fit, saved_steps

pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.slow]
ROWS = [{"text": f"the cat {number:02}"} for number in range(24)]
DIALOGUE = {"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "cat"}]}
PAIR = {"prompt": "the", "chosen": " cat", "rejected": " mat"}


@pytest.fixture(autouse=True)
def few_first_rows(monkeypatch):
    monkeypatch.setattr(finetune, "_STREAMING_SAMPLE_ROWS", 2)


def stream(llama, folder, changes=None, callbacks=(), data=None, **options):
    """Train six steps of four rows on `ROWS`, with `changes` by index, or resume that. Return the weights."""
    path = tiny.write_jsonl("rows.jsonl", [(changes or {}).get(index, row) for index, row in enumerate(ROWS)])
    data = {"train": path, "val": None, "streaming": True, "shuffle": False, "max_length": 64, **(data or {})}
    options = {"max_steps": 6, "max_epochs": -1, "ckpt_path": "last", **options}
    return tiny.weights(fit(llama, folder, callbacks, data=data, **options))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_is_refused_if_rows_that_were_trained_have_changed(llama, shuffle):
    with pytest.raises(Killed):
        stream(llama, "run", None, [Checkpoints(every_steps=1), KillAt(3)], {"shuffle": shuffle})
    same_size = {index: {"text": f"the mat {index:02}"} for index in range(2, 24)}
    with pytest.raises(UsageError, match="the 12 rows read before step 4 changed"):
        stream(llama, "run", same_size, data={"shuffle": shuffle})


@pytest.mark.parametrize("bad_row", [{"prompt": "the"}, PAIR], ids=["broken", "of another kind"])
def test_a_late_bad_row_ends_the_run_with_a_save_from_which_it_resumes_once_fixed(llama, bad_row, capsys):
    with pytest.raises(UsageError, match=r"rows.jsonl row 14: .*bad_rows=skip"):
        stream(llama, "run", {13: bad_row})
    assert saved_steps("run") == [3]
    assert "ckpt_path=last resumes after step 3" in capsys.readouterr().err
    assert tiny.largest_difference(stream(llama, "run"), stream(llama, "unbroken")) == 0
    assert "The streamed files have changed in size" in capsys.readouterr().err


def test_late_dialogues_and_skipped_rows_reach_the_export_and_the_record_through_a_resume(llama):
    assert AutoTokenizer.from_pretrained(llama).chat_template is None
    changes = {4: DIALOGUE, 5: PAIR, 20: {"prompt": "the"}}
    with pytest.raises(Killed):
        stream(llama, "run", changes, [Checkpoints(every_steps=1), KillAt(3)], {"bad_rows": "skip"})
    stream(llama, "run", changes, data={"bad_rows": "skip"})

    assert "### Assistant" in AutoTokenizer.from_pretrained("run/model").chat_template
    [train] = json.loads(Path("run/run.json").read_text())["data"]
    assert [(note["action"], note["place"]) for note in train["notes"]] == [
        ("skipped", "rows.jsonl row 6"),
        ("skipped", "rows.jsonl row 21"),
    ]


@pytest.mark.parametrize(
    "options",
    [{"limit_train_batches": 10}, {"limit_train_batches": 0.34, "reload_dataloaders_every_n_epochs": 1}],
    ids=["number", "fraction"],
)
def test_a_batch_limit_divides_a_stream_into_epochs_and_repeats_no_row(llama, options):
    without_dropout = {"lora": {"r": 2}}  # its seed has the place in the epoch
    options = {**options, "model": without_dropout}
    unlimited = stream(llama, "unlimited", model=without_dropout)
    assert tiny.largest_difference(stream(llama, "limited", **options), unlimited) == 0
    with pytest.raises(Killed):
        stream(llama, "run", None, [Checkpoints(every_steps=1), KillAt(3)], **options)
    assert tiny.largest_difference(stream(llama, "run", **options), unlimited) == 0


def test_looking_at_the_batches_does_not_move_a_stream(llama):
    data = FineTuneData(ROWS, streaming=True, batch_size=2)
    tiny.trainer(max_steps=7).fit(CausalLM(llama), data)
    loader = data.train_dataloader()
    first, again = ([batch.labels.tolist() for batch in loader] for _ in range(2))
    assert first == again and len(first) == 7


def test_an_older_checkpoint_is_checked_by_the_size_of_its_files(llama):
    with pytest.raises(Killed):
        stream(llama, "run", None, [Checkpoints(every_steps=1), KillAt(1)])
    path = "run/checkpoints/step-00000001.ckpt"
    contents = torch.load(path)
    position = contents["lit_ft"]["stream"]
    contents["lit_ft"]["run"]["the size of the streamed files"] = position["file_sizes"]
    contents["lit_ft"]["stream"] = {key: position[key] for key in ("step", "place", "reshuffles")}
    torch.save(contents, path)
    with pytest.raises(UsageError, match="the size of the streamed files has changed"):
        stream(llama, "run", {2: {"text": "a longer row than before"}})
