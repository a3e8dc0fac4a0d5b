"""GRPO with tools and environments, in whole runs of a tiny model."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from lit_ft import GRPO, CausalLM, FineTuneData, MultimodalLM, UsageError
from lit_ft.reporting.history import History
from tests import tiny, tiny_vision
from tests.objectives.grpo import caller, plain
from tests.objectives.grpo.caller import Walk, echo
from tests.objectives.grpo.helpers import LR, PROMPTS, SGD, fit
from tests.objectives.grpo.rewards import Recorded

pytestmark = pytest.mark.usefixtures("no_plots")

OPTIONS = {"num_generations": 4, "max_completion_length": 100}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return caller.save(tmp_path_factory.mktemp("caller"))


def own_tokens(ids, tokenizer):
    """Return whether the model wrote each token: all but those between the end of a turn and the start of the next."""
    is_own = True
    mask = []
    for token in tokenizer.convert_ids_to_tokens(ids):
        mask.append(is_own)
        is_own = token not in ("<|call|>", "</s>") if is_own else token == "<|assistant|>"
    return torch.tensor(mask)


@pytest.mark.slow
def test_only_the_models_own_tokens_are_trained_as_in_a_plain_loop(base, tmp_path):
    def walked(environments, **kwargs):
        return [environment.position for environment in environments]

    rewards, refusals = [], []

    def total(environments, **kwargs):
        rewards.append([2 * walk.position + walk.get_reward() for walk in environments])
        refusals.append(sum(walk.refusals for walk in environments))
        return [0] * len(environments)

    recorded = Recorded(total)
    grpo = GRPO([recorded, walked], [1, 2], tools=echo, environment_factory=Walk, **OPTIONS)
    module = fit(base, grpo, folder=tmp_path)

    tokenizer = caller.tokenizer()
    model = AutoModelForCausalLM.from_pretrained(base)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for call, totals in zip(recorded.calls, rewards, strict=True):
        masks = [own_tokens(ids, tokenizer) for ids in call["completion_ids"]]
        samples = zip(
            call["prompts"], call["completion_ids"], masks, plain.advantages_of(totals, 4, "group"), strict=True
        )
        for messages, ids, mask, advantage in samples:
            prompt_ids = tokenizer.apply_chat_template(
                messages, tools=[echo, Walk().step], add_generation_prompt=True, return_dict=False
            )
            log_probs = plain.log_probs_of(model, prompt_ids, ids, 1.0)[mask]
            (-advantage * log_probs.sum() / torch.cat(masks).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert tiny.update_error(start, module.model.state_dict(), model.state_dict()) < 1e-4

    first = recorded.calls[0]
    assert len({messages[0]["content"].count(" sun") for messages in first["prompts"]}) > 1
    turns = [sum(message["role"] == "assistant" for message in messages) for messages in first["completions"]]
    assert {1, 2, 3} <= set(turns)

    calls_run = 0
    for messages, ids in zip(first["completions"], first["completion_ids"], strict=True):
        is_cut_off = tokenizer.decode(ids[-1]) not in ("<|call|>", "</s>")
        calls_run += sum(len(message.get("tool_calls", ())) for message in messages[: -1 if is_cut_off else None])
    logged = History.from_run_folder(tmp_path).records[1]
    assert logged["train/tool_calls"] == pytest.approx(calls_run / 12)
    assert 0 < logged["train/tool_failures"] == pytest.approx(refusals[0] / calls_run)
    assert logged["train/sampler_gap"] < 1e-4


@pytest.mark.slow
def test_the_command_line_names_an_environment_that_is_the_only_reward(base, cli, tmp_path):
    rows = tiny.write_jsonl("rows.jsonl", PROMPTS[:2])
    options = ["--model.pretrained", base, "--data.train", rows, "--data.val", rows, "--data.test", rows]
    options += ["--trainer.default_root_dir=run", "--trainer.max_epochs=1", "--model.generation={max_new_tokens: 2}"]
    options += ["--model.objective.reward_funcs=[]", "--model.objective.max_completion_length=30"]
    options += [f"--model.objective.environment_factory={caller.__file__}:Walk"]
    options += [f"--model.objective.tools=[{caller.__file__}:echo]"]
    status, _, errors = cli("fit", "-c", "grpo", *options)
    assert status == 0, errors

    last = History.from_run_folder(tmp_path / "run").fit_records[-1]
    assert last["val/rows/reward"] == last["val/rows/reward_Walk"] and last["val/rows/tool_calls"] > 0
    status, output, errors = cli("test", "-c", "run/config.yaml", "--ckpt_path", "last")
    assert status == 0 and "tool_calls" in output + errors, errors


class Rest:
    def reset(self, level):
        self.level = level

    async def get_reward(self):
        return self.level


def test_each_row_has_the_tools_and_the_reward_of_its_own_environment(base, tmp_path):
    rows = [{"prompt": "the cat", "environment": "walk"}, {"prompt": "a dog", "environment": "rest", "level": 7}]
    module = CausalLM(base, objective=GRPO(environment_factory={"walk": Walk, "rest": Rest}, max_completion_length=9))
    data = FineTuneData(val=rows)
    [scores, *_] = tiny.trainer(tmp_path).validate(module, data, verbose=False)

    assert scores["val/val/reward_Rest"] == 7
    assert scores["val/val/reward"] == pytest.approx((7 + scores["val/val/reward_Walk"]) / 2)


def test_a_supervised_dialogue_leaves_its_calls_to_the_model(base):
    request = {"role": "user", "content": "the cat"}
    calls = {"role": "assistant", "tool_calls": [{"name": "echo", "arguments": {"text": "a"}}]}
    messages = [request, calls, {"role": "tool", "content": "a"}, {"role": "assistant", "content": "sat"}]
    reward = Recorded()
    rows = [{"messages": messages}, {"messages": [*messages[:3], calls]}]
    fit(base, GRPO([reward, "exact_match"], tools=echo, max_completion_length=2), rows, data={"shuffle": False})
    assert {len(prompt) for prompt in reward.calls[0]["prompts"]} == {1, 3}
    assert [request] in reward.calls[0]["prompts"]


@pytest.mark.slow
def test_an_environment_sees_its_rows_image_and_adds_to_that_prompt(tmp_path):
    seen_rows = []

    class Look(Walk):
        step = None

        def reset(self, **row):
            seen_rows.append(row)
            return super().reset()

    tiny_vision.save("llava", tmp_path / "base")
    grpo = GRPO(environment_factory=Look, num_generations=4, max_completion_length=3)
    rows = [{"prompt": "the cat", "image": Image.new("RGB", (40, 30), "red")}]
    module = MultimodalLM(tmp_path / "base", objective=grpo, optim=SGD)
    tiny.trainer(tmp_path / "run").fit(module, FineTuneData(rows, batch_size=1))

    assert [row["image"].size for row in seen_rows] == [(40, 30)] * 4
    logged = History.from_run_folder(tmp_path / "run").records[1]
    assert logged["train/grad_norm"] > 0
    assert logged["train/sampler_gap"] < 0.01  # the sampler leaves out the image token, which is one of some 300


def undescribed(text):
    return text


@pytest.mark.parametrize(
    ("options", "model", "data", "message"),
    [
        ({"tools": echo}, {"chat_template": "{{ messages[-1].content }}"}, {}, "doesn't show tools.*chat_template"),
        ({"tools": echo}, {}, {"raw_prompts": True}, "Remove data.raw_prompts"),
        ({"tools": undescribed}, {}, {}, "undescribed can't be described"),
        ({"tools": [echo, echo]}, {}, {}, "Two tools are called echo"),
        ({"environment_factory": dict}, {}, {}, "no method reset"),
        ({"environment_factory": {"walk": Walk}}, {}, {}, "row 1: its environment is None, and must be one of walk"),
    ],
)
def test_what_cant_work_is_refused_before_training(base, options, model, data, message):
    with pytest.raises(UsageError, match=message):
        fit(base, GRPO(Recorded(), **options), model=model, data=data)
