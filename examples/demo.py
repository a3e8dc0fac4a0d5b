"""Teach SmolLM2-135M to write café orders as tickets, and show its answers to unseen orders before and after."""

import json
from pathlib import Path

from lightning import Trainer

from lit_ft import CausalLM, FineTuneData
from lit_ft.cli.parser import default_precision
from lit_ft.common.console import quieten_dependencies

quieten_dependencies()
lines = Path(__file__).with_name("orders.jsonl").read_text(encoding="utf-8").splitlines()
rows = [json.loads(line) for line in lines]

data = FineTuneData(train={"orders": rows[4:]}, val_split=16)
unseen = FineTuneData(predict=rows[:4])
model = CausalLM("HuggingFaceTB/SmolLM2-135M", lora={"r": 16}, optim={"lr": 2e-3}, generation={"max_new_tokens": 32})
trainer = Trainer(max_epochs=2, devices=1, precision=default_precision("auto"), logger=False)

# `predict` returns a list of batches, and the four orders fit in one.
[before] = trainer.predict(model, unseen)
trainer.fit(model, data)
[after] = trainer.predict(model, unseen)

for old, new in zip(before, after, strict=True):
    print(f"\n{old.prompt.splitlines()[0]}")
    for label, text in (("before", old.prediction), ("after", new.prediction), ("wanted", new.target)):
        print(f"  {label:<7}{' '.join(text.split())}")
