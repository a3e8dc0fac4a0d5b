import json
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
ALIGNERS = ("multi_modal_projector", "connector", "visual.merger", "visual.deepstack_merger_list")


def tower(name):
    is_vision = any(part in name for part in ("vision_tower", "vision_model", "visual"))
    return "aligner" if any(part in name for part in ALIGNERS) else "vision" if is_vision else "language"


def native(family, **options):
    options = {"optim": SGD, "generation": {"max_new_tokens": 4}, **options}
    return MultimodalLM(tiny_vision.model(family), processor=tiny_vision.processor(family), **options)


def fit(module, folder=None, batch_size=4, data=None, **options):
    data = FineTuneData(**{"train": ROWS, "predict": ROWS, "batch_size": batch_size, "shuffle": False, **(data or {})})
    trainer = tiny.trainer(folder, accumulate_grad_batches=4 // batch_size, **{"max_epochs": 2, **options})
    trainer.fit(module, data)
    return trainer, data


def plain_loop(family, rates):
    model, processor = tiny_vision.model(family), tiny_vision.processor(family)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(tower(name) in rates)
    optimizer = torch.optim.SGD(
        [{"params": p, "lr": rates[tower(n)]} for n, p in model.named_parameters() if p.requires_grad]
    )
    for start in (0, 4, 0, 4):
        examples = [tiny_vision.encode(processor, row) for row in ROWS[start : start + 4]]
        counts = [(labels != -100).sum() for _, labels, _ in examples]
        for (ids, labels, more), count in zip(examples, counts, strict=True):
            (model(input_ids=ids, labels=labels, **more).loss * count / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def answers(model, processor, rows):
    prompts = [tiny_vision.encode(processor, row, reply=False) for row in rows]
    outputs = [model.eval().generate(**prompt, max_new_tokens=4, do_sample=False, pad_token_id=1) for prompt in prompts]
    new = [output[0, prompt["input_ids"].shape[1] :].tolist() for output, prompt in zip(outputs, prompts, strict=True)]
    return [ids[:-1] if ids[-1] == 1 else ids for ids in new]


def predicted(trainer, module, data):
    return [row.token_ids for batch in trainer.predict(module, data) for row in batch]


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize(
    ("vision", "options", "batch_size"),
    [(None, {}, 4), (0.03, {"activation_checkpointing": True, "pass_tokens": 60}, 4), (None, {"packing": False}, 2)],
    ids=["frozen encoder", "all towers", "padded"],
)
@pytest.mark.slow
def test_a_run_equals_the_plain_loop_with_each_tower_at_its_rate(family, vision, options, batch_size):
    towers = {"aligner": {"lr_factor": 0.5}, "vision": {"train": "full", "lr": vision} if vision else {}}
    module = native(family, **towers, **options)
    trainer, data = fit(module, batch_size=batch_size)
    plain = plain_loop(family, {"language": 0.1, "aligner": 0.05, **({"vision": vision} if vision else {})})
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert module.network.route is (Route.PADDED if family == "gemma3" or "packing" in options else Route.PACKED)
    assert predicted(trainer, module, data) == answers(plain, tiny_vision.processor(family), ROWS)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize(("room", "calls"), [(1, 4), (0, 2 * 5)])
@pytest.mark.slow
def test_a_frozen_encoder_sees_each_image_once_if_there_is_room(family, room, calls, monkeypatch):
    module, seen = native(family, image_cache_mb=room), []
    block = type(blocks_of(module.model.get_encoder("image"))[0])
    forward = block.forward
    monkeypatch.setattr(
        block,
        "forward",
        lambda *a, **k: seen.append(module.trainer.training and bool(module.engine._checked_for)) or forward(*a, **k),
    )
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
    llava, cli, modes, optimizer, is_adapter, no_pictures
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
    moved = {
        (tower(n), "lora" if "lora_" in n else "full") for n, w in tiny.weights(module).items() if not w.equal(start[n])
    }
    assert moved == {pair for pair in modes.items() if pair[1] != "frozen"}
    assert cli("export", "run", "export")[0] == 0
    for folder in ("run/model", "export"):
        plain = transformers.AutoModelForImageTextToText.from_pretrained(
            llava if is_adapter else folder, use_kernels=False
        )
        plain = PeftModel.from_pretrained(plain, folder) if is_adapter else plain
        processor = transformers.AutoProcessor.from_pretrained(folder)
        ids, _, more = tiny_vision.encode(processor, ROWS[0])
        assert torch.allclose(
            plain(input_ids=ids, **more).logits, module.model.eval()(input_ids=ids, **more).logits, atol=1e-4
        )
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


def test_ewc_and_lwf_work_on_images(no_pictures):
    module = native("llava")
    fit(module, "run", callbacks=[EWC(1, reference=ROWS[:3], labels="empirical", decay=0), LwF()])
    examples = [tiny_vision.encode(tiny_vision.processor("llava"), row) for row in ROWS]
    assert_close(stored("run", "fisher"), reference.fisher(module.model, examples))
    first, *_, last = history("run")[1:]
    assert first["train/lwf"] < 1e-6 < min(last["train/lwf"], last["train/ewc"])


def test_qlora_leaves_the_other_towers_whole(llava):
    module = MultimodalLM(llava, lora={"r": 2}, quantize="nf4")
    fit(module)
    assert {tower(n) for n, p in module.named_parameters() if type(p) is not torch.nn.Parameter} == {"language"}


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
    assert all(one.inputs for own in next(iter(data.train_dataloader())).inputs["images"] for one in own)
    assert trainer.test(module, data, verbose=False)[0]["test/test/box"] == 0
    assert json.loads(Path("run1/predictions/test.jsonl").read_text().splitlines()[0])["images"] == [
        str(Path("a.png").resolve())
    ]
