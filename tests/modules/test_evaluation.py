import math

import pytest
import torch

from lit_ft import CausalLM, FineTuneData, PredictionWriter, UsageError
from lit_ft.metrics.text import TextMetric
from tests import reference, tiny


@torch.no_grad()
def plain_scores(folder, rows):
    model = reference.load(folder)
    loss = correct = tokens = 0
    for row in rows:
        ids, labels = reference.encode(tiny.tokenizer(), row)
        output = model(input_ids=ids, labels=labels)
        count = int((labels != -100).sum())
        loss += output.loss.item() * count
        tokens += count
        correct += int((output.logits[0, :-1].argmax(-1) == labels[0, 1:]).sum())
    return {"loss": loss / tokens, "perplexity": math.exp(loss / tokens), "token_accuracy": correct / tokens}


@pytest.mark.slow
def test_each_set_is_scored_apart_and_weighted_by_token(llama, tmp_path):
    sets = {"short": tiny.rows(5, 1, longest=2), "long": tiny.rows(7, 2)}
    module = CausalLM(llama, optim={"lr": 1e-2}, label_smoothing=0.3)
    trainer, data = tiny.trainer("run", max_epochs=6), FineTuneData(sets["long"], sets, batch_size=3)
    trainer.fit(module, data)
    [scores, _] = trainer.validate(module, data, verbose=False)
    for name, rows in sets.items():
        expected = plain_scores("run/model", rows)
        assert expected["token_accuracy"] > 0
        assert {score: scores[f"val/{name}/{score}"] for score in expected} == pytest.approx(expected, rel=1e-4)
    assert scores["val/loss"] == pytest.approx(plain_scores("run/model", sets["short"] + sets["long"])["loss"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "bloom", "mamba", "lfm2"])
def test_generation_in_a_batch_equals_one_at_a_time(saved, family):
    rows = tiny.rows(5)
    module = CausalLM(saved(family), generation={"max_new_tokens": 6})
    batches = tiny.trainer().predict(module, FineTuneData(predict=rows, batch_size=4))
    plain = reference.load(saved(family))
    predicted = {row.id: row.token_ids for batch in batches for row in batch}
    assert predicted == {row["id"]: reference.greedy(plain, tiny.tokenizer(), row["prompt"], 6) for row in rows}


def test_each_row_stops_by_itself_at_the_end_of_the_context():
    module = CausalLM(tiny.model("gpt2", n_positions=16), tokenizer=tiny.tokenizer(), generation={"min_new_tokens": 99})
    [batch] = tiny.trainer().predict(module, FineTuneData(predict=[{"prompt": "the"}, {"prompt": "the" + " cat" * 10}]))
    assert [len(row.token_ids) for row in batch] == [14, 4]


class Length(TextMetric):
    def score(self, prediction, target):
        return len(target)


@pytest.mark.slow
def test_a_learnt_answer_is_an_exact_match_and_the_model_stops(llama):
    rows = [{"prompt": "the sun is", "completion": " red"}, {"prompt": "the moon is", "completion": " very blue"}]
    tested = [rows[0], {**rows[1], "completion": " not blue"}]
    module = CausalLM(llama, optim={"lr": 1e-2}, metrics={"length": Length()})
    tiny.trainer(max_epochs=40).fit(module, FineTuneData(rows))
    [scores] = tiny.trainer("out").test(module, FineTuneData(test=tested), verbose=False)
    assert (scores["test/test/exact_match"], scores["test/test/rouge_l"], scores["test/test/length"]) == (
        0.5,
        0.75,
        6.5,
    )


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        ({"max_new_token": 5}, "Did you mean 'max_new_tokens'"),
        ({"temperature": 0.5}, "do_sample"),
        ({"max_length": 9}, "padding"),
    ],
)
def test_generation_options_that_would_not_take_effect_are_refused(llama, generation, message):
    with pytest.raises(UsageError, match=message):
        CausalLM(llama, generation=generation)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5, "min_new_tokens": 2}], ids=str)
@pytest.mark.slow
def test_decoding_on_the_tree_equals_generate_while_rows_finish_and_the_past_grows(saved, family, settings):
    widths = []

    def answers(packing, **more):
        module = CausalLM(saved(family), packing=packing, generation={"max_new_tokens": 40, **settings, **more})
        module.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].numel()))
        [batch] = tiny.trainer().predict(module, FineTuneData(predict=tiny.rows(9), batch_size=9))
        return [row.token_ids for row in batch]

    long = answers(False)
    assert answers(True) == long
    stops = [token for index, row in enumerate(long[:4]) for token in row[2 + index :][:1]]
    assert answers(False, eos_token_id=stops) == answers(True, eos_token_id=stops)
    assert widths[-1] < 9


@pytest.mark.parametrize("packing", [True, False])
def test_stop_strings_end_an_answer(llama, packing):
    def answer(**settings):
        module = CausalLM(llama, packing=packing, generation={"max_new_tokens": 30, **settings})
        return tiny.trainer().predict(module, FineTuneData(predict=[{"prompt": "the cat"}]))[0][0].prediction

    whole = answer()
    stop = next(letter for letter in whole if letter.isascii() and letter.isalpha())
    assert stop in answer(stop_strings=[stop]) != whole


def test_a_prompt_beyond_the_context_gets_no_answer_and_fails_no_other(saved):
    turns = [("user", "the"), ("assistant", "cat"), ("user", " the" * 600), ("assistant", "dog")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns[:count]]} for count in (4, 2)]
    module = CausalLM(saved("gpt2"), generation={"max_new_tokens": 2, "min_new_tokens": 2})
    tiny.trainer("run", callbacks=[PredictionWriter()]).test(module, FineTuneData(test=rows), verbose=False)
    assert [bool(row["prediction"]) for row in tiny.read_jsonl("run/predictions/test.jsonl")] == [False, True]


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.slow
def test_sampled_answers_follow_the_distribution_and_depend_on_the_seed_and_the_row_alone(saved, family, monkeypatch):
    def answers(rows, size, **settings):
        module = CausalLM(saved(family), generation={"do_sample": True, "top_k": 3, "temperature": 0.1, **settings})
        batches = tiny.trainer().predict(module, FineTuneData(predict=rows, batch_size=size))
        return [row.token_ids for batch in batches for row in batch]

    rows = [{"prompt": "the cat"}] * 600
    logits = reference.load(saved(family))(torch.tensor([tiny.tokenizer().encode("the cat")])).logits[0, -1]
    top = (logits / 0.1).topk(3)
    drawn = answers(rows, 600, max_new_tokens=1)
    shares = [drawn.count([token]) / 600 for token in top.indices.tolist()]
    assert shares == pytest.approx(top.values.softmax(0).tolist(), abs=0.06)
    first = answers(rows[:7], 2, max_new_tokens=5, temperature=2.0)
    assert first == answers(rows[:7], 5, max_new_tokens=5, temperature=2.0) and len({*map(tuple, first)}) > 4
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert first != answers(rows[:7], 2, max_new_tokens=5, temperature=2.0)
