"""`model.special_tokens` and `model.chat_template`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError, as_usage_error, check_choice
from lit_ft.common.options import to_serializable
from lit_ft.processing.chat import Chat, Kwargs, builtin_template, with_defaults

_TOKEN_ROLES = ("pad_token", "eos_token", "bos_token", "unk_token", "extra")


@dataclass
class TokenizerOptions:
    tokenizer: str | PreTrainedTokenizerBase | None
    special_tokens: Mapping[str, str | list[str]]
    chat_template: str | None
    chat_template_kwargs: Kwargs


def adapt_tokenizer(tokenizer: PreTrainedTokenizerBase, options: TokenizerOptions) -> list[int]:
    """Give it the special tokens and the template, and return the ids of the tokens that were added."""
    size, chat_template = len(tokenizer), options.chat_template
    for role, token in options.special_tokens.items():
        check_choice("model.special_tokens", role, _TOKEN_ROLES)
        if role == "extra":
            tokenizer.add_tokens([token] if isinstance(token, str) else token, special_tokens=True)
        else:
            tokenizer.add_special_tokens({role: token})
    if tokenizer.eos_token_id is None:
        raise UsageError(
            "The tokenizer declares no end token, so the model could not learn to stop. "
            "Name one, as in model.special_tokens='{eos_token: </s>}'."
        )
    if chat_template == "builtin":
        tokenizer.chat_template = builtin_template(tokenizer)
    elif chat_template is not None:
        with as_usage_error("model.chat_template must be `builtin`, a template or its file"):
            is_text = "{{" in chat_template or "{%" in chat_template
            tokenizer.chat_template = chat_template if is_text else Path(chat_template).read_text(encoding="utf-8")
    _set_template_defaults(tokenizer, options.chat_template_kwargs)
    return list(range(size, len(tokenizer)))


def _set_template_defaults(tokenizer: PreTrainedTokenizerBase, kwargs: Kwargs) -> None:
    if not kwargs:
        return
    chat, values = Chat(tokenizer), to_serializable(kwargs)
    if unread := [name for name in values if not chat.reads(name)]:
        raise UsageError(f"model.chat_template_kwargs: the chat template has no variable {unread[0]!r}. Remove it.")
    if isinstance(chat.template, str):
        tokenizer.chat_template = with_defaults(chat.template, values)
    else:
        tokenizer.chat_template = {name: with_defaults(one, values) for name, one in chat.template.items()}


def fit_vocabulary(model: PreTrainedModel, size: int, has_values: bool, exactly: bool = False) -> None:
    """Give added tokens rows, near the mean of the others."""
    if hasattr(model, "resize_token_embeddings") and (exactly or size > len(model.get_input_embeddings().weight)):
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        model.resize_token_embeddings(size, mean_resizing=has_values)
        transformers.logging.set_verbosity(verbosity)
