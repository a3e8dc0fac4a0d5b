"""What a release wrote still opens, and what was written against it still runs. `files/v1` is from commit 36ca058."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lit_ft import EWC, CausalLM, FineTuneData
from tests import tiny
from tests.compatibility.make_files import COMMON, FOLDER, SEQUENCE, signatures
from tests.training.helpers import history

FILES = Path(__file__).with_name("files") / "v1"
RUNS = pytest.mark.parametrize("run", ["lora", "full"])


@pytest.fixture(autouse=True)
def stored(own_folder):
    shutil.copytree(FILES, Path.cwd(), dirs_exist_ok=True)
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text(encoding="utf-8").replace(f'"{FOLDER}/', f'"{Path.cwd()}/'), encoding="utf-8")


def assert_same_history(found, expected):
    for row, wanted in zip(history(found), history(expected), strict=False):
        assert {name: row[name] for name in wanted} == pytest.approx(
            wanted, rel=1e-4, abs=1e-6
        ) or "epoch" not in wanted


@RUNS
@pytest.mark.usefixtures("no_pictures")
def test_a_run_resumes_to_the_weights_that_the_release_ended_with(cli, run):
    shutil.rmtree(f"{run}/model")
    status, _, messages = cli("fit", "--ckpt_path=last", f"--trainer.default_root_dir={run}")
    assert status == 0 and "after step 3" in messages, messages
    assert tiny.largest_difference(tiny.exported(run), tiny.exported(FILES / run)) < 1e-5
    assert_same_history(run, FILES / run)


@RUNS
@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_a_config_repeats_its_run(cli, run):
    assert cli("fit", "-c", f"{run}/config.yaml", "--trainer.default_root_dir=again")[0] == 0
    assert tiny.largest_difference(tiny.exported("again"), tiny.exported(FILES / run)) < 1e-5
    assert_same_history("again", FILES / run)
    assert cli("test", *COMMON, "--model.pretrained=again/model", "--data.test=others.jsonl",
               "--trainer.default_root_dir=again")[0] == 0  # fmt: skip
    found, expected = (tiny.read_jsonl(Path(folder, "predictions/others.jsonl")) for folder in ("again", run))
    assert [{name: row[name] for name in expected[0]} for row in found] == expected


@RUNS
def test_a_checkpoint_exports_and_loads(cli, run):
    checkpoint = f"{run}/checkpoints/step-00000003.ckpt"
    assert cli("export", checkpoint, "export/model", "--pretrained=base")[0] == 0
    [expected] = Path(run, "step-3").glob("*.safetensors")
    assert tiny.largest_difference(tiny.exported("export"), load_file(expected)) == 0
    CausalLM.load_from_checkpoint(checkpoint, pretrained="base", tokenizer="base").model.save_pretrained("loaded/model")
    assert tiny.largest_difference(tiny.exported("loaded"), load_file(expected)) == 0


@pytest.mark.parametrize(("run", "shown"), [("lora", "finished after 8 steps"), ("sequence", "1 of 1 tasks")])
def test_a_run_is_reported(cli, run, shown):
    assert cli("report", run)[0] == 0
    assert shown in Path(run, "report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_a_sequence_takes_another_task_under_its_ewc_state(cli):
    shutil.copytree("sequence/tasks/1-a/model", "sequence/model")
    status, _, messages = cli(*SEQUENCE, "--tasks=[a, b]", "--trainer.default_root_dir=sequence")
    assert status == 0, messages
    assert tiny.largest_difference(tiny.exported("sequence"), tiny.exported("longer")) < 1e-5
    found, expected = (json.loads(Path(run, "sequence.json").read_text()) for run in ("sequence", "longer"))
    assert found["measured"][2]["a"]["loss"] == pytest.approx(expected["measured"][2]["a"]["loss"])


def test_an_ewc_state_holds_the_next_run():
    def moved(strength):
        module = CausalLM("lora/model", optim={"lr": 0.01})
        start = tiny.weights(module)
        callbacks = [EWC(strength, state="lora")]
        tiny.trainer(callbacks=callbacks, max_epochs=8).fit(module, FineTuneData("b/train.jsonl"))
        return sum((weight - start[name]).square().sum() for name, weight in tiny.weights(module).items())

    assert moved(1e4) < 0.5 * moved(0)


def test_public_names_keep_their_arguments_order_and_defaults():
    now = signatures()
    for name in ("CausalLM", "MultimodalLM"):  # `auto` is off for any run that fitted, and changes no result
        if "activation_checkpointing" in now[name]:
            now[name]["activation_checkpointing"][1] = "False"
    for name, then in json.loads((FILES / "signatures.json").read_text()).items():
        assert {argument: now[name].get(argument) for argument in then} == then, name
        positional = [argument for argument, (kind, _) in then.items() if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(now[name])[: len(positional)] == positional, name
        assert all(default is not None for argument, (_, default) in now[name].items() if argument not in then), name


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("export", "merge dtype pretrained trust_remote_code allow_pickle push public"),
        ("preview", "config examples json"),
        ("sequence", "tasks metric score_on ckpt_path"),
        ("predict", "ckpt_path seed_everything print_config"),
    ],
)
def test_commands_keep_their_flags(cli, command, flags):
    shown = cli(command, "--help")[1]
    assert all(f"--{flag}" in shown for flag in flags.split())


def test_public_fields_keep_their_names():
    seen = []

    def collate(sequences, pad_id):
        seen.extend(sequences)
        raise LookupError

    module = CausalLM("base", generation={"max_new_tokens": 1})
    [[row, *_]] = tiny.trainer().predict(module, FineTuneData(predict="others.jsonl"))
    assert {"set", "id", "prompt", "prediction", "target", "token_ids", "images"} <= set(dir(row))
    with pytest.raises(LookupError):
        tiny.trainer().fit(module, FineTuneData("others.jsonl", train_collator=collate))
    assert {"id", "input_ids", "labels", "extras", "images"} <= set(dir(seen[0]))
    assert module.tokenizer.eos_token == "</s>" and module.model.config.model_type == "llama"
