// A CUDA file as a backend:
//
//     harness run --platform cuda --backend examples/my_kernel.cu
//
// A function that is exported under an operation's name implements it. It gets the operation's
// arguments in order, and then its keywords.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

constexpr int THREADS = 64, WARPS = THREADS / 32;

// A tensor of [tokens, heads, features], with any strides.
template <class T> struct Heads {
  T *data;
  int64_t token_stride, head_stride, feature_stride;

  Heads(TensorView x)
      : data((T *)x.data_ptr()), token_stride(x.stride(0)), head_stride(x.stride(1)),
        feature_stride(x.stride(2)) {}

  __device__ T &operator[](int feature) const {
    return data[blockIdx.x * token_stride + blockIdx.y * head_stride + feature * feature_stride];
  }
};

__device__ float sum_over_block(float x) {
  __shared__ float of_warps[WARPS];
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < WARPS; warp++) total += of_warps[warp];
  return total;
}

// One block for each token and head.
template <class T>
__global__ void norm_kernel(Heads<T> x, Heads<T> gate, const T *weight, int64_t weight_stride,
                            Heads<T> out, int features, float eps) {
  float squares = 0;
  for (int f = threadIdx.x; f < features; f += THREADS) squares += float(x[f]) * float(x[f]);
  float scale = rsqrtf(sum_over_block(squares) / features + eps);
  for (int f = threadIdx.x; f < features; f += THREADS)
    out[f] = float(x[f]) * scale * float(weight[f * weight_stride]) / (1 + expf(-float(gate[f])));
}

template <class T>
void launch(TensorView x, TensorView gate, TensorView weight, TensorView out, double eps) {
  auto stream = (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, x.device().device_id);
  norm_kernel<T><<<dim3(x.size(0), x.size(1)), THREADS, 0, stream>>>(
      x, gate, (const T *)weight.data_ptr(), weight.stride(0), out, x.size(2), eps);
}

void gated_norm(TensorView x, TensorView gate, TensorView weight, TensorView out, double eps) {
  if (x.numel() == 0) return;
  if (x.dtype().bits == 32) launch<float>(x, gate, weight, out, eps);
  else if (x.dtype().code == kDLBfloat) launch<nv_bfloat16>(x, gate, weight, out, eps);
  else launch<half>(x, gate, weight, out, eps);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gated_norm, gated_norm);
