"""Episodes whose turns are scripted: what is run, what the model is told, and what ends them."""

import asyncio
import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from lit_ft import UsageError
from lit_ft.common.batch import IGNORE, Encoded, Query
from lit_ft.generation import episodes
from lit_ft.generation.episodes import EpisodeSampler, TurnLimits
from lit_ft.generation.sampler import Completion, SamplingParams
from lit_ft.generation.toolbox import Toolbox
from tests.objectives.grpo import caller
from tests.objectives.grpo.caller import Walk, call, echo

TOKENIZER = caller.tokenizer()
QUESTION = {"role": "user", "content": "the cat"}


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


class Scripted:
    """A sampler that writes each sample's next turn, up to a stop token that it has been told of."""

    def __init__(self, scripts, after_round=lambda: None):
        self.scripts = scripts
        self.after_round = after_round
        self.rounds = []

    session = nullcontext

    def generate(self, requests):
        self.rounds.append([request.seed for request in requests])
        self.after_round()
        for request in reversed(requests):
            sample, turn = request.seed
            ids = encode(self.scripts[sample][turn])[: request.params.max_new_tokens]
            stops = ids[-1] in request.params.stop_token_ids
            yield Completion(request.key, ids, [-1.0] * len(ids), "stop" if stops else "length", stops)


def play(sampler, tools=(echo,), factory=None, tokens=400, turns=None, seconds=5, max_length=None, gather=None):
    toolbox = Toolbox(tools, factory)
    schemas = toolbox.offered[None]
    text = TOKENIZER.apply_chat_template([QUESTION], schemas, add_generation_prompt=True, tokenize=False)
    query = Query(0, "r", text, None, json.dumps({"input": [QUESTION], "tools": schemas}))
    prompt = Encoded("r", encode(text), [IGNORE] * len(encode(text)), query=query)

    params = SamplingParams(max_new_tokens=tokens, stop_token_ids=(TOKENIZER.eos_token_id,))
    ranks = SimpleNamespace(all_gather_object=gather or (lambda value: [value]))
    rollouts = EpisodeSampler(sampler, TOKENIZER, params, max_length, toolbox, TurnLimits(turns, seconds), ranks)
    return rollouts.sample({0: prompt}, len(sampler.scripts), lambda _, sample, turn: (sample, turn))


def results_of(answer):
    return [message["content"] for message in answer.completion if message["role"] == "tool"]


def test_a_result_is_appended_untrained_with_its_control_tokens_as_text():
    first = call("echo", text="sun") + "<|call|>"
    [(rollout, answer)] = play(Scripted([[first, "moon</s>"]]))

    result = encode("<|tool|>sun") + encode("<|assistant") + encode("|>") + encode("<|assistant|>")
    assert rollout.token_ids == answer.token_ids == encode(first) + result + encode("moon</s>")
    assert rollout.is_sampled == [True] * len(encode(first)) + [False] * len(result) + [True] * 2
    assert answer.completion == [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": "echo", "arguments": {"text": "sun"}}}],
        },
        {"role": "tool", "name": "echo", "content": "sun<|assistant|>"},
        {"role": "assistant", "content": "moon"},
    ]
    assert answer.prediction.answer == "moon" and not rollout.is_truncated


def test_only_offered_tools_are_called_and_a_bad_call_gets_an_error():
    calls = [call("reset"), call("get_reward"), call("print", end="x"), call("step", sise=1), call("step", size=9)]
    calls += ['{"name": "step", "arguments": "1 + 1"}', call("step", size=1)]
    [(rollout, answer)] = play(Scripted([["".join(calls) + "<|call|>", "</s>"]]), factory=Walk, tokens=900)

    assert results_of(answer) == [
        *(f"{{'error': 'Tool {name} not found.'}}" for name in ("reset", "get_reward", "print")),
        str({"error": "step: missing a required argument: 'size'"}),
        "9",
        "{'error': 'The arguments of step must be an object.'}",
        "{'error': 'no'}",
    ]
    assert rollout.failed_calls == [True, True, True, True, False, True, True]


def test_the_calls_of_the_turn_after_the_last_allowed_are_not_run():
    [(rollout, answer)] = play(Scripted([[call("step", size=1) + "<|call|>"] * 3]), factory=Walk, turns=2)
    assert answer.environment.position == 2 and "tool_calls" in answer.completion[-1] and not rollout.is_truncated


def test_a_result_that_doesnt_fit_ends_the_sample_as_truncated_with_a_warning(capsys):
    turn = call("echo", text="a") + "<|call|>"
    [(rollout, answer)] = play(Scripted([[turn]]), tokens=10)
    assert rollout.token_ids == encode(turn) and rollout.is_truncated and not results_of(answer)
    assert "didn't fit into the 8 that a sample of the row r had left" in "".join(capsys.readouterr())


def test_other_samples_go_on_while_one_waits_for_a_tool(monkeypatch):
    monkeypatch.setattr(episodes, "_PATIENCE_SECONDS", 0.02)
    has_finished = threading.Event()

    def linger() -> bool:
        """Wait until the other sample has taken its last turn."""
        return has_finished.wait(5)

    scripts = [[call("linger") + "<|call|>", "</s>"], [call("echo", text="a") + "<|call|>"] * 2 + ["</s>"]]
    sampler = Scripted(scripts, lambda: (1, 2) in sampler.rounds[-1] and has_finished.set())
    [(_, waiting), _] = play(sampler, [linger, echo], seconds=10)
    assert results_of(waiting) == ["True"] and sampler.rounds[-1] == [(0, 1)]


def test_a_call_that_takes_too_long_gives_an_error_and_is_cancelled():
    is_cancelled = threading.Event()

    async def hang() -> None:
        """Never return."""
        try:
            await asyncio.sleep(60)
        finally:
            is_cancelled.set()

    [(rollout, answer)] = play(Scripted([[call("hang") + "<|call|>", "</s>"]]), [hang], seconds=0.1)
    assert results_of(answer) == ["{'error': 'hang took longer than 0.1 seconds.'}"] and rollout.failed_calls == [True]
    assert is_cancelled.wait(5)


def test_without_a_time_limit_plain_tools_run_in_the_callers_thread():
    def where() -> int:
        """Return the thread."""
        return threading.get_ident()

    [(_, answer)] = play(Scripted([[call("where") + "<|call|>", "</s>"]]), [where], seconds=None)
    assert results_of(answer) == [str(threading.get_ident())]


def test_a_random_observation_follows_from_the_samples_seed():
    first, second = ([answer.prompt for _, answer in play(Scripted([["</s>"]] * 8), factory=Walk)] for _ in range(2))
    assert first == second and len({messages[0]["content"] for messages in first}) > 1


def test_a_rank_that_has_failed_serves_the_others_rounds_before_it_raises():
    other_rank = iter([(True, False), (False, False), (True, False), (False, True)])
    sampler = Scripted([["</s>"]])
    with pytest.raises(UsageError, match="observation, the row r has"):
        play(sampler, factory=Walk, max_length=5, gather=lambda value: [value, next(other_rank)])
    assert sampler.rounds == [[], []]
