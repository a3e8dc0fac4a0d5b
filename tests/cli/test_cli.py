import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback
from safetensors.torch import load_file

from lit_ft.cli.other_tools import OUR_NAMES
from lit_ft.cli.parser import default_precision
from lit_ft.models.source import ModelSource
from tests import hub, reference, tiny

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


@pytest.fixture
def options(llama):
    for name, count in (("train", 8), ("dev", 3)):
        tiny.write_jsonl(f"{name}.jsonl", tiny.rows(count))
    model = ["--model.pretrained", llama, "--model.generation.max_new_tokens=3", "--trainer.precision=32-true"]
    return [*model, "--data.train=train.jsonl", "--data.batch_size=4", "--trainer.accelerator=cpu"]


class NoteDtypes(Callback):
    def on_validation_start(self, trainer, module):
        Path("dtypes").write_text(" ".join({str(weight.dtype) for weight in module.parameters()}))


@pytest.mark.slow
def test_scoring_a_full_model_holds_no_masters(cli, options):
    options += ["--data.val=dev.jsonl", "--trainer.precision=bf16-mixed", '--model.freeze=["*norm*"]']
    options += [f"--trainer.callbacks={__name__}.NoteDtypes"]
    losses = []
    for command, folder, more, dtype in [
        ("validate", "start", [], "torch.bfloat16"),
        ("fit", "run", [], "torch.float32"),
        ("validate", "run", ["--ckpt_path=last"], "torch.float32"),
    ]:
        assert cli(command, *options, *more, f"--trainer.default_root_dir={folder}")[0] == 0
        assert Path("dtypes").read_text() == dtype
        losses.append(float(next(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))["val/loss"]))
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


def test_scoring_a_full_model_names_its_route_and_checks_its_globs(cli, options):
    assert "Batches run packed" in cli("validate", *options, "--data.val=dev.jsonl")[2]
    status, _, messages = cli("validate", *options, "--data.val=dev.jsonl", '--model.freeze=["*nrom*"]')
    assert status == 2 and "*nrom*" in messages


def test_fit_test_and_predict(cli, options):
    status, _, messages = cli("fit", *options, "--model.lora.r=2", "--data.val=dev.jsonl")
    assert status == 0 and "Training 1,856 of" in messages
    [run] = Path("runs").iterdir()
    assert {path.name for path in run.iterdir()} == {
        "config.yaml",
        "metrics.csv",
        "run.json",
        "checkpoints",
        "scores",
        "model",
        "loss.png",
        "report.html",
    }
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    assert [(row["step"], bool(row["train/loss"]), bool(row["val/dev/loss"])) for row in rows] == [
        ("0", False, True),
        ("1", True, False),
        ("2", True, True),
    ]

    again = ["-c", run / "config.yaml", "--model.pretrained", run / "model", "--trainer.default_root_dir", run]
    status, table, _ = cli("test", *again, "--data.test=dev.jsonl")
    assert status == 0
    header, *lines = (line.split() for line in table.splitlines())
    assert header == ["set", "score", "rows", "value"]
    assert [line[2] for line in lines] == ["loss", "perplexity", "token_accuracy", "exact_match", "rouge_l"]
    *names, value, _, margin = lines[0]
    assert names == ["test", "dev", "loss", "3"]
    assert float(value) == pytest.approx(float(rows[2]["val/dev/loss"]), abs=float(margin) / 3)
    assert cli("predict", *again, "--data.predict=train.jsonl")[0] == 0
    assert [len(tiny.read_jsonl(run / "predictions" / f"{name}.jsonl")) for name in ("dev", "train")] == [3, 8]

    best = ["--ckpt_path=best", "--trainer.default_root_dir", run]
    _, best_table, _ = cli("validate", *best, "--data.val=dev.jsonl", "--trainer.precision=32-true")
    assert best_table.splitlines()[1].split()[2:] == lines[0][2:]


@pytest.mark.slow
def test_config_yaml_reproduces_the_run(cli, options):
    cli("fit", *options, "--model.lora={r: 2, dropout: 0.1}", "--seed_everything=3", "--trainer.default_root_dir=a")
    assert cli("fit", "-c", "a/config.yaml", "--trainer.default_root_dir=b")[0] == 0
    assert tiny.largest_difference(*(load_file(f"{run}/model/adapter_model.safetensors") for run in "ab")) == 0


def test_configs_layer_and_numbers_mean_what_they_look_like(cli, llama):
    Path("a.yaml").write_text(f"model:\n  pretrained: {llama}\n  lora: {{r: 4}}\n  optim: {{lr: 1e-4, warmup: 2}}\n")
    Path("b.yaml").write_text(
        "model:\n  lora: {dropout: 0.1}\n  optim: {warmup: 3}\ntrainer:\n  callbacks: [EarlyStopWithRestart]\n"
    )
    config = yaml.safe_load(cli("fit", "-c", "a.yaml", "-c", "b.yaml", "--print_config")[1])
    model = config["model"]["init_args"]
    assert (model["lora"]["r"], model["lora"]["dropout"]) == (4, 0.1)
    assert (model["optim"]["lr"], model["optim"]["warmup"]) == (1e-4, 3)
    assert config["trainer"]["callbacks"][0]["class_path"].endswith("EarlyStopWithRestart")


@pytest.mark.parametrize("config", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_shipped_config_parses(cli, config):
    status, printed, messages = cli("fit", "-c", config, "--print_config")
    assert status == 0, messages
    assert yaml.safe_load(printed) != yaml.safe_load(cli("fit", "--print_config")[1])


def test_preview_marks_trained_tokens_without_loading_weights(cli, options, monkeypatch):
    monkeypatch.delattr(ModelSource, "model")
    row = tiny.rows(8)[0]
    assert f"<s>{row['prompt']}⟦{row['completion']}</s>⟧" in cli("preview", *options, "--trainer.devices=8")[1]
    lines = [json.loads(line) for line in cli("preview", *options, "--json")[1].splitlines()]
    ids, labels = reference.encode(tiny.tokenizer(), row)
    assert len(lines) == 8 and lines[0] == {"id": "r0", "input_ids": ids[0].tolist(), "labels": labels[0].tolist()}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.train=nope.jsonl"], "nope.jsonl does not exist"),
        (["--data.val=broken.jsonl"], "broken.jsonl row 2: not valid JSON"),
        (["--data.train=null"], "set data.train"),
        (["--data.batch_sise=2"], "Did you mean batch_size?"),
        (["--model.optim.lrr=1"], "lrr"),
        (["--trainer.max_epoch=1"], "Did you mean max_epochs?"),
        (["--model.optim.name=adam"], "Did you mean 'adamw'?"),
        (["--model.optim.lr=-1"], "model.optim.lr must be"),
        (["--model.optim.schedule=cosin"], "Did you mean 'cosine'?"),
        (["--data.batch_size=many"], "batch_size"),
        (["--data.max_length=9999"], "512 tokens at most"),
        (["--data.max_length=3"], "train.jsonl row 1: the prompt alone fills"),
        (["--model.pretrained=./nowhere"], "does not exist"),
        (["--trainer.strategy=nonsense"], "invalid strategy"),
        (["--trainer.default_root_dir=taken"], "taken already holds a run"),
        (["--trainer.default_root_dir=train.jsonl"], "Can't write to train.jsonl"),
        (["--trainer.val_check_interval=50"], "val_check_interval"),
        (["--trainer.limit_train_batches=1", "--trainer.accumulate_grad_batches=2"], "multiple of"),
        (["--ckpt_path=nope.ckpt"], "nope.ckpt does not exist"),
        (["-c", "nope.yaml"], "nope.yaml"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_input_is_one_message_before_weights_load(cli, options, arguments, message, monkeypatch):
    monkeypatch.delattr(ModelSource, "model")
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    Path("taken/model").mkdir(parents=True)
    status, _, messages = cli("fit", *options, *arguments)
    error = messages[messages.index("error: ") :]
    assert status == 2 and message in error and len(error.splitlines()) <= 3, messages
    assert not list(Path("runs").glob("*"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"avx512_bf16": True}, "bf16-mixed"), ({"amx_bf16": True}, "bf16-mixed"), ({"avx2": True}, "32-true")],
)
def test_the_default_precision_is_bf16_only_where_it_is_native(flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert default_precision("cpu") == expected


def test_help_lists_the_options_of_the_default_classes(cli):
    text = cli("fit", "--help")[1]
    assert all(
        option in text for option in ("--model.pretrained", "--model.optim.lr", "--data.train", "--trainer.max_epochs")
    )


def test_import_and_help_load_no_heavy_package():
    code = "import sys, lit_ft.cli; lit_ft.cli.main(['--help']); "
    code += "assert not {'torch', 'deepspeed', 'bitsandbytes'} & set(sys.modules)"
    assert "preview" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_a_hub_data_set_is_read_by_name_and_split(llama):
    files = {f"{split}.jsonl": json.dumps({"id": split, "text": "the cat"}).encode() for split in ("train", "test")}
    with hub.serving(files) as server:
        done = hub.run_against(
            server, "preview", "--model.pretrained", llama, "--data.train={a: me/rows, b: 'me/rows:test'}", "--json"
        )
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == ["train", "test"], done.stderr


def test_no_option_of_a_command_is_taken_for_another_tools():
    assert not {"drift", "json", "examples", "tasks", "metric", "seed_everything"} & set(OUR_NAMES)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.batchsize=2", "Unknown option data.batchsize. Did you mean batch_size?"),
        ("--data.batch-size=2", "Unknown option data.batch-size. Did you mean --data.batch_size?"),
        ("--model.lora.alfa=2", "Unknown option model.lora.alfa. Did you mean alpha?"),
        ("--model.lora.target_module+=q", "Unknown option model.lora.target_module. Did you mean target_modules?"),
        ("--trainer.callback+=EWC", "Unknown option trainer.callback. Did you mean callbacks?"),
        ("--learning_rate=1", "Unknown option learning_rate. Did you mean --model.optim.lr?"),
        ("--model.use_peft", "Unknown option model.use_peft. Did you mean --model.lora.r?"),
        ("--zzz=1", "Unknown option zzz. See `lit-ft fit --help`."),
    ],
)
def test_a_mistyped_option_gets_one_line_with_a_suggestion(cli, option, message):
    status, _, messages = cli("fit", option)
    assert status == 2 and messages == f"error: {message}\n"


def test_a_mistyped_recipe_is_refused_before_torch_is_imported():
    code = "import sys; sys.modules['torch'] = None; from lit_ft.cli import main; main(['fit', '--config=qloar'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and "Did you mean 'qlora'?" in done.stderr
