"""The part of a classifier's model card that says how to use it."""

from typing import cast

from lit_ft.models.classifier.generic import needs_generic_class
from lit_ft.models.classifier.source import ADAPTER_HEAD_CONFIG, ClassifierSource
from lit_ft.models.spec import ModelSpec

_MERGE_FIRST = "transformers can't build this adapter's model from its base. `lit-ft export --merge` writes it whole."


def classifier_usage(spec: ModelSpec, is_adapter: bool, is_chat: bool) -> list[str]:
    """Return the paragraphs with a Python program that gives the exported model's scores in transformers."""
    source = cast(ClassifierSource, spec.source)
    is_generic = needs_generic_class(source.required_config)
    has_more_tokens = len(spec.tokenizer) > source.required_config.get_text_config().vocab_size
    if is_adapter and (is_generic or has_more_tokens):
        return [_MERGE_FIRST]

    lines = ['folder = "path/to/this/folder"']
    if is_adapter:
        imports = "AutoConfig, AutoModelForSequenceClassification, pipeline"
        has_other_outputs = source.base_head is not None  # the adapter's head replaces the base's
        arguments = "folder, config=config" + (", ignore_mismatched_sizes=True" if has_other_outputs else "")
        lines += [
            f'config = AutoConfig.from_pretrained(f"{{folder}}/{ADAPTER_HEAD_CONFIG}")',
            f"model = AutoModelForSequenceClassification.from_pretrained({arguments})  # needs peft",
            'classify = pipeline("text-classification", model, tokenizer=folder)',
        ]
    else:
        imports = "pipeline"
        trust = ", trust_remote_code=True" if is_generic else ""
        lines.append(f'classify = pipeline("text-classification", folder{trust})')

    is_reward_model = spec.score_head is not None and spec.score_head.problem == "reward"
    if is_chat:
        reply = ', {"role": "assistant", "content": "An answer"}' if is_reward_model else ""
        lines += [
            f'messages = [{{"role": "user", "content": "A prompt"}}{reply}]',
            "text = classify.tokenizer.apply_chat_template(messages, tokenize=False)",
            "print(classify(text, top_k=None, add_special_tokens=False))",
        ]
    else:
        text = '"A prompt" + " and its answer"' if is_reward_model else '"A text"'
        lines.append(f"print(classify({text}, top_k=None))")
    return ["\n".join(["```python", f"from transformers import {imports}", "", *lines, "```"])]
