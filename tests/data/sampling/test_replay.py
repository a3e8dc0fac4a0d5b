import random

import numpy as np
import pytest

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sampling.plan import Plan
from tests import tiny


@pytest.mark.parametrize("seed", range(30))
def test_every_step_has_its_share_and_every_own_example_comes_once(seed):
    rng = random.Random(seed)
    size, step_size, memory, share = rng.randint(1, 90), rng.randint(1, 12), rng.randint(1, 9), rng.randint(1, 70) / 100
    plan = Plan([size], step_size, seed, replay_size=memory, replay_share=share, reshuffles=[(1, 2)])
    replayed = []
    for epoch in range(3):
        order = plan.epoch(epoch)
        assert sorted(order[order < size]) == list(range(size))
        for step in range(plan.steps):
            examples = plan.step(order, step)
            assert abs((examples >= size).sum() - share * len(examples)) < 1
        replayed += list(order[order >= size] - size)
    assert np.ptp(np.bincount(np.array(replayed, dtype=int), minlength=memory)) <= 1
    unrestarted = Plan([size], step_size, seed, replay_size=memory, replay_share=share).epoch(1)
    assert list(plan.epoch(1)[: 2 * step_size]) == list(unrestarted[: 2 * step_size])


def trained_ids(llama, **options):
    seen = []

    def collate(sequences, pad_id):
        seen.extend(sequence.id for sequence in sequences)
        return pad_right(sequences, pad_id)

    old = [{**row, "id": f"old{index}"} for index, row in enumerate(tiny.rows(40, seed=1))]
    data = FineTuneData(**{"train": tiny.rows(30), "replay": old, "train_collator": collate, **options})
    tiny.trainer(max_epochs=2).fit(CausalLM(llama), data)
    return [name for name in seen if name.startswith("old")], data


@pytest.mark.slow
def test_the_memory_is_bounded_and_seeded(llama):
    replayed, _ = trained_ids(llama, replay_memory=0.1)
    assert (len(replayed), len(set(replayed))) == (20, 4)
    assert set(replayed) == set(trained_ids(llama, replay_memory=4, batch_size=3)[0])
    assert set(replayed) != set(trained_ids(llama, replay_memory=4, seed=1)[0])


def test_rows_that_were_held_out_are_not_replayed(llama):
    _, data = trained_ids(llama, replay=tiny.rows(30), val_split=10)
    assert sorted([*data.sets["val"][0].rows, *data.sets["replay"][0].rows]) == list(range(30))


def test_a_share_without_data_is_refused(llama):
    with pytest.raises(UsageError, match="nothing to replay"):
        trained_ids(llama, replay=None, replay_share=0.1)
