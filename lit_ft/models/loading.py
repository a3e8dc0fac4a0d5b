"""How weights get from their files to where they are kept: a tensor at a time, quantized or sharded on the way."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft._compat.transformers import watching_loads
from lit_ft.models import experts, quantize
from lit_ft.models.tables import tables_of


@dataclass
class Placement:
    compute_dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    quantize: str | None = None
    unquantized: list[str] = field(default_factory=list)
    """Modules that `quantize` leaves alone, besides the head."""
    own_part: Callable[[Tensor], Tensor] | None = None
    """Under sharding, the view of a tensor that this rank will keep. The rest of a matrix is never read."""
    is_lazy: bool = False
    """Leave the matrices in their files, in the dtype that they have there."""

    def options(self, is_stored_quantized: bool) -> dict[str, Any]:
        """For `from_pretrained`, which can't quantize what it has just dequantized."""
        config = None if is_stored_quantized else quantize.config(self.quantize, self.compute_dtype, self.unquantized)
        on_device = self.quantize or (self.device.type != "cpu" and self.own_part is None)
        return ({"quantization_config": config} if config else {}) | (
            {"device_map": {"": self.device}} if on_device else {}
        )

    def watching(self, is_stored_quantized: bool) -> AbstractContextManager[None]:
        if not (self.quantize or self.own_part or self.is_lazy):
            return nullcontext()
        return watching_loads(self._loaded, lazily=not (self.quantize or is_stored_quantized))

    def _loaded(self, model: PreTrainedModel, name: str, dtype: torch.dtype) -> None:
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(weight := getattr(module, key, None), Tensor) or weight.ndim < 2:
            return
        is_table = isinstance(module, nn.Embedding) or module in tables_of(model).values()
        if self.quantize and not is_table and not any(f"{path}.".startswith(f"{one}.") for one in self.unquantized):
            if experts.is_stack(module, key):
                experts.quantize(module, key, self.quantize)
            elif type(module) is nn.Linear and dtype == weight.dtype:
                module = quantize.replace_linear(model, path, self.quantize, self.compute_dtype)
            weight = getattr(module, key)
        if self.own_part is None or is_table or not isinstance(weight, nn.Parameter):
            stays = (self.is_lazy and not is_table) or not weight.is_floating_point()
            weight.data = weight.data if stays else weight.data.to(dtype)
        elif weight.is_floating_point():
            weight.data = self._only_own(weight.data, dtype)
        else:
            packed = quantize.shardable(weight.data, self.compute_dtype)
            weight.data = self._only_own(packed, packed.dtype).view(weight.dtype).view(weight.shape)

    def _only_own(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Memory that is never written is never taken."""
        assert self.own_part is not None
        whole = torch.empty(values.shape, dtype=dtype)
        self.own_part(whole).copy_(self.own_part(values))
        return whole
