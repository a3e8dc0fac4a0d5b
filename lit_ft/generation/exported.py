"""The generation config of an export, with which transformers decodes as lit-ft did when it scored the model."""

import copy

from transformers import GenerationConfig

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.generation.checks import check_can_generate
from lit_ft.generation.generate import generation_settings
from lit_ft.generation.sampler import Settings, for_one_answer

# What `generate` samples with by default. They are written out, because `pipeline` and servers have other defaults.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
# What is kept of a model's own config when decoding is greedy. Its penalties and beams are not.
_KEPT_WHEN_GREEDY = ("bos_token_id", "pad_token_id", "suppress_tokens", "stop_strings")


def exported_generation_config(
    model_config: GenerationConfig, settings: Settings, stop_ids: list[int]
) -> GenerationConfig:
    """Return the config that decodes with `settings`, the option `model.generation`, and ends a reply at `stop_ids`.

    As in lit-ft's own decoding, the model's config fills in the other settings only when sampling.
    """
    try:
        check_can_generate(settings)
    except UsageError as error:  # a run that never generated has taken them
        log.warning(f"The export decodes greedily, without model.generation: {error}")
        settings = generation_settings(None)

    if settings["do_sample"]:
        config = copy.deepcopy(model_config)
        for name, default in _SAMPLING_DEFAULTS.items():
            if getattr(config, name) is None:
                setattr(config, name, default)
    else:
        config = GenerationConfig(**{name: getattr(model_config, name) for name in _KEPT_WHEN_GREEDY})

    for name, value in for_one_answer(settings).items():
        setattr(config, name, value)
    if settings.get("eos_token_id") is None:
        config.eos_token_id = stop_ids
    if config.do_sample and config.top_k is None:  # None turns the filter off, but in a file it means the default
        config.top_k = 0

    # vLLM caps every answer at this length, so it is written only if the user chose it.
    if settings["max_new_tokens"] == generation_settings(None)["max_new_tokens"]:
        config.max_new_tokens = None
    return config
