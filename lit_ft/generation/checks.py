"""The checks of generation settings that transformers would make only once it generates, after a run has trained.

They are made only for a run that generates. Any other run has no use for the settings, and takes them as they are.
"""

from collections.abc import Callable

from transformers import GenerationConfig, NoBadWordsLogitsProcessor, SequenceBiasLogitsProcessor
from transformers.generation import GenerationMode

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.generation.sampler import Settings

_DEFAULT_TOP_K = 50  # transformers' own, which makes `penalty_alpha` alone ask for contrastive search

_SETTINGS_BY_REMOTE_MODE = {
    GenerationMode.DOLA_GENERATION: ("dola_layers",),
    GenerationMode.CONTRASTIVE_SEARCH: ("penalty_alpha",),
    GenerationMode.GROUP_BEAM_SEARCH: ("num_beam_groups",),
    GenerationMode.CONSTRAINED_BEAM_SEARCH: ("force_words_ids", "constraints"),
}
"""The ways of decoding that transformers has only as code on the Hub, and the settings that ask for each."""

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number above 0", lambda value: value > 0),
    "top_k": ("a whole number from 0 on", lambda value: value == 0 or (isinstance(value, int) and value > 0)),
    "top_p": ("a number from 0 to 1", lambda value: value >= 0),
    "min_p": ("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "top_h": ("a number above 0, up to 1", lambda value: 0 < value <= 1),
    "typical_p": ("a number above 0, up to 1", lambda value: value > 0),
    "repetition_penalty": ("a number above 0", lambda value: value > 0),
    "encoder_repetition_penalty": ("a number above 0", lambda value: value > 0),
}
"""What each number must be, in words and as a test. transformers takes a `top_p` or `typical_p` above 1 as 1."""

_WARPER_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p")


def check_can_generate(settings: Settings) -> None:
    """Refuse settings with which no model could generate."""
    _check_mode(settings)
    _check_values(settings)


def warn_of_ignored(settings: Settings) -> None:
    """Warn of a `penalty_alpha` that transformers would ignore."""
    if settings.get("penalty_alpha") and _mode_of(settings) != GenerationMode.CONTRASTIVE_SEARCH:
        log.warning("model.generation.penalty_alpha has no effect, because this is no contrastive search.")


def _check_values(settings: Settings) -> None:
    """Refuse a value from which transformers can't build its logits processor."""
    for name, (expected, is_valid) in _RANGES.items():
        value = settings.get(name)
        if value is None or (name in _WARPER_SETTINGS and not settings["do_sample"]):
            continue
        if not isinstance(value, int | float) or not is_valid(value):
            raise UsageError(f"model.generation.{name} must be {expected}, and is {value!r}.")

    for name, processor in ("bad_words_ids", NoBadWordsLogitsProcessor), ("sequence_bias", SequenceBiasLogitsProcessor):
        if settings.get(name) is not None:
            with as_usage_error(f"model.generation.{name}"):
                processor(settings[name])


def _check_mode(settings: Settings) -> None:
    """Refuse a way of decoding that lit-ft can't run."""
    if settings.get("token_healing"):
        raise UsageError("model.generation.token_healing would change the prompts, which is not supported. Remove it.")
    if settings.get("cache_implementation") == "paged":
        raise UsageError("model.generation.cache_implementation can't be `paged`. Remove it: lit-ft pages by itself.")

    for name in _SETTINGS_BY_REMOTE_MODE.get(_mode_of(settings), ()):
        if settings.get(name) is not None:
            raise UsageError(
                f"model.generation.{name} asks for a way of decoding that transformers has only as code on the Hub, "
                "which lit-ft doesn't run. Remove it."
            )


def _mode_of(settings: Settings) -> GenerationMode:
    """Return the way of decoding that the settings ask for."""
    config = GenerationConfig()
    vars(config).update({"top_k": _DEFAULT_TOP_K, **settings})  # the constructor would warn of that `top_k`
    with as_usage_error("model.generation"):  # a value may be of the wrong type
        return config.get_generation_mode()
