// Stands in for the CUDA runtime. Whatever needs a decision is sent to Python, in calls.py.
#include "runtime.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>

Host host;

namespace {
constexpr int DEFAULT_SHARED_BYTES = 48 * 1024, THREADS = 2048, BLOCKS = 32;

struct Kernel {
  const char *name;
  int most_shared_bytes = -1;  // unless cudaFuncSetAttribute has raised it
};
std::map<const void *, Kernel> kernels;  // by the address of the host's stub

struct { dim3 grid, block; size_t shared; cudaStream_t stream; } configured;  // by <<< >>>

cudaError_t launch(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared,
                   cudaStream_t stream) {
  Dl_info library;
  auto found = kernels.find(stub);
  if (found == kernels.end() || !dladdr(stub, &library)) lacks("a launch of an unregistered kernel");
  require(host.launch(library.dli_fname, found->second.name, &grid.x, &block.x, arguments, shared,
                      found->second.most_shared_bytes, stream));
  return cudaSuccess;
}
}  // namespace

extern "C" {

void lacks(const char *name) {
  host.lacks(name);
  require(false);
}

void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void **, const void *stub, char *, const char *name) { kernels[stub] = {name}; }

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
  kernels[stub].most_shared_bytes = value;
  return cudaSuccess;
}

// Registers and static shared memory are not counted, in these three.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
  *found = {};
  found->maxThreadsPerBlock = 1024, found->maxDynamicSharedSizeBytes = DEFAULT_SHARED_BYTES;
  found->ptxVersion = found->binaryVersion = host.capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int threads,
                                                          size_t shared) {
  *blocks = std::min({BLOCKS, THREADS / threads, int((host.shared_bytes + 1024) / (shared + 1024))});
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int threads, size_t shared, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, stub, threads, shared);
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, host.capability / 10},
      {cudaDevAttrComputeCapabilityMinor, host.capability % 10},
      {cudaDevAttrMultiProcessorCount, host.multiprocessors},
      {cudaDevAttrMaxSharedMemoryPerBlock, DEFAULT_SHARED_BYTES},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, host.shared_bytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, host.shared_bytes + 1024},
      {cudaDevAttrReservedSharedMemoryPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, THREADS},
      {cudaDevAttrMaxBlocksPerMultiprocessor, BLOCKS},
      {cudaDevAttrMaxGridDimX, 0x7fffffff},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrCooperativeLaunch, 1},
  };
  if (!known.count(attribute)) lacks(("cudaDeviceGetAttribute " + std::to_string(attribute)).c_str());
  return *value = known.at(attribute), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *chip, int) {
  *chip = {};
  std::strcpy(chip->name, "emulated");
  chip->major = host.capability / 10, chip->minor = host.capability % 10;
  chip->multiProcessorCount = host.multiprocessors, chip->warpSize = 32;
  chip->maxThreadsPerBlock = 1024, chip->maxThreadsPerMultiProcessor = THREADS;
  chip->maxGridSize[0] = 0x7fffffff, chip->maxGridSize[1] = chip->maxGridSize[2] = 0xffff;
  chip->sharedMemPerBlock = DEFAULT_SHARED_BYTES, chip->sharedMemPerBlockOptin = host.shared_bytes;
  chip->sharedMemPerMultiprocessor = host.shared_bytes + 1024;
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
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }
}
