"""Answers to a few prompts outside any trainer, for `model.generate` and `lit-ft chat`."""

from collections.abc import Callable, Mapping, Sequence

from lit_ft.common.batch import Prediction
from lit_ft.common.errors import UsageError
from lit_ft.data.encoding.in_memory import encode_prompts
from lit_ft.data.sampling.collate import pad_left
from lit_ft.data.sampling.loaders import EvalLoader, LoaderConfig
from lit_ft.generation.predictor import Predictor
from lit_ft.generation.sampler import Settings, answers_per_prompt
from lit_ft.training.module import TrainableModule

Prompt = str | Sequence[Mapping[str, object]] | Mapping[str, object]
"""A text, a list of messages, or a row in any format."""

_ANY_PAD_ID = 0  # the predictor removes the padding again


def answer(
    module: TrainableModule,
    prompts: Sequence[Prompt],
    settings: Settings,
    batch_size: int = 1,
    raw_prompts: bool = False,
    on_token: Callable[[int], None] | None = None,
) -> list[Prediction]:
    """Return a prediction for each prompt, or several adjacent ones under `num_return_sequences`.

    The prompts are encoded by the code that encodes training rows, so they have the format that the model learnt.

    Args:
        module: The model.
        prompts: What to answer.
        settings: The generation settings.
        batch_size: The most prompts that are answered at once.
        raw_prompts: Whether a text is given to the model as it is, without the chat template.
        on_token: Called with each new token as it is chosen.
    """
    if isinstance(prompts, str | Mapping) or any(map(_is_message, prompts)):
        raise UsageError("generate takes a list of prompts. Put a single text or dialogue in a list.")
    if not prompts:
        return []
    if batch_size < 1:
        raise UsageError(f"data.batch_size must be at least 1, not {batch_size}.")

    engine = module.engine
    engine.put_weights_on_device()

    queries = encode_prompts([_as_row(prompt) for prompt in prompts], module.input_spec(), raw_prompts)
    loader = EvalLoader(queries, LoaderConfig(batch_size, _ANY_PAD_ID), None, pad_left)
    loader.max_running = batch_size

    engine.prepare(module.packing, training=False)
    try:
        predictor = Predictor(engine, settings, on_token=on_token, samples=answers_per_prompt(settings))
        return [prediction for batch in loader for prediction in predictor(batch)]
    finally:
        engine.release()


def _is_message(prompt: Prompt) -> bool:
    return isinstance(prompt, Mapping) and "role" in prompt


def _as_row(prompt: Prompt) -> Mapping[str, object]:
    """Return the prompt as a row of data."""
    if isinstance(prompt, Mapping):
        return prompt
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": list(prompt)}
