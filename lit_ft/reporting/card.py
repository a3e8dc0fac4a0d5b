"""The README.md of an exported model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from lit_ft.models.builder import ModelBuilder
from lit_ft.processing.chat import Chat
from lit_ft.reporting import summary
from lit_ft.reporting.history import History

_USE = """## Use

```python
from transformers import pipeline

generate = pipeline("{task}", "path/to/this/folder"){needs}
print(generate({prompt}))
```"""


def model_card(
    builder: ModelBuilder,
    is_adapter: bool,
    step: int,
    history: History,
    facts: Mapping[str, Any],
    chat_template: str | None,
    options: Mapping[str, Any],
) -> str:
    """`chat_template` is the one that was trained with, if any was."""
    base = builder.source.base[0]
    on_hub = bool(base) and not Path(base).exists()  # a local path means nothing to others, and may be private
    library = "peft" if is_adapter else "transformers"
    header = ModelCardData(base_model=base if on_hub else None, library_name=library, tags=["lit-ft"])
    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    what = f"{kind} {f'`{base}`' if on_hub else 'a local model'}" if base else "A model trained from scratch"
    use = _USE.format(
        task="text-generation" if builder.vision is None else "image-text-to-text",
        needs="  # needs peft" * is_adapter,
        prompt=("" if builder.vision is None else "text=")
        + ('[{"role": "user", "content": "Hello"}]' if chat_template else '"A prompt"'),
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"{what}, after {step:,} steps with lit-ft.", use]
    if chat_template and Chat(builder.tokenizer).is_builtin:
        parts.append("It was trained with lit-ft's built-in chat template, which its tokenizer carries.")
    elif options.get("chat_template") or options.get("chat_template_kwargs"):
        parts.append("Its chat template is not the base model's. Use the one that its tokenizer carries.")
    if scores := summary.before_and_after(history, step):
        rows = [
            f"| {_as_text(name)} | {_as_text(score)} | {summary.number(start)} | {summary.number(final)} |"
            for name, score, start, final in scores
        ]
        parts += ["## Scores", "\n".join(["| validation set | score | start | final |", "|---|---|---|---|", *rows])]
    if drift := next(
        (row["val/drift"] for row in history.steps[::-1] if row["step"] == step and "val/drift" in row), 0
    ):
        parts.append(f"On general prompts, its KL divergence from the starting model is {drift:.3f} nats a token.")
    own = {name: options.get(name) for name in ("lora", "quantize", "optim", "chat_template_kwargs")}
    settings = {name: value for name, value in {**facts, **own}.items() if value}
    listing = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip()
    parts += ["## Training", "The data's figures are rows.", "\n".join(f"    {line}" for line in listing.splitlines())]
    return "\n\n".join(parts) + "\n"


def _as_text(name: str) -> str:
    return "".join(c if c.isalnum() or c in " _-." else f"&#{ord(c)};" for c in name)
