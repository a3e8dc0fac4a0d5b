"""`MultimodalLM` trains, answers and exports as plain transformers does, with each tower trained as asked."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from lit_ft import EWC, BoxAccuracy, FineTuneData, LwF, MultimodalLM, PredictionWriter, UsageError
from lit_ft.compute.network import Route
from lit_ft.models.structure import blocks_of
from tests import reference, tiny, tiny_vision
from tests.callbacks.test_ewc import assert_close, stored
from tests.training.helpers import history

ROWS = tiny_vision.rows(8)
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}
END_TOKEN = 1
ALIGNERS = ("multi_modal_projector", "connector", "visual.merger", "visual.deepstack_merger_list")


def tower(name):
    """Return the tower that the parameter of this name belongs to."""
    if any(module_name in name for module_name in ALIGNERS):
        return "aligner"
    if any(module_name in name for module_name in ("vision_tower", "vision_model", "visual")):
        return "vision"
    return "language"


def native(family, **options):
    """Return a module around a tiny model of a family that has its own image encoder."""
    options = {"optim": SGD, "generation": {"max_new_tokens": 4}, **options}
    return MultimodalLM(tiny_vision.model(family), processor=tiny_vision.processor(family), **options)


def fit(module, folder=None, batch_size=4, data=None, **options):
    """Train two epochs with four rows in a step, and return the trainer and the data module."""
    data = FineTuneData(**{"train": ROWS, "predict": ROWS, "batch_size": batch_size, "shuffle": False, **(data or {})})
    trainer = tiny.trainer(folder, accumulate_grad_batches=4 // batch_size, **{"max_epochs": 2, **options})
    trainer.fit(module, data)
    return trainer, data


def plain_loop(family, lr_by_tower):
    """Take the steps of `fit` in plain PyTorch, on the towers that have a learning rate, and return the model."""
    model = tiny_vision.model(family)
    processor = tiny_vision.processor(family)
    groups = []
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(tower(name) in lr_by_tower)
        if parameter.requires_grad:
            groups.append({"params": parameter, "lr": lr_by_tower[tower(name)]})
    optimizer = torch.optim.SGD(groups)

    for start in (0, 4, 0, 4):
        examples = [tiny_vision.encode(processor, row) for row in ROWS[start : start + 4]]
        counts = [(labels != -100).sum() for _, labels, _ in examples]
        for (ids, labels, image_inputs), count in zip(examples, counts, strict=True):
            (model(input_ids=ids, labels=labels, **image_inputs).loss * count / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def answers(model, processor, rows):
    """Return the token ids of plain transformers' greedy answer to each row, without the end token."""
    all_ids = []
    for row in rows:
        prompt = tiny_vision.encode(processor, row, reply=False)
        output = model.eval().generate(**prompt, max_new_tokens=4, do_sample=False, pad_token_id=END_TOKEN)
        ids = output[0, prompt["input_ids"].shape[1] :].tolist()
        all_ids.append(ids[:-1] if ids[-1] == END_TOKEN else ids)
    return all_ids


def predicted(trainer, module, data):
    """Return the token ids of lit-ft's answer to each row."""
    return [row.token_ids for batch in trainer.predict(module, data) for row in batch]


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize(
    ("vision_lr", "options", "batch_size"),
    [(None, {}, 4), (0.03, {"activation_checkpointing": True, "pass_tokens": 60}, 4), (None, {"packing": False}, 2)],
    ids=["frozen encoder", "all towers", "padded"],
)
@pytest.mark.slow
def test_a_run_equals_the_plain_loop_with_each_tower_at_its_learning_rate(family, vision_lr, options, batch_size):
    towers = {"aligner": {"lr_factor": 0.5}, "vision": {"train": "full", "lr": vision_lr} if vision_lr else {}}
    module = native(family, **towers, **options)
    trainer, data = fit(module, batch_size=batch_size)

    lr_by_tower = {"language": 0.1, "aligner": 0.05}
    if vision_lr:
        lr_by_tower["vision"] = vision_lr
    plain = plain_loop(family, lr_by_tower)
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert module.network.route is (Route.PADDED if family == "gemma3" or "packing" in options else Route.PACKED)
    assert predicted(trainer, module, data) == answers(plain, tiny_vision.processor(family), ROWS)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize(("room", "calls"), [(1, 4), (0, 2 * 5)])
@pytest.mark.slow
def test_a_frozen_encoder_sees_each_image_once_if_there_is_room(family, room, calls, monkeypatch):
    module = native(family, image_cache_mb=room)
    block = type(blocks_of(module.model.get_encoder("image"))[0])
    forward = block.forward
    seen = []

    def watched_forward(*args, **kwargs):
        is_past_the_trial = bool(module.engine._route_checked_for)
        seen.append(module.trainer.training and is_past_the_trial)
        return forward(*args, **kwargs)

    monkeypatch.setattr(block, "forward", watched_forward)
    fit(module)
    assert sum(seen) == 3 * calls  # four images; the two steps of an epoch have two and three of them


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return tiny_vision.save("llava", tmp_path_factory.mktemp("llava"))


@pytest.mark.parametrize(
    ("modes", "optimizer", "is_adapter"),
    [
        (("frozen", "full", "lora"), "adamw", True),
        (("lora", "lora", "frozen"), "muon", True),
        (("full", "frozen", "lora"), "adafactor", True),
        (("lora", "full", "full"), "adamw_8bit", False),
        (("full", "full", "frozen"), "galore", False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_tower_is_trained_as_asked_and_the_export_gives_the_same_answers(
    llava, cli, modes, optimizer, is_adapter, no_plots
):
    modes = dict(zip(("vision", "aligner", "language"), modes, strict=True))
    options = {name: {"train": mode} for name, mode in modes.items()}
    module = MultimodalLM(
        llava,
        **options,
        activation_checkpointing=True,
        optim={"name": optimizer, "lr": 1e-2, "args": {"rank": 4} if optimizer == "galore" else {}},
        generation={"max_new_tokens": 4},
    )
    module.engine  # noqa: B018
    start = tiny.weights(module)
    trainer, data = fit(module, "run")
    changed = [name for name, weight in tiny.weights(module).items() if not weight.equal(start[name])]
    moved = {(tower(name), "lora" if "lora_" in name else "full") for name in changed}
    assert moved == {(name, mode) for name, mode in modes.items() if mode != "frozen"}

    assert cli("export", "run", "export")[0] == 0
    for folder in ("run/model", "export"):
        plain = transformers.AutoModelForImageTextToText.from_pretrained(
            llava if is_adapter else folder, use_kernels=False
        )
        if is_adapter:
            plain = PeftModel.from_pretrained(plain, folder)
        processor = transformers.AutoProcessor.from_pretrained(folder)
        ids, _, image_inputs = tiny_vision.encode(processor, ROWS[0])
        expected = plain(input_ids=ids, **image_inputs).logits
        assert torch.allclose(expected, module.model.eval()(input_ids=ids, **image_inputs).logits, atol=1e-4)

    again = MultimodalLM("run/model", **options, generation={"max_new_tokens": 4})
    assert predicted(tiny.trainer(), again, data) == predicted(trainer, module, data) == answers(plain, processor, ROWS)


@pytest.mark.parametrize(("family", "options"), [("llama", {"lora": {"r": 2}}), ("qwen3", {"projector": "linear"})])
@pytest.mark.slow
def test_a_composed_model_exports_as_a_standard_llava(saved, family, options):
    options = {"vision_encoder": tiny_vision.save_encoder("encoder"), "generation": {"max_new_tokens": 4}, **options}
    module = MultimodalLM(
        saved(family), optim={"lr": 1e-2}, processor={"crop_size": {"height": 8, "width": 8}}, **options
    )
    trainer, data = fit(module, "run")
    plain = transformers.LlavaForConditionalGeneration.from_pretrained("run/model", use_kernels=False)
    processor = transformers.AutoProcessor.from_pretrained("run/model")
    assert (tiny_vision.encode(processor, ROWS[0])[0] == plain.config.image_token_id).sum() == 4
    assert predicted(trainer, module, data) == answers(plain, processor, ROWS)
    assert predicted(tiny.trainer(), MultimodalLM("run/model", **options), data) == answers(plain, processor, ROWS)
    assert plain.model.vision_tower.embeddings.cls_token.equal(
        load_file("encoder/model.safetensors")["embeddings.cls_token"]
    )
    assert Path("run/report.html").read_text().count("data:image/jpeg") == 3


@pytest.mark.slow
def test_ewc_and_lwf_work_on_images(no_plots):
    module = native("llava")
    fit(module, "run", callbacks=[EWC(1, reference=ROWS[:3], labels="empirical", decay=0), LwF()])
    examples = [tiny_vision.encode(tiny_vision.processor("llava"), row) for row in ROWS]
    assert_close(stored("run", "fisher"), reference.fisher(module.model, examples))
    first, *_, last = history("run")[1:]
    assert first["train/lwf"] < 1e-6 < min(last["train/lwf"], last["train/ewc"])


def test_qlora_leaves_the_other_towers_whole(llava):
    module = MultimodalLM(llava, lora={"r": 2}, quantize="nf4")
    fit(module)
    quantized = [name for name, parameter in module.named_parameters() if type(parameter) is not torch.nn.Parameter]
    assert {tower(name) for name in quantized} == {"language"}


def test_towers_can_be_named_and_mistakes_are_refused(llava):
    last = "model.vision_tower.post_layernorm"
    module = MultimodalLM(llava, aligner={"modules": ["model.multi_modal_projector", last]})
    assert f"{last}.weight" in module.engine.trainable()
    for options, message in [
        ({"aligner": {"modules": ["projector"]}}, "no module is called"),
        ({"vision": {"lr": 1e-3}}, "is frozen"),
        ({"lora": {}, "language": {"train": "frozen"}}, "no tower has"),
        ({"lora": {"target_modules": ["q_proj"]}, "aligner": {"train": "lora"}}, "no layer that"),
        ({"processor": {"crop_sizes": 3}}, "Did you mean 'crop_size'"),
        ({"vision_encoder": "other"}, "has an image encoder already"),
    ]:
        with pytest.raises(UsageError, match=message):
            MultimodalLM(llava, **options).engine.trainable()


@pytest.mark.slow
def test_workers_decode_images_and_dumps_name_their_files(llava):
    tiny_vision.image(0).save("a.png")
    rows = [{"image": "a.png", "prompt": "the", "completion": "[0, 0, 1, 1]"}] * 2
    runs = [MultimodalLM(llava, generation={"max_new_tokens": 1}, metrics={"box": BoxAccuracy()}) for _ in range(2)]
    for workers, module in enumerate(runs):
        trainer, data = fit(
            module, f"run{workers}", data={"num_workers": workers, "test": rows}, callbacks=[PredictionWriter()]
        )
    assert tiny.largest_difference(*map(tiny.weights, runs)) == 0
    batch = next(iter(data.train_dataloader()))
    assert all(image.inputs for images in batch.inputs["images"] for image in images)
    assert trainer.test(module, data, verbose=False)[0]["test/test/box"] == 0
    first_prediction = tiny.read_jsonl("run1/predictions/test.jsonl")[0]
    assert first_prediction["images"] == [str(Path("a.png").resolve())]
