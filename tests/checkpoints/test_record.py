"""A run knows what it is: what it started from, and what it was trained with."""

import hashlib
import io
import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_ft import DPO, KTO, CausalLM, Checkpoints, Distill, FineTuneData, LwF, MultimodalLM, Objective, UsageError
from lit_ft.generation import self_generated
from lit_ft.models import digest
from tests import hub, reference, tiny, tiny_vision
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")

ROWS = tiny.rows(4, longest=3)
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " dog dog"} for row in ROWS]
VERDICTS = [{**row, "label": index % 2 == 0} for index, row in enumerate(ROWS)]
OPTIONS = {"optim": {"lr": 0.02, "schedule": "constant"}, "generation": {"max_new_tokens": 1}}
LAST = "run/checkpoints/step-00000002.ckpt"


def module_of(base, **options):
    return CausalLM(str(base), **{"lora": {"r": 2}, **OPTIONS, **options})


def fit(module, rows=ROWS, folder="run", epochs=1, callbacks=(), **options):
    """Train two steps an epoch, from the folder's last checkpoint if it has one, and return the module."""
    trainer = tiny.trainer(folder, max_epochs=epochs, callbacks=list(callbacks))
    trainer.fit(module, FineTuneData(rows, batch_size=2, **options), ckpt_path="last")
    return module


def change_tensor(folder, suffix, file="model.safetensors"):
    """Change the first tensor in a folder whose name has this ending."""
    tensors = {name: tensor.clone() for name, tensor in load_file(Path(folder, file)).items()}
    tensors[next(name for name in tensors if name.endswith(suffix))].mul_(-3)
    save_file(tensors, Path(folder, file), {"format": "pt"})


@pytest.fixture
def publish(monkeypatch):
    """Return a function that makes a copy of a folder the newest commit of a repository, in an offline Hub cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, name, letter):
        repository = Path("hub", f"models--{name.replace('/', '--')}")
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(letter * 40)
        if not Path(folder, "config.json").exists():  # offline, the cache must say that the Hub has no such file
            (repository / ".no_exist" / (letter * 40)).mkdir(parents=True)
            (repository / ".no_exist" / (letter * 40) / "config.json").touch()
        return shutil.copytree(folder, repository / "snapshots" / (letter * 40))

    return publish


def assert_same_weights(first, second):
    assert tiny.largest_difference(tiny.weights(first), tiny.weights(second)) < 1e-6


def test_the_digest_misses_no_value_and_reads_a_file_once(monkeypatch):
    monkeypatch.setattr(digest, "_MIN_CACHED_BYTES", 0)
    tensors = {"embedding": torch.zeros(5000, 16), "experts": torch.zeros(8, 100, 100)}
    weights = Path("weights")
    save_file(tensors, weights)
    digests = {digest.digest_of_files([weights])}
    for name, place in (("embedding", 1234), ("experts", 3), ("experts", (1, 50, 50))):
        tensors[name][place] += 1
        time.sleep(0.02)  # a tick of the file system's clock
        save_file(tensors, weights)
        digests.add(digest.digest_of_files([weights]))
    assert len(digests) == 4

    blob = Path("blobs", hashlib.sha256(weights.read_bytes()).hexdigest())  # as the Hub's cache has it
    blob.parent.mkdir()
    shutil.copy(weights, blob)
    Path("link").symlink_to(blob)
    monkeypatch.delattr(digest, "_read_sha256")
    assert digest.digest_of_files([Path("link")]) == digest.digest_of_files([weights])


def test_a_base_with_one_changed_tensor_is_refused_everywhere(cli, capsys):
    base = tiny.save("llama", "base", vocab_size=20_000)  # so large that the released fingerprint misses the blocks
    fingerprint = fit(module_of(base)).spec.source.fingerprint()
    change_tensor(base, "1.self_attn.k_proj.weight")
    assert module_of(base).spec.source.fingerprint() == fingerprint

    with pytest.raises(UsageError, match="now has other weights"):
        fit(module_of(base), epochs=2)
    with pytest.raises(UsageError, match="now has other weights"):
        CausalLM.load_from_checkpoint(LAST)
    CausalLM.load_from_checkpoint(LAST, pretrained=base)
    assert "loaded all the same" in capsys.readouterr().err
    assert "now has other weights" in cli("export", "run", "out", "--merge")[2]
    assert CausalLM("run").model is not None
    assert "was trained on other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("objective", "rows", "lora", "look"),
    [
        (DPO, PAIRS, {"r": 2}, "validate"),
        pytest.param(KTO, VERDICTS, None, "load", marks=pytest.mark.slow),
        pytest.param(DPO, PAIRS, {"r": 2}, "load", marks=pytest.mark.slow),
        pytest.param(lambda: DPO(precompute=True), PAIRS, None, "validate", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_look_at_a_checkpoint_does_not_make_it_the_reference(llama, objective, rows, lora, look):
    fit(module_of(llama, lora=lora, objective=objective()), rows)
    if look == "load":
        module = CausalLM.load_from_checkpoint(LAST)
    else:
        module = module_of(llama, lora=lora, objective=objective())
        tiny.trainer().validate(module, FineTuneData(val=rows[:1]), ckpt_path=LAST, verbose=False)
    unbroken = fit(module_of(llama, lora=lora, objective=objective()), rows, "unbroken", epochs=2)
    assert_same_weights(fit(module, rows, epochs=2), unbroken)


@pytest.mark.slow
def test_a_loaded_checkpoint_has_its_objective_unless_another_is_given_or_needed(llama):
    fit(module_of(llama, objective=DPO(0.7, "ipo")), PAIRS)
    for location in (LAST, Path(LAST).resolve().as_uri()):
        objective = CausalLM.load_from_checkpoint(location).objective
        assert (type(objective), objective.beta, objective.loss_type) == (DPO, 0.7, "ipo")
    assert type(CausalLM.load_from_checkpoint(LAST, label_smoothing=0.1).objective).__name__ == "Supervised"

    supervised = fit(CausalLM.load_from_checkpoint(LAST, objective=None), folder="named")
    assert_same_weights(fit(CausalLM.load_from_checkpoint(LAST), folder="unnamed"), supervised)


@dataclass
class OwnObjective(Objective):
    scale: float = 2.0

    def __call__(self, output, batch):
        return {"loss": (-self.scale * output.sequence_log_probs, "tokens")}


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["is not imported", "is gone"])
def test_an_objective_that_cannot_be_rebuilt_is_named(llama, capsys, obstacle):
    shutil.copytree(llama, "teacher")
    fit(module_of(llama, objective=Distill("teacher") if obstacle == "is gone" else OwnObjective()))
    shutil.rmtree("teacher")
    assert type(CausalLM.load_from_checkpoint(LAST).objective).__name__ == "Supervised"
    assert obstacle in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_started_from_weights_in_memory_resumes_only_from_those(llama):
    fit(module_of(llama), folder="first")

    def after_first():
        return CausalLM.load_from_checkpoint("first/checkpoints/step-00000002.ckpt", objective=DPO())

    unbroken = fit(after_first(), PAIRS, "unbroken", epochs=2)
    fit(after_first(), PAIRS)
    shutil.copytree("run", "copy")
    with pytest.raises(UsageError, match="an earlier fit or checkpoint had changed"):
        fit(module_of(llama, objective=DPO()), PAIRS, epochs=2)
    assert_same_weights(fit(after_first(), PAIRS, epochs=2), unbroken)
    assert_same_weights(fit(module_of("first", objective=DPO()), PAIRS, "copy", epochs=2), unbroken)
    for folder in ("run", "copy"):
        record = json.loads(Path(folder, "model/lit_ft.json").read_text())
        [stage] = record["stages"] + record["stages_in_memory"]
        assert (stage["objective"], stage["steps"], record["objective"]) == ("Supervised", 2, "DPO")


def test_flipped_labels_and_a_config_that_computes_otherwise_are_refused(llama):
    fit(module_of(llama, objective=KTO()), VERDICTS)
    flipped = [{**row, "label": not row["label"]} for row in VERDICTS]
    with pytest.raises(UsageError, match="which training answers are good and which bad"):
        fit(module_of(llama, objective=KTO()), flipped)
    with pytest.raises(UsageError, match=r"model.config.hidden_act has changed \(silu then, relu now\)"):
        fit(module_of(llama, objective=KTO(), config={"hidden_act": "relu"}), VERDICTS)
    fit(module_of(llama, objective=KTO(), config={"hidden_act": "silu"}), VERDICTS)  # the base's own value


@pytest.mark.slow
def test_a_starting_adapter_keeps_its_dropout_and_another_one_is_refused(llama):
    fit(module_of(llama, lora={"r": 2, "dropout": 0.1}), folder="first")
    assert module_of("first", lora={"r": 2, "dropout": 0}).model.peft_config["default"].lora_dropout == 0
    assert fit(module_of("first")).model.peft_config["default"].lora_dropout == 0.1
    change_tensor("first/model", "lora_B.weight", "adapter_model.safetensors")
    with pytest.raises(UsageError, match="starts from has changed"):
        fit(module_of("first"), epochs=2)


def test_changes_that_leave_the_state_valid_are_named(llama, capsys):
    fit(module_of(llama, objective=DPO()), PAIRS, callbacks=[LwF()])
    capsys.readouterr()
    options = {"objective": DPO(0.3, "ipo"), "config": {"attention_dropout": 0.1}, "optim": {"lr": 0.001}}
    assert fit(module_of(llama, **options), PAIRS, epochs=2).trainer.global_step == 4
    messages = capsys.readouterr().err
    for change in ("beta has changed (0.1 then, 0.3 now)", "loss_type has", "LwF no longer", "dropout has", "lr has"):
        assert change in messages


@pytest.mark.slow
def test_another_teacher_is_named_and_a_moved_one_is_not(llama, capsys):
    fit(module_of(llama, objective=Distill(llama)))
    shutil.copytree(llama, "teacher")
    fit(module_of(llama, objective=Distill("teacher")), epochs=2)
    assert "another loss" not in capsys.readouterr().err
    change_tensor("teacher", "q_proj.weight")
    fit(module_of(llama, objective=Distill("teacher")), epochs=3)
    assert "the teacher has other weights" in capsys.readouterr().err


@pytest.mark.parametrize("is_released", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_checkpoint_is_scored_with_its_objective_under_its_own_step(cli, llama, is_released):
    pairs = tiny.write_jsonl("pairs.jsonl", PAIRS)
    fit(module_of(llama, objective=DPO(beta=0.7)), pairs, epochs=2, val=pairs, callbacks=[Checkpoints(keep=3)])
    if is_released:
        contents = torch.load(LAST)
        del contents["lit_ft"]["record"]
        torch.save(contents, LAST)
    options = [f"--ckpt_path={LAST}", "--trainer.default_root_dir=run", "--trainer.precision=32-true"]
    status, _, messages = cli("validate", *options, f"--data.val={pairs}")
    assert status == 0, messages
    *_, scored = rows = history("run")
    assert scored["step"] == 2 and scored["val/loss"] == pytest.approx(rows[2]["val/loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_an_adapter_is_scored_on_the_base_that_it_was_trained_on(cli, capsys, monkeypatch, is_released):
    pytest.importorskip("bitsandbytes")
    base = tiny.save("llama", "base", hidden_size=64, intermediate_size=128, initializer_range=0.2)
    rows = tiny.write_jsonl("rows.jsonl", ROWS)
    fit(module_of(base, quantize="nf4", config={"hidden_act": "relu"}), rows, val=rows)
    if is_released:
        Path("run/model/lit_ft.json").unlink()
    options = ["--model.pretrained=run", "--trainer.default_root_dir=scores", "--trainer.precision=32-true"]
    status, _, messages = cli("validate", *options, f"--data.val={rows}")
    assert status == 0 and "model.quantize=nf4, which is used again" in messages, messages
    assert history("scores")[-1]["val/loss"] == pytest.approx(history("run")[-1]["val/loss"], rel=1e-4)

    status, _, messages = cli("validate", *options, f"--data.val={rows}", "--model.quantize=null")
    assert status == 0 and "is loaded with null" in messages, messages
    assert history("scores")[-1]["val/loss"] != pytest.approx(history("run")[-1]["val/loss"], rel=1e-4)

    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    status, _, messages = cli("chat", "run")
    assert status == 0 and "was trained with" not in messages  # the warning that follows
    assert "is loaded with null" in cli("chat", "run", "--quantize=none")[2]

    assert CausalLM("run").model is not None  # a fit may follow, so the options stay the user's
    assert "was trained with model.quantize=nf4, and is loaded with null" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_on_the_hub_brings_its_record(llama):
    rows = tiny.write_jsonl("rows.jsonl", ROWS)
    fit(module_of(llama, config={"hidden_act": "relu"}), rows)
    with hub.serving({path.name: path.read_bytes() for path in Path("run/model").iterdir()}) as server:
        process = hub.run_against(server, "validate", "--model.pretrained=me/adapter", f"--data.val={rows}")
    assert process.returncode == 0 and "{'hidden_act': 'relu'}, which is used again" in process.stderr, process.stderr


@pytest.mark.slow
def test_the_base_is_read_at_its_commit_after_its_branch_has_moved(cli, llama, publish):
    first_commit = publish(llama, "me/base", "a")
    unbroken = fit(module_of("me/base"), folder="unbroken", epochs=2)
    expected = reference.logits(unbroken.model)
    with pytest.raises(Killed):
        fit(module_of("me/base"), epochs=2, callbacks=[KillAt(3)])
    change_tensor(publish(llama, "me/base", "b"), "v_proj.weight")

    assert_same_weights(fit(module_of("me/base"), epochs=2), unbroken)
    assert cli("export", "run", "out", "--merge")[0] == 0
    loaded = CausalLM.load_from_checkpoint("run/checkpoints/step-00000004.ckpt")
    for model in (reference.load("out"), loaded.model, CausalLM("run").model):
        assert torch.allclose(reference.logits(model), expected, atol=1e-4)

    fit(module_of("me/base", revision="a" * 40), epochs=2)
    shutil.rmtree(first_commit)
    with pytest.raises(UsageError, match=f"trained on me/base at commit {'a' * 40}"):
        fit(module_of("me/base"), epochs=3)


@pytest.mark.slow
def test_the_teacher_and_the_starting_adapter_are_read_at_their_commits(llama, publish):
    fit(module_of(llama), folder="first")
    publish("first/model", "me/adapter", "a")
    publish(llama, "me/teacher", "a")

    def new_module():
        return module_of("me/adapter", objective=Distill("me/teacher"))

    unbroken = fit(new_module(), folder="unbroken", epochs=2)
    fit(new_module())
    change_tensor(publish("first/model", "me/adapter", "b"), "lora_B.weight", "adapter_model.safetensors")
    change_tensor(publish(llama, "me/teacher", "b"), "v_proj.weight")

    assert_same_weights(fit(CausalLM.load_from_checkpoint(LAST), epochs=2), unbroken)
    Path("run/checkpoints/step-00000004.ckpt").unlink()
    assert_same_weights(fit(new_module(), epochs=2), unbroken)
    newer = fit(new_module(), folder="newer", epochs=2)
    assert tiny.largest_difference(tiny.weights(newer), tiny.weights(unbroken)) > 1e-3


@pytest.mark.slow
def test_the_image_encoder_is_read_at_its_commit(llama, publish):
    publish(llama, "me/base", "a")
    first_commit = publish(tiny_vision.save_encoder("encoder"), "me/encoder", "a")

    def train(folder, epochs):
        module = MultimodalLM("me/base", vision_encoder="me/encoder", **OPTIONS)
        return fit(module, tiny_vision.rows(4), folder, epochs)

    unbroken = train("unbroken", epochs=2)
    train("run", epochs=1)
    change_tensor(publish("encoder", "me/encoder", "b"), "projection.weight")
    assert_same_weights(train("run", epochs=2), unbroken)
    shutil.rmtree(first_commit)
    with pytest.raises(UsageError, match="now has other weights"):
        train("run", epochs=3)


@pytest.mark.slow
def test_a_module_that_has_trained_resumes_on_its_own_text(llama, monkeypatch):
    monkeypatch.setitem(self_generated._SIZES, "small", (8, 8))
    module = fit(module_of(llama), replay="self")
    assert fit(module, epochs=2, replay="self").trainer.ckpt_path is not None


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_second_fit_keeps_to_text_of_the_model_that_it_starts_from(llama, monkeypatch, lora):
    monkeypatch.setenv("LIT_FT_CACHE", str(Path("cache").resolve()))
    monkeypatch.setitem(self_generated._SIZES, "small", (8, 8))
    module = fit(module_of(llama, lora=lora), folder="first", epochs=3, callbacks=[LwF(reference="self")])
    fit(module, folder="second", callbacks=[LwF(reference="self")])
    fit(module_of("first", lora=lora), folder="from_files", callbacks=[LwF(reference="self")])
    first, second, from_files = (Path(folder, "self.jsonl").read_text() for folder in ("first", "second", "from_files"))
    assert first != second == from_files
