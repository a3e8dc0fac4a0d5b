"""Several answers to each row, and keeping the best of them by a reward."""

import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_ft import CausalLM, FineTuneData, PredictionWriter, UsageError
from tests import reference, tiny
from tests.objectives.grpo.helpers import fit, objective, save_talker
from tests.objectives.grpo.rewards import Recorded, graded

pytestmark = pytest.mark.usefixtures("no_plots")
slow = pytest.mark.slow
ROWS = tiny.rows(5)
SAMPLING = {"max_new_tokens": 4, "do_sample": True, "top_k": 0}
SEVERAL = {**SAMPLING, "num_return_sequences": 3}
FILE = "out/predictions/predict.jsonl"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


def predict(base, generation=SEVERAL, rows=ROWS, batch_size=2, trainer=None, **writer):
    """Return the lines that `predict` writes."""
    trainer = tiny.trainer("out", callbacks=[PredictionWriter(**writer)], **(trainer or {}))
    data = FineTuneData(predict=rows, eval_batch_size=batch_size)
    trainer.predict(CausalLM(base, generation=generation), data, return_predictions=False)
    return tiny.read_jsonl(FILE)


def test_the_first_answer_is_that_of_a_run_without_the_option(talker):
    lines = predict(talker)
    assert [(line["id"], line["sample"]) for line in lines] == [(row["id"], n) for row in ROWS for n in range(3)]
    assert lines[::3] == [line | {"sample": 0} for line in predict(talker, SAMPLING)]
    assert len({line["prediction"] for line in lines}) > 9
    assert predict(talker, batch_size=5) == lines


@slow
def test_generate_returns_a_list_of_the_models_own_samples_for_each_prompt(talker):
    module, prompts = CausalLM(talker, generation=SAMPLING), ["the cat", "a dog"]
    module.generate(prompts)  # loading may draw random numbers
    torch.manual_seed(0)
    single = module.generate(prompts)
    torch.manual_seed(0)
    assert [answers[0] for answers in module.generate(prompts, num_return_sequences=3)] == single

    [answers] = module.generate(prompts[:1], batch_size=64, num_return_sequences=400, max_new_tokens=1)
    logits = reference.load(talker)(torch.tensor([module.tokenizer.encode(prompts[0])])).logits[0, -1].detach()
    assert answers.count("") / 400 == pytest.approx(float(logits.softmax(0)[module.tokenizer.eos_token_id]), abs=0.07)


@slow
def test_the_best_answers_are_kept_and_can_be_trained_on(talker, caplog):
    caplog.set_level(logging.INFO)
    everything = predict(talker)
    reward = Recorded(graded)
    lines = predict(talker, reward_funcs=reward, min_reward=4, token_ids=True)

    rewards = [value for call in reward.calls for value in call["rewards"]]
    by_row = {row["id"]: rewards[3 * index : 3 * index + 3] for index, row in enumerate(ROWS)}
    assert [line["id"] for line in lines] == [name for name, values in by_row.items() if 4 in values]
    assert 0 < len(lines) == len(np.load("out/predictions/predict.npy")) < 5
    for line in lines:
        assert line.pop("sample_rewards") == by_row[line["id"]]
        assert line.pop("reward") == by_row[line["id"]][line["sample"]] == 4
        assert line in everything
    assert f"dropped {5 - len(lines)} with no reward of 4" in caplog.text

    module = CausalLM(talker, generation=SEVERAL)
    data = FineTuneData(FILE)
    tiny.trainer("again").fit(module, data)
    assert data.sets["train"][0].row_count == len(lines)
    assert "num_return_sequences" not in json.loads(Path("again/model/generation_config.json").read_text())


@slow
def test_of_equal_answers_a_whole_one_is_kept(talker):
    many = {**SAMPLING, "num_return_sequences": 16}
    lines = predict(talker, many, reward_funcs=lambda completions: [None] * len(completions))
    assert len(lines) == 5 and all(line["prediction"] and line["finish_reason"] == "stop" for line in lines)


@slow
def test_a_reward_gets_what_it_gets_under_grpo(talker):
    dialogue = [{"role": "user", "content": "the dog"}]
    rows = [{"prompt": "the cat", "answer": [1, 2], "Level": 3}, {"prompt": dialogue, "answer": "ran"}]
    in_training, in_prediction = Recorded(), Recorded()
    fit(talker, objective(in_training, num_generations=3), rows, data={"shuffle": False})
    predict(talker, rows=rows, reward_funcs=in_prediction)

    [expected], [actual] = in_training.calls, in_prediction.calls
    assert actual.keys() == expected.keys()
    for name in ("prompts", "prompt", "answer", "Level"):
        assert sorted(map(str, actual[name])) == sorted(map(str, expected[name]))
    tokenizer = tiny.tokenizer()
    texts = tokenizer.batch_decode(actual["completion_ids"], skip_special_tokens=True)
    assert actual["completions"] == texts[:3] + [[{"role": "assistant", "content": text}] for text in texts[3:]]
    assert all(len(ids) == 4 or ids[-1] == tokenizer.eos_token_id for ids in actual["completion_ids"])


@slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks its ranks")
def test_two_ranks_keep_what_one_does(talker):
    options = {"reward_funcs": [graded, "rouge_l"], "min_reward": 4}
    alone = predict(talker, **options)
    Path(FILE).unlink()
    assert predict(talker, batch_size=1, trainer={"strategy": "ddp_fork", "devices": 2}, **options) == alone != []


@slow
def test_a_test_scores_and_writes_the_first_answer_alone(talker):
    outcomes = []
    for generation, writer in ((SAMPLING, {}), (SEVERAL, {"reward_funcs": graded, "min_reward": 9})):
        trainer = tiny.trainer("out", callbacks=[PredictionWriter(**writer)])
        scores = trainer.test(CausalLM(talker, generation=generation), FineTuneData(test=ROWS), verbose=False)
        outcomes.append((scores, tiny.read_jsonl("out/predictions/test.jsonl")))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("generation", "writer", "message"),
    [
        ({"num_return_sequences": 2}, {}, "Set do_sample"),
        ({"num_return_sequences": 2, "num_beams": 2}, {}, "Set do_sample"),
        ({**SAMPLING, "num_return_sequences": 0}, {}, "whole number from 1"),
        (SEVERAL, {"min_reward": 1}, "needs reward_funcs"),
        (SEVERAL, {"reward_funcs": "exact_match"}, "no row has one"),
        (SEVERAL, {"reward_funcs": lambda solution: solution}, "no row has that column"),
        pytest.param(SEVERAL, {"reward_funcs": lambda completions: 1 / 0}, "failed on the row a", marks=slow),
    ],
)
def test_what_cannot_work_is_refused(talker, generation, writer, message):
    with pytest.raises(UsageError, match=message):
        predict(talker, generation, [{"id": "a", "instruction": "the cat"}], **writer)
    assert not Path(FILE).exists()
