// Stands in for the CUDA runtime. Whatever needs a decision is sent to Python, in calls.py.
#include "runtime.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <map>

Host host;

namespace {
std::map<const void *, Kernel> kernels;  // by the address of the host's stub

Kernel &kernel_of(const void *stub) {
  Dl_info library;
  auto found = kernels.find(stub);
  if (found == kernels.end() || !dladdr(stub, &library)) lacks("a kernel that is not registered");
  found->second.library = library.dli_fname;
  return found->second;
}

struct { dim3 grid, block; size_t shared; cudaStream_t stream; } configured;  // by <<< >>>

cudaError_t launch(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared,
                   cudaStream_t stream) {
  require(host.launch(&kernel_of(stub), &grid.x, &block.x, arguments, shared, stream));
  return cudaSuccess;
}
}  // namespace

extern "C" {

void lacks(const char *name) {
  host.lacks(name);
  require(false);
}

// The wrapper's second word is the address of the fat binary, which serves as its handle.
void *__cudaRegisterFatBinary(void **wrapper) { return wrapper[1]; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void *image, const void *stub, char *, const char *name) {
  kernels[stub] = {nullptr, name, image};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configured = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = configured.grid, *block = configured.block;
  *shared = configured.shared, *stream = configured.stream;
  return 0;
}

int __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, 0; }

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return launch(stub, grid, block, arguments, shared, stream);
}
decltype(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
decltype(cudaLaunchKernel) cudaLaunchCooperativeKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub, void **arguments) {
  for (unsigned n = 0; n < config->numAttrs; n++) {
    auto &size = config->attrs[n].val.clusterDim;
    if (config->attrs[n].id == cudaLaunchAttributeClusterDimension && size.x * size.y * size.z > 1)
      lacks("a cluster of blocks");
  }
  return launch(stub, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                config->stream);
}

cudaError_t cudaFuncSetAttribute(const void *stub, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > host.shared_bytes) return cudaErrorInvalidValue;
  kernel_of(stub).most_shared_bytes = value;
  return cudaSuccess;
}

// Its registers are not known, since ptxas does not run.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *stub) {
  const Kernel &kernel = kernel_of(stub);
  *found = {};
  require(host.describe(&kernel, &found->maxThreadsPerBlock, &found->sharedSizeBytes));
  found->maxDynamicSharedSizeBytes = kernel.most_shared_bytes >= 0
                                         ? kernel.most_shared_bytes
                                         : DEFAULT_SHARED_BYTES - found->sharedSizeBytes;
  found->ptxVersion = found->binaryVersion = host.capability;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  return require(host.fill(target, value, size, stream)), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return require(host.copy(target, source, size, stream)), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return require(host.synchronize()), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  *status = host.is_capturing() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// A failed launch has thrown already, so no error is ever left.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t error) { return error ? "invalid argument" : "no error"; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }
}
