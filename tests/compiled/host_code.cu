// Launch code that uses the CUDA runtime in each way that its stand-in has to follow.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

cudaStream_t stream() { return (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, 0); }
int *ints(TensorView x) { return (int *)x.data_ptr(); }

__global__ void add_kernel(int *x, int amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }

__global__ void __launch_bounds__(96) bounded_kernel(int *x) {
  __shared__ int large[10 * 1024];
  large[*x] = 1;
  *x = large[x[1]];
}

__global__ void count_kernel(int *count, int *seen) {
  int before = *count;
  if (threadIdx.x == 0) *count = before + 1;
  seen[threadIdx.x] = before;
}

__global__ void clock_kernel(int *x) { *x = clock(); }

void add(TensorView x, int amount, int blocks, int threads, int shared, bool opts_in) {
  auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  cudaFuncSetAttribute(add_kernel, attribute, opts_in ? shared : 48 * 1024);
  add_kernel<<<blocks, threads, shared, stream()>>>(ints(x), amount);
}

void count(TensorView count, TensorView seen) {
  count_kernel<<<1, seen.numel(), 0, stream()>>>(ints(count), ints(seen));
}

void clear(TensorView x, int bytes) { cudaMemsetAsync(ints(x), 0, bytes, stream()); }

int first(TensorView x) {
  int value;
  cudaMemcpyAsync(&value, ints(x), sizeof value, cudaMemcpyDeviceToHost, stream());
  return value;
}

// Adds 5 to what a new allocation holds, and to a 0.
void through_scratch(TensorView x, int *scratch, int threads) {
  cudaMemsetAsync(scratch + 1, 0, sizeof(int), stream());
  add_kernel<<<1, threads, 0, stream()>>>(scratch, 5);
  cudaMemcpyAsync(ints(x), scratch, 2 * sizeof(int), cudaMemcpyDeviceToDevice, stream());
}

void with_malloc(TensorView x, int threads, bool is_async) {
  int *scratch;
  is_async ? cudaMallocAsync(&scratch, 8, stream()) : cudaMalloc(&scratch, 8);
  through_scratch(x, scratch, threads);
  cudaFreeAsync(scratch, stream());
}

void with_tensor(TensorView x, int threads, bool) {
  auto scratch = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {1, 2}, x.dtype(), x.device());
  through_scratch(x, ints(scratch), threads);
}

int best_block() {
  int blocks, threads;
  cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, bounded_kernel);
  return threads;
}

int blocks_at_once() {
  int blocks;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, bounded_kernel, 32, 0);
  return blocks;
}

void lacking_instruction(TensorView x) { clock_kernel<<<1, 1, 0, stream()>>>(ints(x)); }
void lacking_function(TensorView x) { cudaDeviceReset(); }

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(count, count);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(clear, clear);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(first, first);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(with_malloc, with_malloc);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(with_tensor, with_tensor);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(best_block, best_block);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(blocks_at_once, blocks_at_once);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(lacking_instruction, lacking_instruction);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(lacking_function, lacking_function);
