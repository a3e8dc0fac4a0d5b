"""A batch's queries to predictions, as text."""

from functools import cached_property, partial
from typing import Any

from transformers import GenerationMixin, StopStringCriteria

from lit_ft.common.batch import BLANK, Batch, Prediction, Query, Tensors
from lit_ft.compute.network import Network
from lit_ft.generation.generate import generate
from lit_ft.generation.infilling import fill, with_blanks
from lit_ft.parallel import Verbs
from lit_ft.processing.chat import Chat


class Answerer:
    def __init__(self, network: Network, tokenizer: Any, settings: dict[str, Any], context: int | None) -> None:
        self._network, self._tokenizer, self._settings, self._context = network, tokenizer, settings, context
        self._chat = Chat(tokenizer)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Where training taught the model to stop, and where it stopped before."""
        own = getattr(getattr(self._network.model, "generation_config", None), "eos_token_id", None)
        return list(dict.fromkeys([*self._chat.stop_ids, *([own] if isinstance(own, int) else own or [])]))

    def answer(self, batch: Batch, verbs: Verbs) -> list[Prediction]:
        prompts = batch["prompts"]
        settings = {**self._settings, "max_new_tokens": batch.get("max_new_tokens", self._settings["max_new_tokens"])}
        with verbs.outside_training(self._network):
            rows = self._network(partial(self._new_tokens, prompts, settings, verbs))
        predictions = []
        for index, (query, ids) in enumerate(zip(batch["queries"], rows, strict=False)):  # a filler has no query
            text = self._filled(query, ids) if "choices" in prompts else self._reply(query, ids)
            pictures = prompts["images"][index] if "images" in prompts else ()
            paths = tuple(picture.source for picture in pictures if isinstance(picture.source, str))
            predictions.append(
                Prediction(batch["set"], query.place, query.id, query.prompt, text, query.target, ids, paths)
            )
        return predictions

    def _new_tokens(
        self, prompts: Tensors, settings: dict[str, Any], verbs: Verbs, network: Network
    ) -> list[list[int]]:
        if "choices" in prompts:
            return fill(network, prompts, settings, (), verbs)
        if not isinstance(network.model, GenerationMixin):
            blanks = with_blanks(prompts, settings["max_new_tokens"], self._context)
            return fill(network, blanks, settings, self.stop_ids, verbs)
        settings = {**settings, "synced_gpus": verbs.shards_weights and verbs.ranks > 1}
        if "stop_strings" in settings:
            settings["stopping_criteria"] = [StopStringCriteria(self._tokenizer, settings.pop("stop_strings"))]
        return generate(network, prompts, settings, self.stop_ids, self._context)

    def _reply(self, query: Query, ids: list[int]) -> str:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = self._chat.without_opening(query.prompt, text)
        return text if self._chat.end_of_turn else text.removesuffix(self._chat.ending)

    def _filled(self, query: Query, ids: list[int]) -> str:
        first, *rest = query.prompt.split(BLANK)
        return first + "".join(self._tokenizer.decode([token]) + part for token, part in zip(ids, rest, strict=True))
