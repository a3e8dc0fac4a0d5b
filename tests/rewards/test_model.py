"""A reward model as a reward of GRPO and of `predict`."""

import pytest
import torch

from lit_ft import CausalLM, FineTuneData, PredictionWriter, SequenceClassifier, UsageError
from lit_ft.common.batch import Prediction
from lit_ft.generation.rollouts import Answer
from lit_ft.rewards.model import RewardModel, names_reward_model
from tests import tiny, tiny_classifier
from tests.objectives.grpo import helpers
from tests.objectives.ranking import pairs

pytestmark = pytest.mark.usefixtures("no_plots")


def rewards_of(folder, policy, samples):
    """Return what a reward model gives to some prompts, each with its completion."""
    reward = RewardModel(folder, "the option")
    reward.load(CausalLM(policy).engine)
    prediction = Prediction("", 0, "", "", "", None, [])
    return reward([Answer(prompt, completion, [], {}, prediction) for prompt, completion in samples])


def test_grpo_against_a_folder_is_grpo_against_its_scores_in_transformers(llama):
    talker = helpers.save_talker("talker")
    folder = tiny_classifier.save_with_head(llama, "judge", "reward")
    model = tiny_classifier.load(folder)

    @torch.no_grad()
    def plain(prompts, completions):
        texts = map(str.__add__, prompts, completions)
        return tiny_classifier.scores(model, tiny.tokenizer(), texts)[:, 0]

    start = tiny.weights(CausalLM(talker))
    expected = tiny.weights(helpers.fit(talker, helpers.objective(plain)))
    assert tiny.update_error(start, tiny.weights(helpers.fit(talker, helpers.objective(folder))), expected) < 1e-3


@pytest.mark.parametrize(
    ("kind", "raw_prompts"), [("chat", False), ("chat", True), pytest.param("encoder", False, marks=pytest.mark.slow)]
)
def test_a_sample_is_scored_as_its_side_of_a_pair_was_in_training(llama, kind, raw_prompts):
    base = tiny.save_chat_model("base") if kind == "chat" else tiny_classifier.save_encoder("distilbert", "base")
    examples = [*pairs(4), {"prompt": "a cat", "chosen": " sat</s><s>user: one", "rejected": " ran"}]
    module = SequenceClassifier(base, lora={"r": 2}, optim={"lr": 0.01})
    data = FineTuneData(examples, predict=examples, raw_prompts=raw_prompts, batch_size=2)
    tiny.trainer("judge").fit(module, data)

    expected = [row.pair["chosen_reward"] for batch in tiny.trainer().predict(module, data) for row in batch]
    samples = [(row["prompt"], row["chosen"]) for row in examples]
    assert rewards_of("judge", llama, samples) == pytest.approx(expected, abs=1e-5)


def test_a_sample_past_the_context_loses_the_start_of_its_prompt(llama):
    folder = tiny_classifier.save_with_head(tiny.save("gpt2", "short", n_positions=16), "judge", "reward")
    long, end = rewards_of(folder, llama, [(" cat" * 40, " dog"), (" cat" * 14, " dog")])
    assert long == pytest.approx(end, abs=1e-6)


def test_predict_keeps_the_answer_that_a_reward_model_likes_best(llama):
    folder = tiny_classifier.save_with_head(llama, "judge", "reward")
    module = CausalLM(llama, generation={"max_new_tokens": 1, "do_sample": True, "num_return_sequences": 3})
    trainer = tiny.trainer("run", callbacks=[PredictionWriter(reward_funcs=folder)])
    trainer.predict(module, FineTuneData(predict=helpers.PROMPTS[:2]))
    for line in tiny.read_jsonl("run/predictions/predict.jsonl"):
        assert line["reward"] == max(line["sample_rewards"])
        assert [line["reward"]] == pytest.approx(
            rewards_of(folder, llama, [(line["prompt"], line["prediction"])]), abs=1e-5
        )


def test_a_model_that_is_no_reward_model_is_refused(llama):
    for folder, message in ((llama, "no score head"), (tiny_classifier.save_with_head(llama, "classes"), "3 classes")):
        with pytest.raises(UsageError, match=message):
            helpers.fit(llama, helpers.objective(folder))


def test_a_function_is_not_taken_for_a_model(tmp_path):
    (tmp_path / "math").mkdir()
    assert names_reward_model("org/model-1.5B") and names_reward_model(str(tmp_path))
    assert not any(map(names_reward_model, ["math", "dir/file.py:name", "dir/file.py", "package.function", len]))
