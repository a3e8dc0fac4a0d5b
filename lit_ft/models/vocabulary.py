"""Apply the user's special tokens and chat template to a tokenizer, and resize a model's embeddings to fit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_ft.common.errors import UsageError, as_usage_error, check_choice
from lit_ft.common.options import to_serializable
from lit_ft.processing.chat import Chat, TemplateVariables, builtin_template, with_defaults

_TOKEN_ROLES = ("pad_token", "eos_token", "bos_token", "unk_token", "extra")


@dataclass
class TokenizerOptions:
    """The options of a model that choose its tokenizer and change it.

    Attributes:
        tokenizer: A tokenizer, or its folder or Hub id. None stands for the model's own.
        special_tokens: The token for each role, such as `eos_token`. The role `extra` takes a list of new tokens.
        chat_template: `builtin`, a Jinja template or the path of one. None keeps the tokenizer's.
        chat_template_kwargs: Default values for the template's variables, such as `enable_thinking`.
    """

    tokenizer: str | PreTrainedTokenizerBase | None
    special_tokens: Mapping[str, str | list[str]]
    chat_template: str | None
    chat_template_kwargs: TemplateVariables


def adapt_tokenizer(tokenizer: PreTrainedTokenizerBase, options: TokenizerOptions) -> list[int]:
    """Give the tokenizer its special tokens and chat template, and return the ids of the tokens that this added."""
    original_size = len(tokenizer)
    _add_special_tokens(tokenizer, options.special_tokens)
    _set_chat_template(tokenizer, options.chat_template)
    _set_template_defaults(tokenizer, options.chat_template_kwargs)
    return list(range(original_size, len(tokenizer)))


def _add_special_tokens(tokenizer: PreTrainedTokenizerBase, special_tokens: Mapping[str, str | list[str]]) -> None:
    """Give the tokenizer each role's token, and refuse it if it still has no end token."""
    for role, token in special_tokens.items():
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


def _set_chat_template(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> None:
    """Set the tokenizer's template from the word `builtin`, from Jinja source or from the path of a file."""
    if chat_template == "builtin":
        tokenizer.chat_template = builtin_template(tokenizer)
    elif chat_template is not None:
        with as_usage_error("model.chat_template must be `builtin`, a template or its file"):
            is_jinja = "{{" in chat_template or "{%" in chat_template
            tokenizer.chat_template = chat_template if is_jinja else Path(chat_template).read_text(encoding="utf-8")


def _set_template_defaults(tokenizer: PreTrainedTokenizerBase, kwargs: TemplateVariables) -> None:
    """Write default values of variables into the tokenizer's template, and refuse a variable that it never reads."""
    if not kwargs:
        return

    chat = Chat(tokenizer)
    defaults = to_serializable(kwargs)
    for name in defaults:
        if not chat.reads(name):
            raise UsageError(f"model.chat_template_kwargs: the chat template has no variable {name!r}. Remove it.")

    if isinstance(chat.template, str):
        tokenizer.chat_template = with_defaults(chat.template, defaults)
    else:  # several named templates, such as one for tool use
        tokenizer.chat_template = {name: with_defaults(template, defaults) for name, template in chat.template.items()}


def resize_vocabulary(model: PreTrainedModel, size: int, has_values: bool, exactly: bool = False) -> None:
    """Grow the model's input embeddings and LM head to `size` tokens, if they have fewer.

    Args:
        model: A model that can't be resized is left as it is.
        size: The number of tokens.
        has_values: Whether the weights are loaded. If so, new embeddings start near the mean of the others.
        exactly: Also shrink matrices that have more tokens than `size`.
    """
    if not hasattr(model, "resize_token_embeddings"):
        return

    if exactly or size > len(model.get_input_embeddings().weight):
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # hides its notice about how new embeddings start
        model.resize_token_embeddings(size, mean_resizing=has_values)
        transformers.logging.set_verbosity(verbosity)
