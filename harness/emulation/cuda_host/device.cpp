// What the stand-in for the CUDA runtime says about the emulated chip.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>

#include "runtime.h"

static cudaDeviceProp describe_chip() {
  cudaDeviceProp chip = {"emulated"};
  chip.major = host.capability / 10, chip.minor = host.capability % 10;
  chip.multiProcessorCount = host.multiprocessors, chip.warpSize = 32;
  chip.maxThreadsPerBlock = chip.maxThreadsDim[0] = chip.maxThreadsDim[1] = 1024;
  chip.maxThreadsDim[2] = 64;
  chip.maxGridSize[0] = 0x7fffffff, chip.maxGridSize[1] = chip.maxGridSize[2] = 0xffff;
  chip.maxThreadsPerMultiProcessor = 2048, chip.maxBlocksPerMultiProcessor = 32;
  chip.regsPerBlock = chip.regsPerMultiprocessor = chip.totalConstMem = 64 * 1024;
  chip.sharedMemPerBlock = DEFAULT_SHARED_BYTES, chip.sharedMemPerBlockOptin = host.shared_bytes;
  chip.reservedSharedMemPerBlock = 1024;
  chip.sharedMemPerMultiprocessor = host.shared_bytes + chip.reservedSharedMemPerBlock;
  chip.totalGlobalMem = size_t(80) << 30, chip.l2CacheSize = (chip.major == 8 ? 40 : 50) << 20;
  chip.cooperativeLaunch = chip.unifiedAddressing = chip.memoryPoolsSupported = 1;
  return chip;
}

extern "C" {

cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *chip, int) {
  return *chip = describe_chip(), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp chip = describe_chip();
  const std::map<cudaDeviceAttr, size_t> known = {
      {cudaDevAttrComputeCapabilityMajor, chip.major},
      {cudaDevAttrComputeCapabilityMinor, chip.minor},
      {cudaDevAttrMultiProcessorCount, chip.multiProcessorCount},
      {cudaDevAttrWarpSize, chip.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, chip.maxThreadsPerBlock},
      {cudaDevAttrMaxBlockDimX, chip.maxThreadsDim[0]},
      {cudaDevAttrMaxBlockDimY, chip.maxThreadsDim[1]},
      {cudaDevAttrMaxBlockDimZ, chip.maxThreadsDim[2]},
      {cudaDevAttrMaxGridDimX, chip.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, chip.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, chip.maxGridSize[2]},
      {cudaDevAttrMaxThreadsPerMultiProcessor, chip.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, chip.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, chip.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, chip.regsPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, chip.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, chip.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, chip.sharedMemPerMultiprocessor},
      {cudaDevAttrReservedSharedMemoryPerBlock, chip.reservedSharedMemPerBlock},
      {cudaDevAttrL2CacheSize, chip.l2CacheSize},
      {cudaDevAttrCooperativeLaunch, chip.cooperativeLaunch},
      {cudaDevAttrMemoryPoolsSupported, chip.memoryPoolsSupported},
  };
  if (!known.count(attribute))
    lacks(("cudaDeviceGetAttribute for cudaDeviceAttr " + std::to_string(attribute)).c_str());
  return *value = known.at(attribute), cudaSuccess;
}

// Registers set no limit here.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub,
                                                          int threads, size_t shared) {
  const cudaDeviceProp chip = describe_chip();
  cudaFuncAttributes kernel;
  cudaFuncGetAttributes(&kernel, stub);
  if (threads <= 0) return cudaErrorInvalidValue;
  shared += kernel.sharedSizeBytes + chip.reservedSharedMemPerBlock;
  *blocks = std::min({chip.maxBlocksPerMultiProcessor, chip.maxThreadsPerMultiProcessor / threads,
                      int(chip.sharedMemPerMultiprocessor / shared)});
  if (threads > kernel.maxThreadsPerBlock) *blocks = 0;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *stub, int threads, size_t shared, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, stub, threads, shared);
}
}
