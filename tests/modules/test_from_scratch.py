"""Models without pretrained weights, and models that are not transformers, train on proteins."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_ft import EWC, CausalLM, Checkpoints, EarlyStopWithRestart, FineTuneData, LwF, ProteinData, UsageError
from lit_ft.compute.network import Route
from lit_ft.data.protein import fim
from lit_ft.processing.proteins import AMINO_ACIDS, IDS
from tests import reference, tiny
from tests.callbacks.test_early_stop import Scripted
from tests.data.test_protein import write_families
from tests.own_model import Own
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}
CONFIGS = {
    "llama": {"model_type": "llama", **tiny.FAMILIES["llama"]},
    "mistral": {"model_type": "mistral", **tiny.FAMILIES["mistral"]},
    "mamba": {"model_type": "mamba", **tiny.FAMILIES["mamba"]},
    "xlstm": {"model_type": "xlstm", "hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2, "chunk_size": 16},
}


def build_module(kind, **options):
    """Return a module with random weights, from one of `CONFIGS` or, for `own`, from a user's `nn.Module`."""
    source = {"pretrained": Own()} if kind == "own" else {"config": CONFIGS[kind]}
    return CausalLM(**source, **{"optim": SGD, **options})


def plain_logits(model, sequence):
    """Return the logits of the model's own forward pass on one encoded sequence, as `(tokens, vocabulary)`."""
    ids = torch.tensor([sequence.input_ids])
    extras = {name: torch.tensor([values]) for name, values in sequence.extras.items()}
    if isinstance(model, Own):
        return model(ids, **extras)[0]
    # Without a mask, transformers would take each drop in the positions for a new example.
    has_positions = model.config.model_type in ("llama", "mistral")
    inputs = {"position_ids": extras["position_ids"], "attention_mask": torch.ones_like(ids)} if has_positions else {}
    return model(ids, use_cache=False, **inputs).logits[0]


@pytest.mark.parametrize(
    ("kind", "options", "loss", "route"),
    [
        ("llama", {}, "fim", Route.PACKED),
        ("llama", {"packing": False}, "fim", Route.PADDED),
        ("mistral", {}, "all", Route.PACKED),
        ("mamba", {}, "fim", Route.PADDED),
        ("xlstm", {}, "all", None),
        ("own", {}, "fim", Route.WHOLE),
        ("own", {"activation_checkpointing": True, "pass_tokens": 100}, "all", Route.WHOLE),
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_trains_as_a_plain_loop_does(kind, options, loss, route):
    write_families("set")
    module = build_module(kind, **options)
    data = ProteinData("set", train_on=loss, max_length=100, batch_size=2, shuffle=False)
    data.load(module, ("train",))
    plain = Own() if kind == "own" else copy.deepcopy(module.model)
    [examples] = data.sets["train"]
    tiny.trainer(max_epochs=2, accumulate_grad_batches=2).fit(module, data)

    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for epoch in range(2):
        for start in range(0, len(examples), 4):
            step = [examples.group(index, epoch)[0] for index in range(start, min(start + 4, len(examples)))]
            labels = torch.tensor([label for sequence in step for label in sequence.labels[1:]])
            logits = torch.cat([plain_logits(plain, sequence)[:-1] for sequence in step])
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert route in (None, module.network.route)


def test_a_step_with_nothing_to_train_gives_no_nan():
    Path("a.fa").write_text(">a\nLAG\n")
    module = build_module("own")
    tiny.trainer("run").fit(module, ProteinData("a.fa", train_on="fim"))
    assert history("run")[-1]["train/loss"] == history("run")[-1]["train/grad_norm"] == 0


@pytest.mark.parametrize("kind", ["llama", "own"])
@pytest.mark.slow
def test_a_resume_is_exact_across_a_restart_although_spans_are_redrawn(kind):
    write_families("set")

    def run(folder, *extra_callbacks):
        callbacks = [
            Scripted([5, 4, 9], [1, 1, 1, 1, 1]),
            Checkpoints(every_steps=1),
            EWC(reference="set", examples=2),
            LwF(),
            *extra_callbacks,
            EarlyStopWithRestart("val/a_all/scripted", patience=1),
        ]
        module = build_module(kind, optim={"name": "muon", "lr": 1e-2})
        data = ProteinData("set", {"a": "set/f2.fasta"}, max_length=100, batch_size=4)
        tiny.trainer(folder, max_epochs=4, callbacks=callbacks).fit(module, data, ckpt_path="last")
        return tiny.weights(module)

    whole = run("whole")
    with pytest.raises(Killed):
        run("broken", KillAt(5))
    assert tiny.largest_difference(run("broken"), whole) == 0
    assert history("whole")[-1]["restarts"] == 1
    assert {"val/a_all/perplexity", "val/a_fim/perplexity"} <= history("whole")[-1].keys()
    assert history("whole")[-1]["val/loss"] == history("whole")[-1]["val/a_all/loss"]


@pytest.mark.parametrize("kind", ["llama", "mamba", "own"])
def test_infilling_chooses_what_a_plain_loop_does_after_the_homologues(kind):
    Path("a.fa").write_text(">near\nMKLV\n>far\nMRLV\n>one\nM??VA?\n>two\n<mask>KLV\n")
    module = build_module(kind)
    [predictions] = tiny.trainer().predict(module, ProteinData(predict="a.fa", max_length=60))
    choices = [IDS[residue] for residue in AMINO_ACIDS]
    model = module.model.eval()
    for row, protein, spans in zip(predictions, ("M??VA?", "?KLV"), ([(1, 3), (5, 6)], [(0, 1)]), strict=True):
        while "?" in protein:
            sequence = fim.encode_proteins("", [("MRLV", []), ("MKLV", []), (protein, spans)], False)
            scores = plain_logits(model, sequence)[sequence.input_ids.index(IDS["<unk>"]) - 1, choices]
            protein = protein.replace("?", AMINO_ACIDS[scores.argmax()], 1)
        assert row.prediction == protein
    assert [row.id for row in predictions] == ["one", "two"]


def test_a_plain_module_trains_on_text_and_answers_greedily():
    rows = tiny.rows(6)
    tokenizer = tiny.tokenizer()
    module = CausalLM(Own(len(tokenizer)), tokenizer=tokenizer, freeze_layers=1, generation={"max_new_tokens": 3})
    trainer = tiny.trainer("run")
    data = FineTuneData(rows, predict=rows)
    trainer.fit(module, data)
    assert {name.partition(".")[0] for name in module.engine.trainable()} == {"blocks", "head"}
    for row, answer in zip(rows, trainer.predict(module, data)[0], strict=True):
        ids = torch.tensor([tokenizer.encode(row["prompt"])])
        for _ in range(3):
            logits = module.model(ids, torch.arange(ids.shape[1])[None], torch.zeros_like(ids))
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
        assert answer.token_ids == ids[0, -3:].tolist()


@pytest.mark.parametrize(
    "model",
    [f"--model.config={json.dumps(CONFIGS['mamba'])}", "--model.pretrained={class_path: tests.own_model.Own}"],
    ids=["config", "class"],
)
@pytest.mark.slow
def test_the_commands_train_it_and_fill_in_from_its_checkpoint(cli, model):
    write_families("set")
    Path("ask.fa").write_text(">a\nMK??V\n")
    shared = [
        "--data=ProteinData",
        "--data.max_length=100",
        "--trainer.default_root_dir=run",
        "--trainer.accelerator=cpu",
    ]
    status, _, messages = cli("fit", *shared, model, "--data.train=set")
    assert status == 0, messages

    is_users_class = "class_path" in model
    model_options = [model] if is_users_class else []
    status, _, messages = cli("predict", *shared, *model_options, "--ckpt_path=last", "--data.predict=ask.fa")
    assert status == 0, messages
    [row] = tiny.read_jsonl("run/predictions/ask.jsonl")
    assert (len(row["prediction"]), "?" in row["prediction"]) == (5, False)
    if not is_users_class:
        assert cli("export", "run", "export")[0] == 0
        assert cli("predict", *shared, "--model.pretrained=export", "--data.predict=ask.fa")[0] == 0
        assert tiny.read_jsonl("run/predictions/ask.jsonl") == [row]


def test_a_misspelt_config_is_refused():
    for config, message in (
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({**CONFIGS["llama"], "hiden_size": 8}, "hidden_size"),
    ):
        with pytest.raises(UsageError, match=message):
            CausalLM(config=config, tokenizer="protein").tokenizer  # noqa: B018
