"""Register a CUDA kernel for each of torch's operators, which runs the CPU kernel on the same memory.

Each one refuses the mixes of devices that CUDA refuses, and counts its launch and its host sync.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from tests.stand_in import counts, runtime

as_cpu = torch.ops.stand_in.as_cpu.default
as_cuda = torch.ops.stand_in.as_cuda.default

# These return a Python value, or a tensor whose shape depends on values.
_SYNCING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
# These take their indices from the host too.
_INDEXING = {"index", "_index_put_impl_"}
# Elementwise operators take a CPU tensor of no dimensions as a number. These take no CPU tensor at all.
_WITHOUT_CPU_SCALARS = {
    *("cat", "index_select", "gather", "scatter", "index_add", "index_copy", "mm", "addmm", "bmm", "baddbmm"),
    *("_fused_adam_", "_fused_adamw_", "_amp_update_scale_", "_amp_foreach_non_finite_check_and_unscale_"),
}
# A Python kernel gets a number where the caller gave one for a tensor, and these don't take it back in that form.
_WITHOUT_NUMBERS = ("bitwise", "remainder", "fmod", "__")

_ABOVE_KERNELS = functools.reduce(
    operator.or_,
    map(
        torch._C.DispatchKeySet,
        (
            *(DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView),
            *(DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA, DispatchKey.Python, DispatchKey.PythonTLSSnapshot),
        ),
    ),
)


def inside_kernel() -> torch._C._ExcludeDispatchKeyGuard:
    """Return a context that autograd, autocast and dispatch modes don't see into, as they don't see into a kernel."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def names_in(namespace: str) -> list[str]:
    """Return the full names of a namespace's operators, such as `aten::add.Tensor`."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]


def find(full_name: str) -> OpOverload:
    """Return the operator that has this full name."""
    namespace, _, name = full_name.partition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def has_kernel(full_name: str, key: str) -> bool:
    """Return whether an operator has a kernel of its own for a dispatch key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key)


@functools.cache  # a library's kernels last as long as it does
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def register(full_name: str, kernel: Callable, key: str = "CUDA") -> None:
    """Make a function an operator's kernel. It gets the CUDA tensors themselves."""
    namespace, _, name = full_name.partition("::")
    _library(namespace).m.impl(name, key, kernel, False)  # without `Library.impl`'s checks, which are slow


class CpuBacked:
    """An operator's CUDA kernel, which calls `compute` on CPU aliases of the tensors. The default is the CPU kernel."""

    def __init__(self, full_name: str, compute: Callable | None = None) -> None:
        self.op = find(full_name)
        self.name = self.op.overloadpacket.__name__
        self.compute = compute or self.op
        self.is_random = torch.Tag.nondeterministic_seeded in self.op.tags

        parameters = self.op._schema.arguments
        self.parameters = [parameter.name for parameter in parameters]
        self.outputs = {
            parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write
        }
        self.tensor_parameters = {parameter.name for parameter in parameters if str(parameter.type) == "Tensor"}

    def __call__(self, *args, **kwargs):
        with inside_kernel():
            call = _Call(self)
            args = [call.to_host(name, value) for name, value in zip(self.parameters, args, strict=False)]
            kwargs = {name: call.to_host(name, value) for name, value in kwargs.items()}
            index = call.device_index()
            if self.name in _SYNCING and kwargs.get("output_size") is None:
                counts.sync(self.name)

            with counts.launch(self.name), runtime.drawing_on(index) if self.is_random else nullcontext():
                result = self.compute(*args, **kwargs)
            for alias, tensor in call.outputs.values():
                torch.ops.stand_in.follow_alias.default(tensor, alias)
            return call.to_device(result, index)


class _Call:
    """Moves the arguments of one call to the host and its results back, and notes which devices they were on."""

    def __init__(self, kernel: CpuBacked) -> None:
        self.kernel = kernel
        self.device_indices: set[int] = set()
        self.left_on_cpu: list[str] = []
        self.outputs: dict[int, tuple[Tensor, Tensor]] = {}
        """The CPU alias and the CUDA tensor of each argument that is written to, by the alias's id."""

    def to_host(self, parameter: str, value):
        """Return an argument as the CPU kernel takes it."""
        if isinstance(value, Tensor):
            return self._tensor_to_host(parameter, value)
        if isinstance(value, list | tuple):
            return [self.to_host(parameter, item) for item in value]
        if isinstance(value, torch.device) and value.type == "cuda":
            self.device_indices.add(runtime.index_of(value))
            return torch.device("cpu")
        is_number = isinstance(value, int | float) and parameter in self.kernel.tensor_parameters
        if is_number and self.kernel.name.startswith(_WITHOUT_NUMBERS):
            return torch.tensor(value, device="cpu")
        return value

    def _tensor_to_host(self, parameter: str, tensor: Tensor) -> Tensor:
        is_output = parameter in self.kernel.outputs
        is_index = parameter == "indices" and self.kernel.name in _INDEXING
        if not tensor.is_cuda:
            if is_index:
                counts.sync("index from the host")
            elif tensor.ndim or is_output or self.kernel.name in _WITHOUT_CPU_SCALARS:
                self.left_on_cpu.append(parameter)
            return tensor

        if is_index and tensor.dtype == torch.bool:
            counts.sync("index by a mask")
        self.device_indices.add(tensor.get_device())
        alias = as_cpu(tensor)
        if is_output:
            self.outputs[id(alias)] = alias, tensor
        return alias

    def device_index(self) -> int:
        """Return the device of the call, or raise as CUDA does if its tensors are on several."""
        if self.left_on_cpu or len(self.device_indices) > 1:
            places = [f"cuda:{index}" for index in sorted(self.device_indices)]
            places += [f"`{parameter}` on the cpu" for parameter in self.left_on_cpu]
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.kernel.op} got {' and '.join(places)}"
            )
        [index] = self.device_indices
        return index

    def to_device(self, result, index: int):
        """Return a result of the CPU kernel as the caller expects it."""
        if isinstance(result, Tensor):
            return self.outputs[id(result)][1] if id(result) in self.outputs else as_cuda(result, index)
        if isinstance(result, list | tuple):
            return type(result)([self.to_device(item, index) for item in result])
        return result


def _copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    """Copy within or between devices. Without a wait, a copy may come from any host memory, but go only to pinned."""
    with inside_kernel():
        source = source if isinstance(source, Tensor) else torch.tensor(source, device="cpu")
        if target.is_cuda != source.is_cuda and target.numel():
            is_asynchronous = non_blocking and (target.is_cuda or target.is_pinned())
            if not is_asynchronous:
                counts.sync("copy to the device" if target.is_cuda else "copy to the host")
        with counts.launch("copy_"):
            (as_cpu(target) if target.is_cuda else target).copy_(as_cpu(source) if source.is_cuda else source)
    return target


def _resize(tensor: Tensor, size: list[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    with inside_kernel():
        layout = torch.empty(size, device="meta", memory_format=memory_format)
        storage = tensor.untyped_storage()
        needed_bytes = (tensor.storage_offset() + layout.numel()) * tensor.itemsize
        if needed_bytes > storage.nbytes():
            storage.resize_(needed_bytes)
        return tensor.set_(storage, tensor.storage_offset(), layout.shape, layout.stride())


def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    torch.ops.stand_in.resize_storage(storage, size)
    return storage


def install(different_on_cuda: dict[str, Callable]) -> None:
    """Register the kernels. `different_on_cuda` has those that are not just the CPU's, by full name."""
    kernels = {
        "aten::copy_": _copy,
        "aten::resize_": _resize,
        "aten::record_stream": lambda tensor, stream: None,
        **different_on_cuda,
    }
    for name in names_in("aten"):
        # On a CPU, a `_foreach_` operator is a loop over its tensors. On a GPU it is one launch.
        is_kernel = has_kernel(name, "CPU") or name.startswith("aten::_foreach_")
        is_registered = name in kernels or has_kernel(name, "CUDA")
        if is_kernel and not is_registered and name != "aten::set_" and not find(name).is_view:
            kernels[name] = CpuBacked(name)
    for name, kernel in kernels.items():
        register(name, kernel)
    torch.UntypedStorage.resize_ = _resize_storage
