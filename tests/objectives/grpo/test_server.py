"""GRPO with its samples from a server on loopback, which behaves as vLLM does."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from peft import PeftModel

from lit_ft import GRPO, CausalLM, Checkpoints, FineTuneData, UsageError
from lit_ft.generation.vllm import client
from lit_ft.reporting.history import History
from tests import processes, reference, tiny
from tests.objectives.grpo import caller, plain
from tests.objectives.grpo.fake_vllm import FakeVllm, error, serving
from tests.objectives.grpo.helpers import LR, PROMPTS, SGD, fit, objective
from tests.objectives.grpo.rewards import Recorded, graded
from tests.training.helpers import KillAt, Killed, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")
slow = pytest.mark.slow
LORA = {"lora": {"r": 2}, "optim": {**SGD, "lr": 1.0}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES_BEFORE_RETRIES", (0, 0, 0))
    monkeypatch.setattr("lit_ft.generation.vllm.trial._SAMPLES", 2)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def fit_on(server, base, folder=None, model=LORA, temperature=1.0, **options):
    grpo = objective(graded, server=server.url, num_generations=3, max_completion_length=3, temperature=temperature)
    return fit(base, grpo, folder=folder, model=model, **options)


def from_step(step, server, **changes):
    """Return a callback that changes the server once so many steps have been taken."""

    def change(trainer, *_):
        if trainer.global_step == step:
            vars(server).update(changes)

    return LambdaCallback(on_train_start=change, on_train_batch_end=change)


def logged(folder, name):
    return [record[name] for record in History.from_run_folder(Path(folder)).records if name in record]


@slow
@pytest.mark.parametrize("options", [{}, {"num_iterations": 2, "epsilon": 0.001, "beta": 2.0}], ids=["plain", "kl"])
def test_updates_equal_a_plain_loops_when_the_sampler_differs(talker, options):
    reward = Recorded(graded)
    module = CausalLM(talker, lora={"r": 2, "args": {"init_lora_weights": False}})
    module.model.save_pretrained("start")
    with serving(talker) as server:
        grpo = objective(reward, server=server.url + "/v1/", temperature=0.8, **options)
        distorting = from_step(0, server, distort=lambda logits: logits + (torch.arange(len(logits)) + 4) % 7 / 2.5)
        module = fit("start", grpo, folder="run", callbacks=[distorting])

    def sampler_log_probs(draw, prompt_ids, ids):
        return list(server.samples.values())[draw - 2][tuple(prompt_ids), tuple(ids)]

    model = PeftModel.from_pretrained(reference.load(talker), "start", is_trainable=True)
    start = reference.trained(model)
    plain.train(model, tiny.tokenizer(), reward.calls, grpo, LR, sampler_log_probs)
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-3
    assert all(0.1 < share < 0.7 for share in logged("run", "train/zero_weight"))
    assert any(ids[-1] == tiny.tokenizer().eos_token_id for ids in reward.calls[0]["completion_ids"])


@slow
def test_the_present_weights_sample_after_a_kill_and_as_an_average(talker, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    options = {"data": {"val": PROMPTS[:1]}, "max_epochs": 2, "num_sanity_val_steps": 0}
    with serving(talker, api_key="secret") as server:
        with pytest.raises(Killed):
            callbacks = [EMAWeightAveraging(decay=0.5), Checkpoints(every_steps=1), KillAt(2)]
            fit_on(server, talker, "run", callbacks=callbacks, **options)
        left_behind = Path("run/.vllm/lit-ft-old").resolve()
        left_behind.mkdir(parents=True)
        server.loaded |= {"lit-ft-old": str(left_behind), "anothers": "/elsewhere"}
        module = fit_on(server, talker, "run", callbacks=[EMAWeightAveraging(decay=0.5)], ckpt_path="last", **options)

    gaps = logged("run", "train/sampler_gap")
    assert len(gaps) == 4 and max(gaps) < 1e-4
    last_step, validation = (
        {name.removeprefix("base_model.model."): value for name, value in model.named_parameters() if "lora_" in name}
        for model in list(server.engines.values())[-2:]
    )
    assert tiny.largest_difference(validation, tiny.weights(module)) == 0
    assert tiny.largest_difference(validation, last_step) > 1e-2
    assert list(server.loaded) == ["anothers"] and not Path("run/.vllm").exists()
    assert not any(b"secret" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


@slow
def test_all_turns_of_a_step_are_sampled_by_one_version(tmp_path):
    base = caller.save(tmp_path / "caller")
    with serving(base, max_model_len=512) as server:
        options = {"num_generations": 3, "max_completion_length": 40, "server": server.url}
        grpo = GRPO(graded, tools=caller.echo, **options)
        fit(base, grpo, PROMPTS[:2], "run", model=LORA, data={"batch_size": 1})

    trial_versions = 2
    assert len(server.engines) == trial_versions + 2
    assert sum(logged("run", "train/tool_calls")) > 0 and max(logged("run", "train/sampler_gap")) < 1e-4


@slow
def test_passing_faults_change_nothing_and_a_lasting_one_leaves_a_checkpoint(talker):
    attempts = Counter()

    def flaky(route, body, reply):
        attempts[str(body)] += 1
        if route in ("completions", "load_lora_adapter"):
            return {1: FakeVllm.DROP, 2: error(503, "Busy")}.get(attempts[str(body)])
        return None

    def dead(route, body, reply):
        return error(500, "EngineCore encountered an issue.") if route == "completions" else None

    with serving(talker) as server:
        unbroken = fit_on(server, talker)
        with pytest.raises(UsageError, match=r"error 500: EngineCore.* ckpt_path=last resumes after step 1"):
            fit_on(server, talker, "run", callbacks=[from_step(1, server, fault=dead)])
        assert not server.loaded and not Path("run/.vllm").exists()

        server.fault = None
        resumed = fit_on(server, talker, "run", ckpt_path="last", callbacks=[from_step(1, server, fault=flaky)])
    assert max(attempts.values()) >= 3
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) < 1e-6


@slow
def test_a_failure_on_one_rank_stops_all_with_a_checkpoint(talker):
    def fail_on_one_prompt(route, body, reply):
        is_target = route == "completions" and body["prompt"] == tiny.tokenizer().encode(PROMPTS[3]["prompt"])
        return error(400, "No.") if is_target else None

    options = ["--model.pretrained", talker, "--data.train", tiny.write_jsonl("rows.jsonl", PROMPTS)]
    options += ["--model.objective.reward_funcs=tests.objectives.grpo.rewards.graded", "--data.shuffle=false"]
    options += ["--model.objective.max_completion_length=2", "--model.generation={max_new_tokens: 1}"]
    options += ["--trainer.devices=2", "--trainer.accelerator=cpu", "--data.batch_size=1", "--trainer.precision=32"]
    options += ["--trainer.accumulate_grad_batches=1", "--trainer.default_root_dir=run"]
    with serving(talker, fault=fail_on_one_prompt) as server:
        options += ["--model.objective.server", server.url]
        done = processes.python("-m", "lit_ft", "fit", "-c", "lora", "-c", "grpo", *options)
    assert done.returncode and "error 400: No" in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert saved_steps("run") == [1] and not server.loaded


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        (FakeVllm.HANG, "didn't answer /v1/completions", 2),
        (FakeVllm.DROP, "can't be reached", 4),
        (error(429, "Queue full"), "error 429: Queue full", 4),
        (error(400, "This model's maximum context length is 9"), "Raise the server's --max-model-len", 1),
        ((200, {"choices": [{"text": "a", "logprobs": None}]}), "needs a recent vLLM", 1),
    ],
    ids=["hangs", "drops", "overloaded", "refuses", "old"],
)
def test_a_request_is_sent_again_only_if_that_may_help(talker, monkeypatch, reply, message, attempts):
    monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 0.3 if reply == FakeVllm.HANG else 60)
    routes = []
    with serving(talker, fault=lambda route, *_: routes.append(route) or reply) as server:
        with pytest.raises(UsageError, match=message):
            client.VllmClient(server.url).complete([{"model": "a", "seed": 0, "max_tokens": 0}], 1)
        assert len(routes) == attempts


@slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": "secret"}, "VLLM_API_KEY"),
        ({"allows_runtime_lora": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_lora_rank": 1}, "--max-lora-rank"),
        ({"max_model_len": 3}, "takes 3 tokens.* --max-model-len"),
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"distort": lambda logits: logits.roll(1)}, "differ from this model's"),
        ({"applies_adapters": False}, "doesn't apply it"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_server_that_would_not_sample_from_the_model_is_refused_before_training(talker, options, message):
    started = LambdaCallback(on_train_start=lambda *_: pytest.fail("Training has begun."))
    with serving(talker, **options) as server, pytest.raises(UsageError, match=f"{message}.*GRPO.server=null"):
        fit_on(server, talker, temperature=0.8, callbacks=[started])
    assert not server.loaded and not Path(".vllm").exists()


@slow
def test_a_sample_that_the_server_cuts_is_not_trained_on(talker):
    shortening = {"max_model_len": max(len(tiny.tokenizer().encode(row["prompt"])) for row in PROMPTS) + 1}
    with serving(talker, logprobs_mode="raw_logprobs") as server, pytest.raises(UsageError, match="after 1 of 3 tok"):
        fit_on(server, talker, callbacks=[from_step(0, server, **shortening)])


@slow
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({}, "Set model.lora"),
        ({"lora": {"use_dora": True}}, "Remove model.lora.use_dora"),
        ({"lora": {"args": {"lora_bias": True}}}, "trained biases"),
        ({"lora": {"modules_to_save": ["norm"]}}, "Remove model.lora.modules_to_save"),
        ({"lora": {"target_modules": ["q_proj", "lm_head"]}}, "adapted LM head"),
        ({"lora": {}, "special_tokens": {"extra": ["<new>"]}}, "embeddings of new tokens"),
    ],
    ids=["full", "dora", "bias", "saved", "head", "tokens"],
)
def test_an_adapter_that_vllm_cannot_serve_is_refused(talker, model, message):
    with serving(talker) as server, pytest.raises(UsageError, match=message):
        module = CausalLM(talker, objective=objective(graded, server=server.url), **model)
        tiny.trainer().fit(module, FineTuneData(PROMPTS))
    assert not server.engines


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://localhost:port", "http://a:b@localhost", 8000])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(UsageError, match=r"GRPO\.server must be a URL"):
        objective(graded, server=url)
