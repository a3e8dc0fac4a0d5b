"""The two image recipes on Fashion-MNIST tiles, and three epochs with a frozen encoder beside TRL."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import yaml
from common import DATA, ROOT, in_own_process, machine, report, rows

VLM = yaml.safe_load((ROOT / "configs/multimodal.yaml").read_text(encoding="utf-8"))["model"]["init_args"]
TIMED_ROWS = 64


def examples(split, count=None):
    return [{**row, "image": str(DATA / "images" / row["image"])} for row in rows(f"images/{split}.jsonl", count)]


def recipe(name, folder):
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History

    test = examples("test")
    others = random.Random(0).sample(test, len(test))
    shuffled = [{**row, "image": other["image"]} for row, other in zip(test, others, strict=True)]
    (folder / "shuffled.json").write_text(json.dumps(shuffled), encoding="utf-8")
    shared = ["-c", f"{ROOT}/configs/{name}.yaml", f"--trainer.default_root_dir={folder}/run", "--trainer.devices=1"]
    start = time.perf_counter()
    cli(["fit", *shared, f"--data.train={DATA}/images/train.jsonl"])
    minutes, shared = (time.perf_counter() - start) / 60, [*shared, f"--model.pretrained={folder}/run/model"]
    cli(["test", *shared, f"--data.test=[{DATA}/images/test.jsonl, {folder}/shuffled.json]"])
    scores = History.of_run(folder / "run").rows[-1]
    cli(["predict", *shared, f"--data.predict={DATA}/images/test.jsonl", "--trainer.precision=32-true"])
    ours = [json.loads(line)["prediction"] for line in (folder / "run/predictions/test.jsonl").read_text().splitlines()]
    same = sum(a.strip() == b.strip() for a, b in zip(ours, plain_answers(folder / "run/model", test), strict=True))
    report(
        minutes=minutes,
        exact_match=scores["test/test/exact_match"],
        shuffled=scores["test/shuffled/exact_match"],
        same_in_plain=same,
    )


def plain_answers(folder, test):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    turns = [
        [{"role": "user", "content": [{"type": "image", "path": r["image"]}, {"type": "text", "text": r["prompt"]}]}]
        for r in test
    ]
    inputs = processor.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def timed_lit_ft(folder):
    from lightning import Callback, Trainer

    from lit_ft import FineTuneData, MultimodalLM
    from lit_ft.cli.parser import default_precision

    class Clock(Callback):
        def on_train_start(self, *arguments):
            self.start = time.perf_counter()

        def on_train_epoch_end(self, *arguments):
            self.seconds = time.perf_counter() - self.start

    model, clock = MultimodalLM(VLM["pretrained"], lora={"r": 16}, processor=VLM["processor"]), Clock()
    options = {"accelerator": "cpu", "max_epochs": 3, "precision": default_precision("cpu"), "logger": False}
    trainer = Trainer(**options, default_root_dir=folder, enable_checkpointing=False, callbacks=[clock])
    trainer.fit(model, FineTuneData(examples("train", TIMED_ROWS)))
    report(seconds=clock.seconds)


def timed_trl(folder):
    """The same weights are trained, with a base in bf16 and without activation checkpointing, as suits it best."""
    import datasets
    import torch
    import transformers
    from peft import LoraConfig
    from speed import peer_clock
    from trl import SFTConfig, SFTTrainer

    from lit_ft.cli.parser import default_precision

    bf16, clock = default_precision("cpu") == "bf16-mixed", peer_clock()
    clock.on_train_begin, clock.on_epoch_begin = clock.on_epoch_begin, lambda *arguments, **options: None
    processor = transformers.AutoProcessor.from_pretrained(VLM["pretrained"], **VLM["processor"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        VLM["pretrained"], dtype=torch.bfloat16 if bf16 else torch.float32
    )
    dialogues = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in examples("train", TIMED_ROWS)
    ]
    data = datasets.Dataset.from_list(dialogues).cast_column("image", datasets.Image("RGB"))
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", modules_to_save=["connector"])
    options = {"gradient_checkpointing": False, "max_grad_norm": 0, "save_strategy": "no", "report_to": "none"}
    arguments = SFTConfig(folder, num_train_epochs=3, per_device_train_batch_size=8, bf16=bf16, use_cpu=True, **options)
    SFTTrainer(
        model, arguments, train_dataset=data, processing_class=processor, peft_config=lora, callbacks=[clock]
    ).train()
    report(seconds=clock.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["multimodal", "composed", "lit-ft", "trl"])
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        {"lit-ft": timed_lit_ft, "trl": timed_trl}.get(given.parts[0], lambda own: recipe(given.parts[0], own))(
            given.child
        )
    else:
        print(machine())
        for part in given.parts:
            with tempfile.TemporaryDirectory() as temporary:
                print(part, *in_own_process(__file__, "--parts", part, "--child", temporary), flush=True)
