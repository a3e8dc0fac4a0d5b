import random
from collections import Counter

import numpy as np
import pytest

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.sampling.collate import pad_left, pad_right
from lit_ft.data.sampling.loaders import EvalLoader, LoaderConfig, TrainLoader
from lit_ft.data.sampling.plan import Plan, assign
from tests import tiny
from tests.data.helpers import load, marked, sequences


def trained_rows(batch):
    rows = zip(batch.inputs["input_ids"], batch.inputs["attention_mask"].bool(), batch.labels, strict=True)
    return [tuple(ids[real].tolist()) for ids, real, labels in rows if (labels != -100).any()]


@pytest.mark.parametrize("seed", range(20))
def test_any_division_of_a_step_has_the_same_examples_and_count(seed):
    rng = random.Random(seed)
    ranks, micro_batches, batch_size = (rng.randint(1, 3) for _ in range(3))
    data = load(tiny.rows(rng.randint(1, 30), seed)).sets["train"]
    plan = Plan([len(data[0])], ranks * micro_batches * batch_size, seed)
    whole = list(TrainLoader(data, plan, LoaderConfig(plan.step_size, 1), pad_right))
    assigned = [
        list(TrainLoader(data, plan, LoaderConfig(batch_size, 1, rank, ranks, micro_batches), pad_right))
        for rank in range(ranks)
    ]
    assert {len(batches) for batches in assigned} == {len(whole) * micro_batches}
    for step, batch in enumerate(whole):
        shares = [share for batches in assigned for share in batches[step * micro_batches :][:micro_batches]]
        assert Counter(row for share in shares for row in trained_rows(share)) == Counter(trained_rows(batch))
        assert {share.step_totals["loss"]["tokens"] for share in shares} == {int((batch.labels != -100).sum())}
        assert max(len(share) for share in shares) <= batch_size
    assert sum(len(batch) for batch in whole) == len(data[0])


@pytest.mark.parametrize(("rows", "ranks"), [(1, 3), (7, 2), (12, 3)])
def test_evaluation_assigns_each_row_once_and_every_rank_as_many_batches(rows, ranks):
    [data] = load(tiny.rows(rows)).sets["train"]
    assigned = [list(EvalLoader(data, LoaderConfig(2, 1, rank, ranks), pad_right, pad_left)) for rank in range(ranks)]
    assert len({len(batches) for batches in assigned}) == 1
    batches = [batch for batches in assigned for batch in batches]
    assert sorted((query.number, query.id) for b in batches for query in b.queries) == [
        (i, f"r{i}") for i in range(rows)
    ]
    assert sum(len(trained_rows(batch.scored)) for batch in batches) == rows


def test_the_order_follows_from_the_seed_and_the_epoch():
    orders = [tuple(Plan([20], 4, seed).epoch(epoch)) for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))]
    assert orders[0] == orders[1] and len(set(orders)) == 3
    assert Plan([5], 2, 0, shuffle=False).epoch(3).tolist() == [0, 1, 2, 3, 4]


def test_a_restart_changes_only_the_order_still_to_come():
    before, after = Plan([20], 4, 0), Plan([20], 4, 0, reshuffles=[(1, 2)])
    assert (before.epoch(0) == after.epoch(0)).all() and (before.epoch(1)[:8] == after.epoch(1)[:8]).all()
    assert (before.epoch(1) != after.epoch(1)).any() and (before.epoch(2) != after.epoch(2)).any()
    assert sorted(after.epoch(1)) == list(range(20))


def test_weights_set_the_shares_and_no_example_is_starved():
    plan = Plan([90, 10], 4, 0, weights=[1, 1])
    assert (plan.epoch(0) >= 90).sum() == 50
    assert np.bincount(np.concatenate([plan.epoch(epoch) for epoch in range(9)])).tolist() == [5] * 90 + [45] * 10
    with pytest.raises(UsageError, match="The sets are a, b"):
        load({"a": tiny.rows(2), "b": tiny.rows(2)}, weights={"a": 1, "c": 1})


def test_val_split_holds_out_whole_rows_by_the_seed():
    rows = [{"id": index, "text": " ".join(tiny.WORDS)} for index in range(20)]

    def ids(stage, **options):
        return {sequence.id for sequence in sequences(load(rows, max_length=8, val_split=0.25, **options), stage)}

    assert len(ids("val")) == 5 and ids("val") | ids("train") == set(range(20)) and not ids("val") & ids("train")
    assert ids("val") == ids("val", seed=0) != ids("val", seed=1)
    assert len(ids("val", eval_size=3)) == 3


def test_the_end_token_is_trained_although_it_is_the_pad_token_too():
    batch = pad_right(sequences(load([{"text": "the"}, {"text": "the cat sat"}])), pad_id=1)
    assert batch["input_ids"][0].tolist()[2:] == [1, 1, 1]
    assert batch["labels"][0].tolist()[2:] == [1, -100, -100]


def first_reply_token_only(sequences, pad_id):
    batch = pad_right(sequences, pad_id)
    batch["labels"][(batch["labels"] != -100).cumsum(1) > 1] = -100
    return batch


def test_a_collator_that_changes_the_labels_is_still_normalised_by_the_step(llama):
    def fit(accumulation, **options):
        module = CausalLM(llama, optim={"name": "sgd", "lr": 0.1})
        data = FineTuneData(tiny.rows(6), batch_size=6 // accumulation, **options)
        tiny.trainer(accumulate_grad_batches=accumulation).fit(module, data)
        return tiny.weights(module), next(iter(data.train_dataloader())).step_totals["loss"]["tokens"]

    (whole, count), (split, _) = (fit(accumulation, train_collator=first_reply_token_only) for accumulation in (1, 3))
    assert count == 6
    assert tiny.largest_difference(whole, split) < 1e-6 < tiny.largest_difference(whole, fit(1)[0])


def test_generation_sees_left_padded_prompts_and_no_target(llama):
    seen = []

    def collator(sequences, pad_id):
        seen.append(pad_left(sequences, pad_id))
        return seen[-1]

    rows = [{"prompt": "the", "completion": " moon"}, {"prompt": "the red cat", "completion": " moon"}]
    module = CausalLM(llama, generation={"max_new_tokens": 1})
    tiny.trainer().test(module, FineTuneData(test=rows, test_collator=collator), verbose=False)
    assert module.tokenizer.batch_decode(seen[0]["input_ids"]) == ["</s></s><s>the", "<s>the red cat"]
    assert (module.tokenizer.padding_side, module.tokenizer.pad_token) == ("right", None)


def test_workers_give_the_same_batches():
    data = load(tiny.rows(9)).sets["train"]
    batches = [
        list(TrainLoader(data, Plan([9], 4, 0), LoaderConfig(2, 1, micro_batches=2, workers=n), pad_right))
        for n in (0, 2)
    ]
    assert [trained_rows(b) for b in batches[0]] == [trained_rows(b) for b in batches[1]]


def test_the_cache_is_used_until_anything_changes(monkeypatch, tmp_path):
    calls, encode = [], Encoder.for_training
    monkeypatch.setattr(Encoder, "for_training", lambda *arguments: calls.append(1) or encode(*arguments))
    monkeypatch.setenv("LIT_FT_CACHE", str(tmp_path / "cache"))
    path = tiny.write_jsonl("a.jsonl", [{"prompt": "a", "completion": "b"}])
    assert marked(path) == marked(path) and len(calls) == 1
    marked(path, max_length=9)
    marked(path, tiny.tokenizer(eos_token="<s>"))
    marked(path, tiny.tokenizer(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"))
    assert marked(tiny.write_jsonl(path, [{"prompt": "a", "completion": "c"}])) == ["<s>a⟦c</s>⟧"]
    assert len(calls) == 5


@pytest.mark.parametrize("seed", range(20))
def test_assignment_gives_each_example_once_and_ranks_about_equal_tokens(seed):
    rng = random.Random(seed)
    ranks, micro_batches, batch_size = (rng.randint(1, 4) for _ in range(3))
    examples = [[index] * rng.randint(1, 50) for index in range(rng.randint(0, ranks * micro_batches * batch_size))]
    assignment = assign(examples, ranks, micro_batches, batch_size)
    assert sorted(index for rank_batches in assignment for batch in rank_batches for index in batch) == list(
        range(len(examples))
    )
    assert max(len(batch) for rank_batches in assignment for batch in rank_batches) <= batch_size
    loads = [sum(len(examples[index]) for batch in rank_batches for index in batch) for rank_batches in assignment]
    assert max(loads) - min(loads) <= 50


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 1), (1, 2)])
def test_examples_with_a_common_prefix_are_assigned_together(ranks, micro_batches):
    examples = [[kind] * 100 + [9] * extra + [8] for extra, kind in enumerate([1, 2, 2, 1, 1, 2, 2, 1])]
    batches = [batch for rank_batches in assign(examples, ranks, micro_batches, 4) for batch in rank_batches]
    assert [len({examples[index][0] for index in batch}) for batch in batches] == [1, 1]
