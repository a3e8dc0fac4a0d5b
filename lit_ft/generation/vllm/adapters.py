"""Hands a server the adapter that is being trained, and refuses one that vLLM can't serve."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, remove
from lit_ft.compute.engine import Engine
from lit_ft.generation.vllm.client import WITHOUT_SERVER, ServerError, VllmClient
from lit_ft.models import multimodal_export, saving
from lit_ft.models.embeddings import embedding_matrices_of
from lit_ft.models.spec import ModelSpec

_OBSTACLES_BY_MARKER = {
    ".lora_magnitude_vector.": ("DoRA", "Remove model.lora.use_dora."),
    ".modules_to_save.": ("modules that are trained in full", "Remove model.lora.modules_to_save."),
    ".trainable_tokens_": (
        "the embeddings of new tokens, or of template tokens that the base never learnt",
        "Teach those in a supervised run, and start from its `lit-ft export --merge`.",
    ),
    ".bias": ("trained biases", "Remove bias and lora_bias from model.lora.args."),
}
"""What a parameter is that has a marker in its name, and the way to do without it."""


def check_spec(spec: ModelSpec) -> None:
    """Refuse a model that no server could sample for, before its weights load."""
    if not spec.has_adapter:
        raise UsageError(f"GRPO.server can be given only a LoRA adapter. Set model.lora. {WITHOUT_SERVER}")
    if spec.vision is not None:
        raise UsageError(f"GRPO.server is sent no images. For text alone, use the model CausalLM. {WITHOUT_SERVER}")


class AdapterPublisher:
    """Writes versions of the trained adapter to a folder, and has a server load them from there.

    Each version has a new name and path, since the server knows its cached adapters and KV cache by those.

    Args:
        client: The server.
        engine: The trained model. It is refused if it differs from its base by more than plain LoRA.
        folder: An absolute path for this publisher alone, which the server can read.
    """

    def __init__(self, client: VllmClient, engine: Engine, folder: Path) -> None:
        self._client = client
        self._engine = engine
        self._folder = folder
        self._has_warned = False
        for name in self._parameters():
            _check_servable(name, engine.loaded.model)

    def _parameters(self) -> dict[str, nn.Parameter]:
        loaded = self._engine.loaded
        return saving.exported_parameters(loaded.model, loaded.adapter, loaded.adapter_has_embeddings)

    def present_weights(self) -> dict[str, Tensor]:
        """Return the adapter's whole weights, whose values only rank 0 gets. All ranks call this together."""
        backend = self._engine.backend
        return backend.gather(backend.shards(self._parameters()))

    @contextmanager
    def serving(self, weights: dict[str, Tensor]) -> Iterator[str]:
        """Have the server hold an adapter with these weights for the length of a block, and yield its name.

        All ranks enter this together, and none may be waiting for the server when rank 0 leaves.
        """
        backend = self._engine.backend
        try:
            yield backend.on_rank_zero(self._publish, weights)
        finally:
            if backend.rank == 0:
                self._withdraw_all()

    def _publish(self, weights: dict[str, Tensor]) -> str:
        """Write and load an adapter, and return its name."""
        loaded = self._engine.loaded
        path = self._folder / f"lit-ft-{secrets.token_hex(8)}"
        with atomic(path) as draft:
            saving.write_adapter(draft, loaded.adapter, weights)
            if self._multimodal_parent is not None:  # that is the model which the server runs
                multimodal_export.add_multimodal_names_to_adapter(draft, loaded.model, self._multimodal_parent)
            saving.make_weights_readable(draft)

        assert loaded.adapter is not None
        self._client.load_adapter(path, bool(loaded.adapter.active_peft_config.target_parameters))
        return path.name

    @cached_property
    def _multimodal_parent(self) -> PreTrainedModel | None:
        return self._engine.spec.source.load_multimodal_parent(self._engine.loaded.model, with_values=False)

    def _withdraw_all(self) -> None:
        """Unload and delete all the folder's adapters, including any that a failure or a killed run has left."""
        try:
            for model in self._client.models(retries=False):
                if Path(model.path).parent == self._folder:
                    self._client.unload_adapter(model.name)
        except ServerError as error:  # the samples are good, and the next version will try again
            if not self._has_warned:
                log.warning(f"An adapter may have stayed loaded. {error}")
            self._has_warned = True
        remove(self._folder)


def _check_servable(name: str, model: nn.Module) -> None:
    """Refuse a parameter of the adapter, unless it is one of the two LoRA matrices of a layer that vLLM adapts."""
    obstacle = next((obstacle for marker, obstacle in _OBSTACLES_BY_MARKER.items() if marker in name), None)
    if obstacle is None and name.startswith(tuple(f"{layer}." for layer in embedding_matrices_of(model))):
        obstacle = ("adapted embeddings or an adapted LM head", "Leave them out of model.lora.target_modules.")
    if obstacle is None and ".lora_A." not in name and ".lora_B." not in name:
        obstacle = ("anything but LoRA's matrices", "Freeze it with model.freeze.")

    if obstacle is not None:
        what, way_out = obstacle
        raise UsageError(f"GRPO.server can't be given {what}, and the adapter has {name}. {way_out} {WITHOUT_SERVER}")
