"""Answers to a few prompts, outside any trainer."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lit_ft.common.batch import Prediction
from lit_ft.common.errors import UsageError
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.sampling.collate import pad_left
from lit_ft.data.sampling.loaders import EvalLoader, LoaderConfig
from lit_ft.generation.predictor import Predictor

if TYPE_CHECKING:
    from lit_ft.modules.causal import CausalLM

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A text, a list of messages, or a row in any format."""


def answer(
    module: "CausalLM",
    prompts: Sequence[Prompt],
    settings: Mapping[str, Any],
    batch_size: int = 1,
    raw_prompts: bool = False,
    on_token: Callable[[int], None] | None = None,
) -> list[Prediction]:
    """They are encoded by the code that encodes training rows, so the model sees the tokens that it was trained on."""
    if isinstance(prompts, str | Mapping) or any(isinstance(one, Mapping) and "role" in one for one in prompts):
        raise UsageError("generate takes a list of prompts. Put a single text or dialogue in a list.")
    if not prompts:
        return []
    rows = [
        one if isinstance(one, Mapping) else {"prompt": one} if isinstance(one, str) else {"messages": list(one)}
        for one in prompts
    ]
    engine = module.engine
    if (device := next(engine.network.parameters()).device).type != "cpu":  # the user may have moved it
        engine.network.device = device
    if not engine.backend.shards_weights:  # a trainer leaves it on the CPU
        engine.network.to(engine.network.device)
    with tempfile.TemporaryDirectory() as cache:
        data = FineTuneData(long_rows="error", batch_size=batch_size, raw_prompts=raw_prompts, cache_dir=cache)
        data.connect(module)
        [asked] = data.read({"prompts": rows}, "predict")
        loader = EvalLoader(asked, LoaderConfig(batch_size, data.pad_id), None, pad_left)
        loader.most_rows = batch_size
        engine.prepare(module.packing, training=False)
        try:
            predictor = Predictor(engine, settings, on_token=on_token)
            return [row for batch in loader for row in predictor(batch)]
        finally:
            engine.network.fusions.clear()
