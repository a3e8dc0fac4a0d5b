"""A batch's queries to predictions, as text."""

from functools import cached_property
from typing import Any

from lit_ft.batch import Batch, Prediction
from lit_ft.chat import Chat
from lit_ft.errors import UsageError
from lit_ft.models.generation import generate
from lit_ft.models.network import Network
from lit_ft.strategies import Verbs


class Answerer:
    def __init__(self, network: Network, tokenizer: Any, settings: dict[str, Any], context: int | None) -> None:
        self._network, self._tokenizer, self._settings, self._context = network, tokenizer, settings, context
        self._chat = Chat(tokenizer)

    @property
    def can_generate(self) -> bool:
        return hasattr(self._network.model, "generate")

    @cached_property
    def stop_ids(self) -> list[int]:
        """Where training taught the model to stop, and where it stopped before."""
        own = getattr(getattr(self._network.model, "generation_config", None), "eos_token_id", None)
        return list(dict.fromkeys([*self._chat.stop_ids, *([own] if isinstance(own, int) else own or [])]))

    def answer(self, batch: Batch, verbs: Verbs) -> list[Prediction]:
        if not self.can_generate:
            raise UsageError(f"{type(self._network.model).__name__} has no `generate`. Use `validate` to score it.")
        settings = {**self._settings, "synced_gpus": verbs.shards_weights and verbs.ranks > 1}
        if "max_new_tokens" in batch:
            settings["max_new_tokens"] = batch["max_new_tokens"]
        if "stop_strings" in settings:
            settings["tokenizer"] = self._tokenizer
        with verbs.outside_training(self._network):
            rows = self._network(
                lambda network: generate(network, batch["prompts"], settings, self.stop_ids, self._context)
            )
        return [
            Prediction(batch["set"], query.place, query.id, query.prompt, self._text(ids), query.target, ids)
            for query, ids in zip(batch["queries"], rows, strict=False)  # a filler has no query
        ]

    def _text(self, ids: list[int]) -> str:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text if self._chat.end_of_turn else text.removesuffix(self._chat.ending)
