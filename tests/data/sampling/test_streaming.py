"""Training on sources that are never read whole."""

import itertools

import datasets
import pytest

from lit_ft import CausalLM, Checkpoints, EarlyStopWithRestart, FineTuneData, UsageError
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.sampling.collate import pad_right
from tests import tiny
from tests.callbacks.test_early_stop import Scripted
from tests.training.helpers import KillAt, Killed, fit

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = tiny.rows(24)


def trained_ids(llama, train, steps, **options):
    seen = []

    def collate(sequences, pad_id):
        seen.append(sorted(sequence.id for sequence in sequences))
        return pad_right(sequences, pad_id)

    tiny.trainer(max_steps=steps).fit(
        CausalLM(llama), FineTuneData(train, batch_size=4, train_collator=collate, **options)
    )
    return seen


@pytest.mark.slow
def test_a_stream_has_the_steps_of_the_whole_set_or_a_seeded_order_of_them(llama):
    path = tiny.write_jsonl("rows.jsonl", ROWS)
    whole = trained_ids(llama, path, 6, shuffle=False)
    for source in (path, datasets.Dataset.from_list(ROWS).to_iterable_dataset(3)):
        assert trained_ids(llama, source, 6, shuffle=False, streaming=True) == whole
        first, again, other = (trained_ids(llama, source, 12, streaming=True, seed=seed) for seed in (0, 0, 1))
        assert first == again != other and first[:6] not in (whole, first[6:])
        assert sorted(itertools.chain(*first[6:])) == sorted(itertools.chain(*whole))


@pytest.mark.slow
def test_sets_are_mixed_by_weight_and_an_endless_one_is_not_read_to_its_end(llama):
    endless = datasets.IterableDataset.from_generator(
        lambda: ({"id": "x", "text": "the cat"} for _ in itertools.count())
    )
    steps = trained_ids(llama, {"a": ROWS, "b": endless}, 5, streaming=True, weights={"a": 1, "b": 3})
    assert [step.count("x") for step in steps] == [3] * 5


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.slow
def test_a_resume_is_exact_and_encodes_nothing_that_was_consumed(llama, restarts, monkeypatch):
    def run(folder, *callbacks):
        scripted = []
        if restarts:
            scripted = [Scripted([5, 4, 3, 9], [1]), EarlyStopWithRestart("val/val/scripted", patience=2)]
        data = {
            "train": [{"text": row["completion"] * 3} for row in ROWS],
            "streaming": True,
            "max_length": 16,
            "val": [{"text": "the cat"}],
        }
        options = {"max_steps": 8, "val_check_interval": 2, "ckpt_path": "last"}
        return tiny.weights(
            fit(llama, folder, [*scripted, Checkpoints(every_steps=1), *callbacks], data=data, **options)
        )

    unbroken = run("unbroken")
    encoded = []
    for_training = Encoder.for_training
    with pytest.raises(Killed):
        run("run", KillAt(7))
    monkeypatch.setattr(Encoder, "for_training", lambda *arguments: encoded.append(1) or for_training(*arguments))
    assert tiny.largest_difference(run("run"), unbroken) == 0 and 0 < len(encoded) <= 4


def test_what_a_stream_cannot_do_is_refused_and_its_cuts_are_told(llama, capsys):
    with pytest.raises(UsageError, match=r"needs trainer.max_steps"):
        trained_ids(llama, ROWS, -1, streaming=True)
    with pytest.raises(UsageError, match=r"takes no data.val_split"):
        FineTuneData(ROWS, streaming=True, val_split=2)
    trained_ids(llama, [{"prompt": "the", "completion": " cat sat on a mat"}], 3, streaming=True, max_length=4)
    assert "10 rows cut so far. train row 1: cut from 8 to 4 tokens" in capsys.readouterr().err
