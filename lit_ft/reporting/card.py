"""Write the model card, the `README.md` of an exported model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import ModelCardData

from lit_ft.checkpoints.provenance import origin_of
from lit_ft.checkpoints.record import Origin, RunRecord
from lit_ft.models.spec import ModelSpec
from lit_ft.processing.chat import Chat
from lit_ft.reporting import rewards
from lit_ft.reporting.card_history import describe_length, describe_origin, escape_markdown, table_of_stages
from lit_ft.reporting.changes import ScoreChange, table_of_changes
from lit_ft.reporting.classifier_card import classifier_usage
from lit_ft.reporting.history import History

_LISTED_OPTIONS = ("lora", "quantize", "config", "optim", "generation", "chat_template_kwargs")


class Trained(NamedTuple):
    """What a card tells of how some weights were trained."""

    record: RunRecord
    history: History
    changes: Sequence[ScoreChange]
    """Their scores, beside those of the last stage's starting model."""
    facts: Mapping[str, object]
    """What to list about the last stage, such as its batch size."""
    options: Mapping[str, object]
    """The model's options."""


def model_card(spec: ModelSpec, is_adapter: bool, chat_template: str | None, trained: Trained) -> str:
    """Return the Markdown of an exported model's card: what it is, how to use it, its scores and how it was trained.

    Args:
        spec: The description of the model, which names its base and has its tokenizer.
        is_adapter: Whether the export is a LoRA adapter rather than a whole model.
        chat_template: The chat template that the model was trained with, if any.
        trained: Its training.
    """
    record, history, _, facts, options = trained
    # The checkpoint of an earlier release doesn't say where its model comes from.
    origin = record.origin or origin_of(spec.source)
    paragraphs = _introduction(spec, is_adapter, record, origin)
    if spec.generates:
        paragraphs += ["## Use", f"```python\n{_usage(spec, is_adapter, is_chat=bool(chat_template))}\n```"]
    else:
        paragraphs += ["## Use", *classifier_usage(spec, is_adapter, is_chat=bool(chat_template))]
    if is_adapter and spec.quantize:
        paragraphs.append(
            f"It was trained and scored on the base model in {spec.quantize}, and this code loads it unquantized. "
            "`lit-ft export --merge` writes the weights that were scored."
        )
    if chat_template and Chat(spec.tokenizer).is_builtin:
        paragraphs.append("It was trained with lit-ft's built-in chat template, which its tokenizer carries.")
    elif options.get("chat_template") or options.get("chat_template_kwargs"):
        paragraphs.append("Its chat template is not the base model's. Use the one that its tokenizer carries.")
    paragraphs += _scores(trained)
    paragraphs += ["## History", describe_origin(origin), table_of_stages(record.training)]
    paragraphs += ["## The last stage", *rewards.describe_training(history, record.steps, advises=False)]
    paragraphs.append(_settings_listing(facts, options))
    return "\n\n".join(paragraphs) + "\n"


def _introduction(spec: ModelSpec, is_adapter: bool, record: RunRecord, origin: Origin | None) -> list[str]:
    """Return the card's YAML metadata for the Hub, and the sentence that says what the model is."""
    base_model = spec.source.base[0]
    if not base_model or Path(base_model).exists():  # a local path means nothing to others, and may be private
        # An adapter loads only onto its very base, while a whole model is a fine-tune of whatever it descends from.
        base_model = "" if is_adapter or origin is None else origin["name"] or ""
    metadata = ModelCardData(
        base_model=base_model or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=None if spec.generates else "text-classification",
        tags=["lit-ft"],
        **(origin["license"] if origin else {}),  # type: ignore[arg-type]
    )

    if origin is None and not is_adapter:
        description = "A model trained from scratch"
    else:
        relation = (
            "A LoRA adapter for" if is_adapter else "A merge of fine-tunes of" if record.merged else "A fine-tune of"
        )
        description = f"{relation} `{base_model}`" if base_model else f"{relation} a local model"
    return [f"---\n{metadata.to_yaml()}\n---", f"{description}, after {describe_length(record.training)} with lit-ft."]


def _usage(spec: ModelSpec, is_adapter: bool, is_chat: bool) -> str:
    """Return a Python program that generates with the exported model in transformers, as lit-ft does."""
    takes_images = spec.vision is not None
    task = "image-text-to-text" if takes_images else "text-generation"
    imports = [f"from transformers import {'GenerationConfig, ' if is_adapter else ''}pipeline"]
    lines = ['folder = "path/to/this/folder"']

    if is_adapter and not takes_images and _changes_base(spec):
        imports.insert(0, "from peft import AutoPeftModelForCausalLM")
        config_changes = "".join(f", {name}={value!r}" for name, value in spec.source.overrides.items())
        lines.append(f"model = AutoPeftModelForCausalLM.from_pretrained(folder{config_changes}).get_base_model()")
        lines.append(f'generate = pipeline("{task}", model, tokenizer=folder)')
    elif is_adapter:  # `pipeline` would take the base model's tokenizer, and so its chat template
        preprocessor = "processor" if takes_images else "tokenizer"
        lines.append(f'generate = pipeline("{task}", folder, {preprocessor}=folder)  # needs peft')
    else:
        lines.append(f'generate = pipeline("{task}", folder)')

    if is_adapter:
        lines.append("# Without this line, an adapter has its base model's stop tokens and decoding settings.")
        lines.append("generate.model.generation_config = GenerationConfig.from_pretrained(folder)")

    content = '[{"type": "text", "text": "Hello"}]' if takes_images else '"Hello"'
    prompt = f'[{{"role": "user", "content": {content}}}]' if is_chat else '"A prompt"'
    # `generate` needs the tokenizer for any stop strings.
    if takes_images:
        lines.append(f'print(generate(text={prompt}, generate_kwargs={{"tokenizer": generate.tokenizer}}))')
    else:
        lines.append(f"print(generate({prompt}, tokenizer=generate.tokenizer))")
    return "\n".join([*imports, "", *lines])


def _changes_base(spec: ModelSpec) -> bool:
    """Return whether the base model needs a changed config or more embeddings before it can take the adapter."""
    config = spec.source.config
    if config is None:
        return False
    return bool(spec.source.overrides) or len(spec.tokenizer) > getattr(
        config.get_text_config(), "vocab_size", math.inf
    )


def _scores(trained: Trained) -> list[str]:
    """Return the paragraphs on the model's scores and its drift, where they were measured.

    Drift is the KL divergence on general prompts from the starting model, or under `Recover` from the original one.
    """
    history, step, objective = trained.history, trained.record.steps, trained.record.objective
    paragraphs = []
    if trained.changes:
        columns, rows = table_of_changes(trained.changes)
        lines = [columns, ["---"] * len(columns), *([*map(escape_markdown, row[:2]), *row[2:]] for row in rows)]
        paragraphs += ["## Scores", "The start is that of the last stage, and ± is the 95% interval."]
        paragraphs.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))

    drifts = [record["val/drift"] for record in history.fit_records if record["step"] == step and "val/drift" in record]
    if drifts and drifts[-1]:  # a run that rolled back logs a step again, and the last record counts
        origin = "original" if objective == "Recover" else "starting"
        paragraphs.append(
            f"On general prompts, its KL divergence from the {origin} model is {drifts[-1]:.3f} nats a token."
        )
    return paragraphs


def _settings_listing(facts: Mapping[str, object], options: Mapping[str, object]) -> str:
    """Return the facts and the main model options that are set, as YAML in an indented code block."""
    settings = {**facts, **{name: options.get(name) for name in _LISTED_OPTIONS}}
    settings = {name: _without_unset(value) for name, value in settings.items() if value}
    listing = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip()
    return "\n".join(f"    {line}" for line in listing.splitlines())


def _without_unset(option: object) -> object:
    """Return a group of options without those that are None or empty."""
    if not isinstance(option, dict):
        return option
    return {name: value for name, value in option.items() if value not in (None, {}, [])}
