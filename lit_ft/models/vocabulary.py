"""`model.special_tokens` and `model.chat_template`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from lit_ft.common.errors import UsageError, check_choice, explained
from lit_ft.processing.chat import builtin_template

_TOKEN_ROLES = ("pad_token", "eos_token", "bos_token", "unk_token", "extra")


def adapt_tokenizer(tokenizer: Any, special_tokens: Mapping[str, Any], chat_template: str | None) -> list[int]:
    """Returns the ids of the tokens that were added."""
    size = len(tokenizer)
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
    if chat_template == "builtin":
        tokenizer.chat_template = builtin_template(tokenizer)
    elif chat_template is not None:
        with explained("model.chat_template must be `builtin`, a template or its file"):
            is_text = "{{" in chat_template or "{%" in chat_template
            tokenizer.chat_template = chat_template if is_text else Path(chat_template).read_text(encoding="utf-8")
    return list(range(size, len(tokenizer)))


def fit_vocabulary(model: Any, size: int, has_values: bool) -> None:
    """Give added tokens rows, near the mean of the others."""
    if hasattr(model, "resize_token_embeddings") and size > model.get_input_embeddings().weight.shape[0]:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        model.resize_token_embeddings(size, mean_resizing=has_values)
        transformers.logging.set_verbosity(verbosity)
