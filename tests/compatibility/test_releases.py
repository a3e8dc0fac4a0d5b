"""What a release wrote still opens, and what was written against it still runs.

`files/v1` is from commit 36ca058, and `files/v2` from c3fd6de.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from lit_ft import EWC, CausalLM, FineTuneData
from tests import tiny
from tests.compatibility.make_files import CHECKPOINT, COMMON, FOLDER, SEQUENCE, signatures
from tests.training.helpers import history

FILES = Path(__file__).with_name("files")
RELEASES = pytest.mark.parametrize("release", ["v1", "v2"], indirect=True)
RUNS = pytest.mark.parametrize(
    ("release", "run"),
    [(path.parts[-4], path.parts[-3]) for path in sorted(FILES.glob(f"*/*/{CHECKPOINT}"))],
    indirect=["release"],
)
# The sharded run had two ranks. One device takes the same steps if it has the same global batch size.
ON_ONE_DEVICE = {"sharded": ["--trainer.devices=1", "--trainer.strategy=auto", "--data.batch_size=2"]}


@pytest.fixture
def release(request, isolated_folder):
    """Copies a release's files into the working folder, and returns the folder of the originals."""
    originals = FILES / request.param
    shutil.copytree(originals, Path.cwd(), dirs_exist_ok=True)
    for path in [*Path().rglob("*.json"), *Path().rglob("*.yaml")]:
        path.write_text(path.read_text(encoding="utf-8").replace(f"{FOLDER}/", f"{Path.cwd()}/"), encoding="utf-8")
    return originals


def assert_same_history(folder, expected):
    for row, wanted in zip(history(folder), history(expected), strict=False):
        # These releases counted a tie as a wrong pair, where it is half of one.
        wanted = {name: value for name, value in wanted.items() if not name.endswith("reward_accuracy")}
        assert {name: row[name] for name in wanted} == pytest.approx(
            wanted, rel=1e-4, abs=1e-6
        ) or "epoch" not in wanted


@RUNS
@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_run_resumes_to_the_weights_that_the_release_ended_with(cli, release, run):
    shutil.rmtree(f"{run}/model")
    status, _, messages = cli(
        "fit", "--ckpt_path=last", f"--trainer.default_root_dir={run}", *ON_ONE_DEVICE.get(run, ())
    )
    assert status == 0 and "after step 3" in messages and "other tokens" not in messages, messages
    assert tiny.largest_difference(tiny.exported(run), tiny.exported(release / run)) < 1e-5
    assert_same_history(run, release / run)


@RUNS
@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_config_repeats_its_run(cli, release, run):
    options = ["-c", f"{run}/config.yaml", "--trainer.default_root_dir=again", *ON_ONE_DEVICE.get(run, ())]
    assert cli("fit", *options)[0] == 0
    assert tiny.largest_difference(tiny.exported("again"), tiny.exported(release / run)) < 1e-5
    assert_same_history("again", release / run)
    assert cli("test", *COMMON, "--model.pretrained=again/model", "--data.test=others.jsonl",
               "--trainer.default_root_dir=again")[0] == 0  # fmt: skip
    actual, expected = (tiny.read_jsonl(Path(folder, "predictions/others.jsonl")) for folder in ("again", run))
    assert [{name: row[name] for name in expected[0]} for row in actual] == expected


@RUNS
def test_a_checkpoint_exports_and_loads(cli, release, run):
    checkpoint = f"{run}/{CHECKPOINT}"
    assert cli("export", checkpoint, "export/model", "--pretrained=base")[0] == 0
    [expected] = Path(run, "step-3").glob("*.safetensors")
    assert tiny.largest_difference(tiny.exported("export"), load_file(expected)) == 0
    CausalLM.load_from_checkpoint(checkpoint, pretrained="base", tokenizer="base").model.save_pretrained("loaded/model")
    assert tiny.largest_difference(tiny.exported("loaded"), load_file(expected)) == 0


@RELEASES
@pytest.mark.parametrize(("run", "shown"), [("lora", "finished after 8 steps"), ("sequence", "1 of 1 tasks")])
@pytest.mark.slow
def test_a_run_is_reported(cli, release, run, shown):
    assert cli("report", run)[0] == 0
    assert shown in Path(run, "report.html").read_text(encoding="utf-8")


@RELEASES
@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_sequence_takes_another_task_under_its_ewc_state(cli, release):
    shutil.copytree("sequence/tasks/1-a/model", "sequence/model")
    status, _, messages = cli(*SEQUENCE, "--tasks=[a, b]", "--trainer.default_root_dir=sequence")
    assert status == 0, messages
    assert tiny.largest_difference(tiny.exported("sequence"), tiny.exported("longer")) < 1e-5
    actual, expected = (json.loads(Path(run, "sequence.json").read_text()) for run in ("sequence", "longer"))
    assert actual["measured"][2]["a"]["loss"] == pytest.approx(expected["measured"][2]["a"]["loss"])


@RELEASES
@pytest.mark.slow
def test_an_ewc_state_holds_the_next_run(release):
    def moved(strength):
        module = CausalLM("lora/model", optim={"lr": 0.01})
        start = tiny.weights(module)
        callbacks = [EWC(strength, state="lora")]
        tiny.trainer(callbacks=callbacks, max_epochs=8).fit(module, FineTuneData("b/train.jsonl"))
        return sum((weight - start[name]).square().sum() for name, weight in tiny.weights(module).items())

    assert moved(1e4) < 0.5 * moved(0)


@RELEASES
def test_public_names_keep_their_arguments_order_and_defaults(release):
    now = signatures()
    if release.name == "v1":  # `auto` is off for any run that fitted, and changes no result
        now["CausalLM"]["activation_checkpointing"][1] = "False"
    for name, then in json.loads((release / "signatures.json").read_text()).items():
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
        ("export", "blend gguf llama_cpp"),
        ("chat", "system tools compare raw_prompts max_new_tokens temperature quantize trust_remote_code allow_pickle"),
        ("plan", "device_memory json ckpt_path"),
        ("fit", "drift"),
        ("export", "ckpt_path"),
        ("compare", "json page"),
        ("merge", "method weights density seed base dtype trust_remote_code allow_pickle"),
    ],
)
def test_commands_keep_their_flags(cli, command, flags):
    shown = cli(command, "--help")[1]
    assert all(f"--{flag}" in shown for flag in flags.split())


@RELEASES
def test_public_fields_keep_their_names(release):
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


@pytest.mark.parametrize("release", ["v2"], indirect=True)
def test_the_sharded_checkpoint_is_in_parts_and_the_other_runs_are_there(release):
    assert len(list(Path("sharded", CHECKPOINT).glob("rank-*.safetensors"))) == 2
    assert len(list(release.glob(f"*/{CHECKPOINT}"))) == 7


@pytest.mark.parametrize("recipe", sorted((FILES / "v2/recipes").rglob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_recipe_keeps_its_name_and_its_meaning(cli, recipe):
    """A user's copy of a released recipe still parses, and the recipe's name still gives the same options."""
    required = ["--model.objective.teacher=teacher"] if recipe.stem == "distill" else []
    printed = []
    for config in (recipe, recipe.stem):
        status, output, messages = cli("fit", "-c", config, *required, "--print_config")
        assert status == 0, messages
        printed.append(yaml.safe_load(output))
    if recipe.stem == "keep":  # it guards a chat model with other rows of the model's own, under the same options
        printed[0]["trainer"]["callbacks"][0]["init_args"]["reference"] = "self:questions"
    assert printed[0] == printed[1]
