"""Write the model card, the `README.md` of an exported model."""

import math
from collections.abc import Mapping
from pathlib import Path

import yaml
from huggingface_hub import ModelCardData

from lit_ft.models.spec import ModelSpec
from lit_ft.processing.chat import Chat
from lit_ft.reporting import rewards, summary
from lit_ft.reporting.history import History

_LISTED_OPTIONS = ("lora", "quantize", "config", "optim", "generation", "chat_template_kwargs")


def model_card(
    spec: ModelSpec,
    is_adapter: bool,
    step: int,
    history: History,
    facts: Mapping[str, object],
    chat_template: str | None,
    options: Mapping[str, object],
) -> str:
    """Return the Markdown of an exported model's card: what it is, how to use it, its scores and how it was trained.

    Args:
        spec: The description of the model, which names its base and has its tokenizer.
        is_adapter: Whether the export is a LoRA adapter rather than a whole model.
        step: The optimizer step of the exported weights.
        history: The run's logged metrics.
        facts: What to list about the training, such as the sizes of its data.
        chat_template: The chat template that the model was trained with, if any.
        options: The model's options.
    """
    paragraphs = _introduction(spec, is_adapter, step)
    paragraphs += ["## Use", f"```python\n{_usage(spec, is_adapter, is_chat=bool(chat_template))}\n```"]
    if is_adapter and spec.quantize:
        paragraphs.append(
            f"It was trained and scored on the base model in {spec.quantize}, and this code loads it unquantized. "
            "`lit-ft export --merge` writes the weights that were scored."
        )
    if chat_template and Chat(spec.tokenizer).is_builtin:
        paragraphs.append("It was trained with lit-ft's built-in chat template, which its tokenizer carries.")
    elif options.get("chat_template") or options.get("chat_template_kwargs"):
        paragraphs.append("Its chat template is not the base model's. Use the one that its tokenizer carries.")
    paragraphs += _scores(history, step)
    paragraphs += ["## Training", *rewards.describe_training(history, step, advises=False)]
    paragraphs += ["The data's figures are rows.", _settings_listing(facts, options)]
    return "\n\n".join(paragraphs) + "\n"


def _introduction(spec: ModelSpec, is_adapter: bool, step: int) -> list[str]:
    """Return the card's YAML metadata for the Hub, and the sentence that says what the model is."""
    base_model = spec.source.base[0]
    # A local path means nothing to others, and may be private.
    is_on_hub = bool(base_model) and not Path(base_model).exists()
    metadata = ModelCardData(
        base_model=base_model if is_on_hub else None,
        library_name="peft" if is_adapter else "transformers",
        tags=["lit-ft"],
    )

    if base_model:
        relation = "A LoRA adapter for" if is_adapter else "A fine-tune of"
        description = f"{relation} `{base_model}`" if is_on_hub else f"{relation} a local model"
    else:
        description = "A model trained from scratch"
    return [f"---\n{metadata.to_yaml()}\n---", f"{description}, after {step:,} steps with lit-ft."]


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


def _scores(history: History, step: int) -> list[str]:
    """Return the paragraphs on the validation scores and the drift of the model at `step`, where they were measured.

    Drift is the KL divergence from the starting model on general prompts.
    """
    paragraphs = []
    if changes := summary.before_and_after(history, step):
        lines = ["| validation set | score | start | final |", "|---|---|---|---|"]
        for set_name, score, start, final in changes:
            cells = [_escape_markdown(set_name), _escape_markdown(score), summary.number(start), summary.number(final)]
            lines.append(f"| {' | '.join(cells)} |")
        paragraphs += ["## Scores", "\n".join(lines)]

    drifts = [record["val/drift"] for record in history.fit_records if record["step"] == step and "val/drift" in record]
    if drifts and drifts[-1]:  # a run that rolled back logs a step again, and the last record counts
        paragraphs.append(
            f"On general prompts, its KL divergence from the starting model is {drifts[-1]:.3f} nats a token."
        )
    return paragraphs


def _settings_listing(facts: Mapping[str, object], options: Mapping[str, object]) -> str:
    """Return the facts and the main model options that are set, as YAML in an indented code block."""
    settings = {**facts, **{name: options.get(name) for name in _LISTED_OPTIONS}}
    settings = {name: value for name, value in settings.items() if value}
    listing = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip()
    return "\n".join(f"    {line}" for line in listing.splitlines())


def _escape_markdown(name: str) -> str:
    """Return a user's name for something with HTML entities for all characters that could be taken as markup."""
    return "".join(char if char.isalnum() or char in " _-." else f"&#{ord(char)};" for char in name)
