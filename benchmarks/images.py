"""Score the two image recipes on Fashion-MNIST tiles, and time three epochs with a frozen encoder beside TRL."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import yaml
from common import DATA, ROOT, machine, report, rows, run_in_child_process
from speed import now

MODEL_OPTIONS = yaml.safe_load((ROOT / "configs/multimodal.yaml").read_text(encoding="utf-8"))["model"]["init_args"]
TIMED_ROWS = 64


def image_rows(split, count=None):
    """Return the first `count` rows of a split, or all of them, with absolute paths to their images."""
    return [{**row, "image": str(DATA / "images" / row["image"])} for row in rows(f"images/{split}.jsonl", count)]


def with_shuffled_images(test_rows):
    """Return the rows with their images shuffled among them, which shows what a model scores without looking."""
    donors = random.Random(0).sample(test_rows, len(test_rows))
    return [{**row, "image": donor["image"]} for row, donor in zip(test_rows, donors, strict=True)]


def score_recipe(name, folder):
    """Train the named recipe, and report its time, its scores and how many answers plain transformers repeats."""
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History

    test_rows = image_rows("test")
    (folder / "shuffled.json").write_text(json.dumps(with_shuffled_images(test_rows)), encoding="utf-8")

    shared = ["-c", f"{ROOT}/configs/{name}.yaml", f"--trainer.default_root_dir={folder}/run", "--trainer.devices=1"]
    start = time.perf_counter()
    cli(["fit", *shared, f"--data.train={DATA}/images/train.jsonl"])
    minutes = (time.perf_counter() - start) / 60

    shared.append(f"--model.pretrained={folder}/run/model")
    cli(["test", *shared, f"--data.test=[{DATA}/images/test.jsonl, {folder}/shuffled.json]"])
    scores = History.from_run_folder(folder / "run").records[-1]

    cli(["predict", *shared, f"--data.predict={DATA}/images/test.jsonl", "--trainer.precision=32-true"])
    lines = (folder / "run/predictions/test.jsonl").read_text().splitlines()
    answers = [json.loads(line)["prediction"] for line in lines]
    expected = plain_answers(folder / "run/model", test_rows)
    same = sum(ours.strip() == theirs.strip() for ours, theirs in zip(answers, expected, strict=True))
    report(
        minutes=minutes,
        exact_match=scores["test/test/exact_match"],
        shuffled=scores["test/shuffled/exact_match"],
        same_in_plain=same,
    )


def plain_answers(folder, test_rows):
    """Return the greedy answers that plain transformers gives to the rows, with the model in `folder`."""
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    dialogues = []
    for row in test_rows:
        content = [{"type": "image", "path": row["image"]}, {"type": "text", "text": row["prompt"]}]
        dialogues.append([{"role": "user", "content": content}])

    inputs = processor.apply_chat_template(
        dialogues, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def time_lit_ft(folder):
    """Report the seconds that three epochs take with lit-ft."""
    from lightning import Callback, Trainer

    from lit_ft import FineTuneData, MultimodalLM
    from lit_ft.cli.parser import default_precision

    class Clock(Callback):
        def on_train_start(self, *arguments):
            self.start = time.perf_counter()

        def on_train_epoch_end(self, *arguments):
            self.seconds = time.perf_counter() - self.start

    model = MultimodalLM(MODEL_OPTIONS["pretrained"], lora={"r": 16}, processor=MODEL_OPTIONS["processor"])
    clock = Clock()
    options = {"accelerator": "cpu", "max_epochs": 3, "precision": default_precision("cpu"), "logger": False}
    trainer = Trainer(**options, default_root_dir=folder, enable_checkpointing=False, callbacks=[clock])
    trainer.fit(model, FineTuneData(image_rows("train", TIMED_ROWS)))
    report(seconds=clock.seconds)


def time_trl(folder):
    """Report the seconds that three epochs take with TRL.

    It trains the same weights, with a base in bf16 and without activation checkpointing, as suits it best.
    """
    import datasets
    import torch
    import transformers
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from lit_ft.cli.parser import default_precision

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.start = now()

        def on_epoch_end(self, *args, **kwargs):
            self.seconds = now() - self.start

    bf16 = default_precision("cpu") == "bf16-mixed"
    processor = transformers.AutoProcessor.from_pretrained(MODEL_OPTIONS["pretrained"], **MODEL_OPTIONS["processor"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL_OPTIONS["pretrained"], dtype=torch.bfloat16 if bf16 else torch.float32
    )

    dialogues = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in image_rows("train", TIMED_ROWS)
    ]
    data = datasets.Dataset.from_list(dialogues).cast_column("image", datasets.Image("RGB"))

    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", modules_to_save=["connector"])
    options = {"gradient_checkpointing": False, "max_grad_norm": 0, "save_strategy": "no", "report_to": "none"}
    arguments = SFTConfig(folder, num_train_epochs=3, per_device_train_batch_size=8, bf16=bf16, use_cpu=True, **options)
    clock = Clock()
    trainer = SFTTrainer(
        model, arguments, train_dataset=data, processing_class=processor, peft_config=lora, callbacks=[clock]
    )
    trainer.train()
    report(seconds=clock.seconds)


def measure(name, folder):
    """Time the trainer called `name`, or score the recipe of that name."""
    if name == "lit-ft":
        time_lit_ft(folder)
    elif name == "trl":
        time_trl(folder)
    else:
        score_recipe(name, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["multimodal", "composed", "lit-ft", "trl"])
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure(args.parts[0], args.child)
        return

    print(machine())
    for name in args.parts:
        with tempfile.TemporaryDirectory() as temporary:
            print(name, *run_in_child_process(__file__, "--parts", name, "--child", temporary), flush=True)


if __name__ == "__main__":
    main()
