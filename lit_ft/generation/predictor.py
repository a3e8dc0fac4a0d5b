"""A batch's queries to predictions, as text."""

from functools import partial
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from transformers import GenerationMixin, StopStringCriteria

from lit_ft.common.batch import BLANK, EvalBatch, Prediction, Query, Tensors
from lit_ft.compute.engine import Engine
from lit_ft.generation.generate import generate
from lit_ft.generation.infilling import fill, with_blanks
from lit_ft.processing.chat import Chat
from lit_ft.processing.reasoning import Reasoning


class Predictor:
    def __init__(self, engine: Engine, settings: dict[str, Any]) -> None:
        self._engine, self._settings, self._tokenizer = engine, settings, engine.builder.tokenizer
        self._chat = Chat(self._tokenizer)
        self._reasoning = Reasoning(self._chat)

    def __call__(self, batch: EvalBatch, max_new_tokens: int | None = None) -> list[Prediction]:
        """All ranks call this together."""
        if batch.prompts is None:
            return []
        prompts = move_data_to_device(batch.prompts, self._engine.network.device)
        settings = {**self._settings, "max_new_tokens": max_new_tokens or self._settings["max_new_tokens"]}
        with self._engine.inference():
            rows = self._engine.run(partial(self._new_tokens, prompts, settings))
        predictions = []
        for index, (query, ids) in enumerate(zip(batch.queries, rows, strict=False)):  # a filler has no query
            text = self._filled(query, ids) if "choices" in prompts else self._reply(query, ids)
            images = prompts["images"][index] if "images" in prompts else ()
            paths = tuple(image.source for image in images if isinstance(image.source, str))
            parts = self._reasoning.split(text, query.prompt)
            wanted = query.target and self._reasoning.split(query.target).answer
            own = query.number, query.id, query.prompt, text, query.target, ids, paths
            predictions.append(Prediction(batch.set, *own, parts.reasoning, parts.answer, wanted))
        return predictions

    def _new_tokens(self, prompts: Tensors, settings: dict[str, Any]) -> list[list[int]]:
        network, backend, context = (
            self._engine.network,
            self._engine.backend,
            self._engine.builder.source.context_length,
        )
        if "choices" in prompts:
            return fill(network, prompts, settings, (), backend)
        stop_ids = self._chat.stop_ids(network.model)
        if not isinstance(network.model, GenerationMixin):
            return fill(network, with_blanks(prompts, settings["max_new_tokens"], context), settings, stop_ids, backend)
        settings = {**settings, "synced_gpus": backend.shards_weights and backend.world_size > 1}
        if "stop_strings" in settings:
            settings["stopping_criteria"] = [StopStringCriteria(self._tokenizer, settings.pop("stop_strings"))]
        return generate(network, prompts, settings, stop_ids, context)

    def _reply(self, query: Query, ids: list[int]) -> str:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = self._chat.without_opening(query.prompt, text)
        return text if self._chat.end_of_turn else text.removesuffix(self._chat.ending)

    def _filled(self, query: Query, ids: list[int]) -> str:
        first, *rest = query.prompt.split(BLANK)
        return first + "".join(self._tokenizer.decode([token]) + part for token, part in zip(ids, rest, strict=True))
