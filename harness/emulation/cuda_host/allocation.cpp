// Memory that launch code allocates, through the CUDA runtime or through tvm-ffi.
#include <ATen/dlpack.h>
#include <cuda_runtime_api.h>

#include <vector>

#include "runtime.h"

namespace {
struct Scratch : DLManagedTensorVersioned {
  std::vector<int64_t> shape, strides;
};
}  // namespace

extern "C" {

cudaError_t cudaMalloc(void **address, size_t size) {
  return require(host.allocate(address, size, false)), cudaSuccess;
}

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t) {
  return require(host.allocate(address, size, true)), cudaSuccess;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t) {
  return require(host.free(address)), cudaSuccess;
}

cudaError_t cudaFree(void *address) { return cudaDeviceSynchronize(), cudaFreeAsync(address, 0); }

// A DLPackManagedTensorAllocator, in place of torch's.
int allocate_tensor(DLTensor *like, DLManagedTensorVersioned **out, void *context,
                    void (*set_error)(void *, const char *, const char *)) {
  std::vector<int64_t> shape(like->shape, like->shape + like->ndim), strides(like->ndim);
  size_t elements = 1;
  for (int axis = like->ndim; axis--; elements *= shape[axis]) strides[axis] = elements;
  void *data;
  if (!host.allocate(&data, (elements * like->dtype.bits * like->dtype.lanes + 7) / 8, true))
    return set_error(context, "MemoryError", "the emulated GPU has stopped"), -1;
  auto *made = new Scratch{{{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}}, shape, strides};
  made->dl_tensor = {data, like->device, like->ndim, like->dtype, made->shape.data(),
                     made->strides.data(), 0};
  made->deleter = [](DLManagedTensorVersioned *tensor) {
    host.free(tensor->dl_tensor.data);
    delete static_cast<Scratch *>(tensor);
  };
  return *out = made, 0;
}
}
