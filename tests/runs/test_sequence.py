import json
from pathlib import Path

import pytest
from lightning import Callback
from safetensors.torch import load_file

from lit_ft import EWC, CausalLM, Checkpoints, FineTuneData, LwF, UsageError, run_sequence
from tests import tiny
from tests.processes import ROOT
from tests.training.helpers import Killed, history

STEPS = []


class KillIn(Callback):
    def __init__(self, folder=None):
        self.folder = folder

    def on_train_batch_start(self, trainer, *arguments):
        STEPS.append((Path(trainer.default_root_dir).name, trainer.global_step))
        if STEPS[-1] == (self.folder, 2):
            raise Killed


@pytest.fixture
def tasks():
    return [tiny.write_task(name, seed) for seed, name in enumerate("abc")]


def run(llama, tasks, folder, kill=None, lr=3e-2, **options):
    STEPS.clear()
    model = CausalLM(llama, lora={"r": 2}, optim={"lr": lr}, generation={"max_new_tokens": 3})
    callbacks = [EWC(1), LwF(reference="replay"), Checkpoints(every_steps=1), KillIn(kill)]
    options = {"metric": "token_accuracy", "accelerator": "cpu", "enable_progress_bar": False, **options}
    data = FineTuneData(batch_size=4, replay_share=0.25, replay_memory=2)
    return run_sequence(model, data, tasks, default_root_dir=folder, callbacks=callbacks, **options)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_killed_and_then_extended_sequence_ends_as_an_unbroken_one(llama, tasks):
    whole = run(llama, tasks, "whole")
    with pytest.raises(Killed):
        run(llama, tasks[:2], "broken", kill="2-b")
    run(llama, tasks[:2], "broken")
    assert STEPS == [("2-b", 2), ("2-b", 3)]
    assert run(llama, tasks, "broken") == whole
    assert {name for name, _ in STEPS} == {"3-c"}
    exports = [load_file(f"{name}/model/adapter_model.safetensors") for name in ("whole", "broken")]
    assert tiny.largest_difference(*exports) == 0
    assert [len(row) for row in whole["scores"]] == [3] * 4
    assert whole["scores"][0] != whole["scores"][3]
    assert {"train/ewc", "train/lwf"} <= history("whole/tasks/3-c")[2].keys()
    replayed = [(d["name"], d["rows"]) for d in json.loads(Path("whole/tasks/3-c/run.json").read_text())["data"]]
    assert replayed == [("c", 12), ("a", 2), ("b", 2), ("c", 2)]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_folder_is_not_continued_with_other_tasks_or_options(llama, tasks):
    first = run(llama, tasks[:1], "run")
    assert first["backward_transfer"] is None
    with pytest.raises(UsageError, match="holds the sequence a"):
        run(llama, tasks[1:], "run")
    with pytest.raises(UsageError, match=r"another model.optim"):
        run(llama, tasks[:2], "run", lr=1e-3)
    assert run(llama, tasks[:1], "run", metric="rouge_l")["metric"] == "rouge_l"
    assert not STEPS
    run(llama, tasks[:2], "run", lr=1e-3, ckpt_path="last")
    tiny.write_jsonl("a/test.jsonl", tiny.rows(2))
    with pytest.raises(UsageError, match="have changed"):
        run(llama, tasks[:2], "run", lr=1e-3)


def test_bad_tasks_are_found_before_anything_is_trained(llama, tasks):
    Path("c/test.jsonl").write_text("{broken\n")
    Path("b/test.jsonl").unlink()
    for folders, message in (
        (["a", "c"], r"test.jsonl row 1"),
        (["a", "b"], "no test file"),
        (["a", "d"], "not a folder"),
    ):
        with pytest.raises(UsageError, match=message):
            run(llama, folders, "run")
    with pytest.raises(UsageError, match="not one of"):
        run(llama, ["a"], "run", metric="loss")
    assert not Path("run").exists()


@pytest.mark.parametrize("config", ["continual", "continual_ewc", "continual_lwf"])
@pytest.mark.slow
def test_the_command_writes_the_scores_and_a_report_in_which_names_stay_text(cli, llama, tasks, config):
    options = ["-c", f"{ROOT}/configs/{config}.yaml", f"--model.pretrained={llama}", "--trainer.accelerator=cpu"]
    options += ["--model.generation.max_new_tokens=2", "--trainer.default_root_dir=run"]
    status, _, messages = cli("sequence", *options, '--tasks={"<script>": a, "$b$": b}')
    assert status == 0, messages
    written = json.loads(Path("run/sequence.json").read_text())
    assert (written["version"], written["tasks"], len(written["scores"])) == (1, ["<script>", "$b$"], 3)
    assert "backward transfer" in messages
    assert "&lt;script&gt;" in Path("run/report.html").read_text()
    assert "<script" not in Path("run/report.html").read_text()
    assert len(tiny.read_jsonl("run/predictions/%24b%24.jsonl")) == 4
    assert cli("sequence", "-c", "run/config.yaml")[0] == 0


@pytest.mark.slow
def test_generated_replay_keeps_no_example(llama, no_plots):
    tasks = [tiny.write_task(name, seed, 40) for seed, name in enumerate("ab")]
    real_rows = [{**row, "prompt": f"{row['prompt']} dog and"} for row in tiny.read_jsonl("a/train.jsonl")]
    tiny.write_jsonl("a/train.jsonl", real_rows)
    data = FineTuneData(replay_source="generated", replay_share=0.25, replay_memory=20)
    model = CausalLM(llama, optim={"lr": 0.01}, generation={"max_new_tokens": 1})
    run_sequence(model, data, tasks, default_root_dir="run", accelerator="cpu", enable_progress_bar=False)
    rows = tiny.read_jsonl("run/tasks/1-a/generated.jsonl")
    tokenizer = tiny.tokenizer()
    prompts = [tokenizer.decode(row["input_ids"][1 : row["labels"].count(-100)]) for row in rows]
    assert len(set(prompts)) >= 10 and not {row["prompt"] for row in tiny.read_jsonl("a/train.jsonl")} & {*prompts}
    assert sum(set(prompt.split()) <= set(tiny.WORDS) for prompt in prompts) > len(prompts) / 2
    assert all(prompt.endswith(" dog and") for prompt in prompts)
    assert not Path("run/tasks/1-a/prompt_writer").exists()


def run_on_generated_rows(llama, tasks, folder, *callbacks):
    """Run a sequence, and write its first task's generated rows, so that extending it trains no prompt writer."""
    rows = [{"input_ids": [1, 5 + number, 9, 2], "labels": [-100, -100, 9, 2]} for number in range(5)]
    options = {"default_root_dir": folder, "accelerator": "cpu", "enable_progress_bar": False}
    model = CausalLM(llama, lora={"r": 2}, optim={"lr": 0.03}, generation={"max_new_tokens": 1})
    data = FineTuneData(replay_source="generated", replay_share=0.5, batch_size=3)
    run_sequence(model, data, tasks, callbacks=list(callbacks), **options)
    tiny.write_jsonl(Path(folder, "tasks/1-a/generated.jsonl"), rows)


@pytest.mark.slow
def test_generated_rows_are_distilled_on_through_a_resume(llama, tasks, cli, no_plots):
    run_on_generated_rows(llama, tasks[:1], "run", Checkpoints(every_steps=1))
    with pytest.raises(Killed):
        run_on_generated_rows(llama, tasks[:2], "run", Checkpoints(every_steps=1), KillIn("2-b"))
    run_on_generated_rows(llama, tasks[:2], "run", Checkpoints(every_steps=1))

    model = CausalLM("run/tasks/1-a/model", lora={"r": 2}, optim={"lr": 0.03})
    lwf = LwF(strength=1, temperature=4, reference="run/tasks/1-a/generated.jsonl", examples_per_step=3)
    tiny.trainer("by_hand", callbacks=[lwf]).fit(model, FineTuneData("b/train.jsonl", batch_size=3))
    assert any(row.get("train/replay") for row in history("run/tasks/2-b"))
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("by_hand")) < 1e-6

    assert cli("fit", "-c", "run/tasks/2-b/config.yaml", "--trainer.default_root_dir=again")[0] == 0
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("again")) < 1e-6


@pytest.mark.slow
def test_generated_rows_go_beside_the_users_own_lwf(llama, tasks, no_plots):
    for count in (1, 2):
        run_on_generated_rows(llama, tasks[:count], "run", LwF(reference="c/train.jsonl"))
    [*_, last_step] = (row for row in history("run/tasks/2-b") if "train/loss" in row)
    assert 0 < last_step["train/replay"] != last_step["train/lwf"] > 0


@pytest.mark.slow
def test_a_sequence_that_began_with_generated_labels_goes_on_with_them(llama, tasks, no_plots):
    run_on_generated_rows(llama, tasks[:1], "run")
    path = Path("run/sequence.json")
    as_released = {key: value for key, value in json.loads(path.read_text()).items() if key != "generated_labels"}
    path.write_text(json.dumps(as_released))
    run_on_generated_rows(llama, tasks[:2], "run")

    sets = json.loads(Path("run/tasks/2-b/run.json").read_text())["data"]
    assert [data_set["rows"] for data_set in sets if data_set["stage"] == "replay"] == [5]
    assert json.loads(path.read_text())["generated_labels"]
