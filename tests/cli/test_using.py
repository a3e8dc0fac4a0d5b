"""From a run to answers: chat, scores, predictions and what the summary says."""

import io
import json
from pathlib import Path

import pytest

from lit_ft import CausalLM, FineTuneData
from tests import tiny
from tests.training.helpers import history

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("sun", "moon")]
SUN, MOON = "sun" + " sun" * 20, "moon" + " moon" * 20


def calling(word):
    call = {"type": "function", "function": {"name": word, "arguments": {"a": 1}}}
    turns = [{"role": "user", "content": SUN if word == "sun" else MOON}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": turns, "tools": TOOLS}


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """A model that has learnt two calls by heart."""
    folder, rows = tmp_path_factory.mktemp("run"), [calling("sun"), calling("moon")]
    module = CausalLM(llama, optim={"lr": 0.01, "schedule": "constant"}, generation={"max_new_tokens": 70})
    trainer = tiny.trainer(folder, max_epochs=120, check_val_every_n_epoch=120)
    trainer.fit(module, FineTuneData({"calls": rows}, val={"same": rows}, cache_dir=tmp_path_factory.mktemp("cache")))
    return folder


@pytest.mark.slow
def test_chat_answers_each_line_of_a_pipe_with_the_starting_model_beside_it(run, cli, monkeypatch):
    Path("tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{SUN}\n/tool done\n/reset\n\n{MOON}\n"))
    status, out, _ = cli("chat", run, "--tools", "tools.json", "--max_new_tokens=70", "--compare")
    ours = [line for line in out.splitlines() if line.startswith("[this model]")]
    assert status == 0 and len(ours) == 3 == out.count("[at the start]")
    assert ours[::2] == [
        f'[this model] <tool_call>{{"name": "{n}", "arguments": {{"a": 1}}}}</tool_call>' for n in ("sun", "moon")
    ]


@pytest.mark.slow
def test_an_adapters_start_is_its_base(llama, cli, monkeypatch, no_plots):
    tiny.trainer("run").fit(CausalLM(llama, lora={"r": 2}, optim={"lr": 0.1}), FineTuneData(tiny.rows(8)))
    outputs = []
    for options in (["run", "--compare"], [llama], ["run"]):
        monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n" * 2))
        outputs.append(cli("chat", *options, "--max_new_tokens=5")[1])
    start, final = (output[: len(output) // 2] for output in outputs[1:])
    assert start != final and outputs[0] == f"[this model] {final}[at the start] {start}" * 2


@pytest.mark.slow
def test_calls_are_scored_and_a_file_of_predictions_trains_the_same_tokens(run, llama, cli):
    rows = [calling("sun"), calling("moon"), calling("sun"), calling("moon")]
    rows[3]["messages"][0]["content"] = SUN
    options = [f"--model.pretrained={run}", "--model.generation.max_new_tokens=70", "--trainer.default_root_dir=out"]
    assert cli("test", *options, f"--data.test={tiny.write_jsonl('calls.jsonl', rows)}")[0] == 0
    scores = {name.rpartition("/")[2]: value for name, value in history("out")[-1].items()}
    assert [scores[name] for name in ("call_valid", "call_function", "call_arguments", "exact_match")] == [
        1,
        *[0.75] * 3,
    ]
    first = tiny.read_jsonl("out/predictions/calls.jsonl")[0]
    assert first["tool_calls"] == [{"name": "sun", "arguments": {"a": 1}}] and first["finish_reason"] == "stop"

    def tokens(file):
        lines = cli("preview", f"--model.pretrained={llama}", f"--data.train={file}", "--json")[1].splitlines()
        return [(row["input_ids"], row["labels"]) for row in map(json.loads, lines[:3])]

    assert tokens("out/predictions/calls.jsonl") == tokens("calls.jsonl")
    assert cli("report", "out")[0] == 0 and "<h2>Confusion</h2>" in Path("out/report.html").read_text()


def test_the_report_and_the_card_describe_the_run(run):
    page, card = (run / "report.html").read_text(), (run / "model/README.md").read_text()
    assert "the validation set same has 2 rows of the training data" in page and "### User" not in page
    assert all(
        sample["before"] != sample["prediction"] for sample in json.loads((run / "run.json").read_text())["samples"]
    )
    assert all(
        phrase in card
        for phrase in ("pipeline(", "calls: 2", "built-in chat template", "| validation same | loss |", "0.01")
    )


def test_a_diverged_run_says_so(llama, capsys, no_plots):
    module = CausalLM(llama, optim={"lr": 3.0}, generation={"max_new_tokens": 1})
    tiny.trainer("run").fit(module, FineTuneData(tiny.rows(8), val=tiny.rows(2, seed=1), batch_size=2))
    messages = capsys.readouterr().err
    assert (
        "and diverged" in messages and "Try a tenth of model.optim.lr" in messages and "training data" not in messages
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--learning_rate", "1e-4"], "Did you mean --model.optim.lr?"),
        (["-c", "{cutoff_len: 5}"], "Did you mean --data.max_length?"),
        (["-c", "qlroa"], "Did you mean 'qlora'?"),
        (["--data.train=odd.jsonl"], "Skipping won't help"),
    ],
)
def test_a_newcomers_mistake_is_answered_with_the_way_out(llama, cli, options, message):
    tiny.write_jsonl("odd.jsonl", [{"a": "b"}] * 3)
    status, _, messages = cli("fit", f"--model.pretrained={llama}", *options)
    assert status == 2 and message in messages


def test_a_label_beside_a_text_is_not_passed_over_in_silence(llama, cli):
    rows = tiny.write_jsonl("a.jsonl", [{"text": "the cat", "label": "red"}])
    assert "completion: label" in cli("preview", f"--model.pretrained={llama}", f"--data.train={rows}")[2]


def test_gguf_without_the_converter_says_how_to_get_it(run, cli, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    status, _, messages = cli("export", run, "out", "--gguf", "q8_0")
    assert status == 2 and "git clone" in messages and not Path("out").exists()


@pytest.mark.parametrize("more", [{}, {"finish_reason": "stop"}])
def test_a_completion_beside_a_prediction_is_what_is_trained(llama, more):
    data = FineTuneData([{"prompt": "2+2=", "completion": "4", "prediction": "5", **more}])
    assert "2+2=⟦4</s>⟧" in data.preview(CausalLM(llama)).text()
