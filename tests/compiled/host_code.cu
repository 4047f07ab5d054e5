// Launch code that uses the CUDA runtime in each way that its stand-in has to follow.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

cudaStream_t stream() { return (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, 0); }
int *ints(TensorView x) { return (int *)x.data_ptr(); }

__global__ void add_kernel(int *x, int amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }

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

void lacking_instruction(TensorView x) { clock_kernel<<<1, 1, 0, stream()>>>(ints(x)); }
void lacking_function(TensorView x) { cudaDeviceReset(); }

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(count, count);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(clear, clear);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(first, first);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(lacking_instruction, lacking_instruction);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(lacking_function, lacking_function);
