// Gives torch's CPU build a `cuda` device type whose memory is the host's.
//
// This file has only what Python can't register: the device guard, the allocators, the hooks, and the operators that
// make tensors and views. `operators.py` has everything that computes. torch looks for the hooks once, when it is
// imported, so the library must be loaded before that.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using at::Tensor;
using namespace c10;

namespace {

// Devices and streams

int device_count = 1;
thread_local DeviceIndex current_index = 0;  // each thread has its own, as in CUDA

// Work is finished when its call returns, so one stream serves for all, and no event is ever waited for.
struct DeviceGuardImpl final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, current_index); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}

  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override { *event = &device_count; }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

// Memory

struct Usage {
  int64_t allocated = 0;
  int64_t peak = 0;
};
Usage usage[std::numeric_limits<DeviceIndex>::max()];
int64_t capacity = INT64_MAX;
std::mutex usage_mutex;
// A fused kernel's intermediate values are in registers, so they count against neither the capacity nor the peak.
thread_local bool in_fused_kernel = false;

// Host memory that counts as a device's for as long as this lives.
struct DeviceBlock {
  DataPtr memory;
  int64_t bytes;
  DeviceIndex index;

  DeviceBlock(DataPtr memory, int64_t bytes, DeviceIndex index)
      : memory(std::move(memory)), bytes(bytes), index(index) {
    std::lock_guard lock(usage_mutex);
    Usage& device = usage[index];
    if (!in_fused_kernel) {
      TORCH_CHECK_WITH(
          OutOfMemoryError, device.allocated + bytes <= capacity,
          "CUDA out of memory. Tried to allocate ", bytes, " bytes, with ", device.allocated, " of ", capacity, " used.");
      device.peak = std::max(device.peak, device.allocated + bytes);
    }
    device.allocated += bytes;
  }

  ~DeviceBlock() {
    std::lock_guard lock(usage_mutex);
    usage[index].allocated -= bytes;
  }
};

template <typename Owner>
DataPtr owned_by(Owner* owner, void* address, Device device) {
  return {address, owner, [](void* pointer) { delete static_cast<Owner*>(pointer); }, device};
}

DataPtr charge_to_device(DataPtr memory, int64_t bytes, DeviceIndex index) {
  void* address = memory.get();
  return owned_by(new DeviceBlock(std::move(memory), bytes, index), address, Device(kCUDA, index));
}

struct CopyingAllocator : Allocator {
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct DeviceAllocatorImpl final : CopyingAllocator {
  DataPtr allocate(size_t bytes) override {
    // A request beyond the capacity must fail as a GPU's does, even if the host could not serve it either.
    bool can_fit = static_cast<int64_t>(bytes) <= capacity || in_fused_kernel;
    DataPtr memory = charge_to_device(GetCPUAllocator()->allocate(can_fit ? bytes : 0), bytes, current_index);
    // CUDA's caching allocator hands out used blocks. These bits are NaN in every float type, and -1 as an integer.
    if (bytes) std::memset(memory.get(), 0xFF, bytes);
    return memory;
  }
} device_allocator;
REGISTER_ALLOCATOR(kCUDA, &device_allocator)

// The sizes of the pinned blocks by address. It is never destroyed, because tensors may outlive static objects.
auto& pinned_blocks = *new std::map<const char*, size_t>;
std::mutex pinned_mutex;

struct PinnedBlock {
  DataPtr memory;

  explicit PinnedBlock(size_t bytes) : memory(GetCPUAllocator()->allocate(bytes + 1)) {  // an empty one has an address
    std::lock_guard lock(pinned_mutex);
    pinned_blocks[static_cast<const char*>(memory.get())] = bytes + 1;
  }

  ~PinnedBlock() {
    std::lock_guard lock(pinned_mutex);
    pinned_blocks.erase(static_cast<const char*>(memory.get()));
  }
};

struct PinnedAllocator final : CopyingAllocator {
  DataPtr allocate(size_t bytes) override {
    auto* block = new PinnedBlock(bytes);
    return owned_by(block, block->memory.get(), Device(kCPU));
  }
} pinned_allocator;

bool is_pinned(const char* address) {
  std::lock_guard lock(pinned_mutex);
  auto block = pinned_blocks.upper_bound(address);
  if (block == pinned_blocks.begin()) return false;
  --block;
  return address < block->first + block->second;
}

// One memory, seen as a CPU tensor and as a CUDA tensor

// Return a pointer to a tensor's storage that keeps the storage alive.
DataPtr borrow(const Tensor& tensor) {
  return owned_by(new Storage(tensor.storage()), tensor.storage().mutable_data(), Device(kCPU));
}

void copy_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

Tensor alias_of(const Tensor& tensor, DataPtr memory, Allocator* allocator, DispatchKey key) {
  Storage storage({}, tensor.storage().nbytes(), std::move(memory), allocator, /*resizable=*/true);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  copy_layout(alias, tensor);
  return alias;
}

Tensor as_cpu(const Tensor& tensor) {
  // FSDP frees a weight by resizing its storage to nothing.
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "CUDA error: an illegal memory access, to a freed storage");
  return alias_of(tensor, borrow(tensor), GetCPUAllocator(), DispatchKey::CPU);
}

Tensor as_cuda(const Tensor& tensor, int64_t index) {
  DataPtr memory = charge_to_device(borrow(tensor), tensor.storage().nbytes(), index);
  return alias_of(tensor, std::move(memory), &device_allocator, DispatchKey::CUDA);
}

// Give a CUDA tensor the memory and the shape of its CPU alias, which a kernel may have resized as its output.
void follow_alias(const Tensor& tensor, const Tensor& alias) {
  if (tensor.storage().data() != alias.storage().data()) {
    size_t bytes = alias.storage().nbytes();
    tensor.storage().set_data_ptr_noswap(charge_to_device(borrow(alias), bytes, tensor.device().index()));
    tensor.storage().set_nbytes(bytes);
  }
  copy_layout(tensor, alias);
}

void resize_storage(Storage storage, int64_t bytes) {
  DeviceGuard guard(storage.device());
  DataPtr memory = device_allocator.allocate(bytes);
  size_t kept_bytes = std::min<size_t>(bytes, storage.nbytes());
  if (kept_bytes) std::memcpy(memory.get(), storage.data(), kept_bytes);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

// The operators that launch no kernel

Tensor empty(
    IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
    std::optional<bool> pin_memory, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, dtype_or_default(dtype), format);
}

Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on a different device");
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  } else {
    impl->set_sizes_and_strides(size, stride, offset);
  }
  return tensor;
}

}  // namespace

namespace at {

// torch finds the hooks by this class's name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return device_count; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void deviceSynchronize(DeviceIndex) const override {}

  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(static_cast<const char*>(address)); }

  // CPU kernels draw the numbers, and they take only CPU generators.
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    static Generator generator = detail::createCPUGenerator();
    return generator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// These are `torch.ops.stand_in`.
TORCH_LIBRARY(stand_in, library) {
  library.def("as_cpu", as_cpu);
  library.def("as_cuda", as_cuda);
  library.def("follow_alias", follow_alias);
  library.def("resize_storage", resize_storage);
}

// These are called through ctypes, and so work before torch is imported.
extern "C" {
void set_device_count(int count) { device_count = count; }
int current_device() { return current_index; }
void set_current_device(int index) { current_index = index; }
void set_capacity(int64_t bytes) { capacity = bytes; }
int64_t allocated_bytes(int index) { return usage[index].allocated; }
int64_t peak_bytes(int index) { return usage[index].peak; }
void reset_peak(int index) { usage[index].peak = usage[index].allocated; }
void set_in_fused_kernel(bool value) { in_fused_kernel = value; }
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
}
