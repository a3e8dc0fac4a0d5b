"""Bring weights from their files to their device one tensor at a time, quantizing or sharding each on the way."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft._compat.transformers import watching_loads
from lit_ft.models import experts, quantize
from lit_ft.models.embeddings import embedding_matrices_of


@dataclass
class Placement:
    """Where a model's weights go as `from_pretrained` loads them, and in what form.

    Each matrix is quantized or cut down to this rank's shard as soon as it is read, so the whole model is never in
    memory at full precision.
    """

    compute_dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    quantize: str | None = None
    """`nf4`, `int8` or None."""
    unquantized: list[str] = field(default_factory=list)
    """The names of modules that are not quantized, besides the LM head."""
    unsharded: list[str] = field(default_factory=list)
    """The names of modules that every rank reads whole, besides the embedding matrices."""
    future_shard_of: Callable[[Tensor], Tensor] | None = None
    """Under sharding, returns the view of a tensor that this rank will keep. The rest of a matrix is never read."""
    is_lazy: bool = False
    """Whether matrices stay memory-mapped in their files, in the dtype that they have there, as for an export."""

    def from_pretrained_kwargs(self, is_stored_quantized: bool) -> dict[str, object]:
        """Return the arguments of `from_pretrained` that quantize the model and choose its device.

        A checkpoint that is stored quantized gets no quantization config, because transformers can't quantize what it
        has just dequantized. `intercept_loading` quantizes such a model.
        """
        kwargs: dict[str, object] = {}
        if self.quantize and not is_stored_quantized:
            kwargs["quantization_config"] = quantize.bitsandbytes_config(
                self.quantize, self.compute_dtype, self.unquantized
            )
        if self.quantize or (self.device.type != "cpu" and self.future_shard_of is None):
            kwargs["device_map"] = {"": self.device}
        return kwargs

    def intercept_loading(self, is_stored_quantized: bool) -> AbstractContextManager[None]:
        """Return a context in which each weight that `from_pretrained` loads is at once quantized, sharded or cast.

        `is_stored_quantized` says that the checkpoint's files hold quantized weights, such as fp8.
        """
        if not (self.quantize or self.future_shard_of or self.is_lazy):
            return nullcontext()
        return watching_loads(self._place_weight, lazily=not (self.quantize or is_stored_quantized))

    def _place_weight(self, model: PreTrainedModel, name: str, dtype: torch.dtype) -> None:
        """Quantize, shard or cast the weight of this name, which has just been loaded and is meant to have `dtype`.

        Vectors are left alone. Embedding matrices are only cast, and stay whole on every rank.
        """
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute, None)
        if not isinstance(weight, Tensor) or weight.ndim < 2:
            return

        is_embedding = isinstance(module, nn.Embedding) or module in embedding_matrices_of(model).values()
        if self.quantize and not is_embedding and not _lies_in(path, self.unquantized):
            # These are the weights that transformers doesn't quantize: fused experts, and the linear layers of a
            # checkpoint that it has dequantized.
            if experts.is_fused_weight(module, attribute):
                experts.quantize(module, attribute, self.quantize)
            elif type(module) is nn.Linear and dtype == weight.dtype:
                module = quantize.replace_linear(model, path, self.quantize, self.compute_dtype)
            weight = getattr(module, attribute)

        stays_whole = is_embedding or _lies_in(path, self.unsharded)
        if self.future_shard_of is None or stays_whole or not isinstance(weight, nn.Parameter):
            stays_in_file = self.is_lazy and not stays_whole
            if weight.is_floating_point() and not stays_in_file:
                weight.data = weight.data.to(dtype)
        elif weight.is_floating_point():
            weight.data = self._copy_local_shard(weight.data, dtype)
        else:  # quantized bytes, which are sharded as a column of the compute dtype
            column = quantize.shardable(weight.data, self.compute_dtype)
            weight.data = self._copy_local_shard(column, column.dtype).view(weight.dtype).view(weight.shape)

    def _copy_local_shard(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a tensor of the full shape in which only this rank's shard of `values` is filled in.

        The rest takes no memory, because the operating system only allocates the pages that are written.
        """
        assert self.future_shard_of is not None
        full_tensor = torch.empty(values.shape, dtype=dtype)
        self.future_shard_of(full_tensor).copy_(self.future_shard_of(values))
        return full_tensor


def _lies_in(path: str, module_names: list[str]) -> bool:
    """Return whether the module at `path` is one of the named ones, or lies inside one."""
    return any(f"{path}.".startswith(f"{name}.") for name in module_names)
