#include <cuda_runtime.h>

#include "../welford.h"
#include "variance.h"

namespace icl::cuda {
namespace {

constexpr int kWarp = 32, kThreads = 256;

template <int kWidth>
struct alignas(kWidth * sizeof(float)) Chunk {
  float values[kWidth];
};

// Always in the same order, with no atomics. Thread 0 gets the sum.
__device__ float block_sum(float value) {
  __shared__ float warp_sums[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  float sum = 0;
  for (float warp_sum : warp_sums) sum += warp_sum;
  return sum;
}

// One block for each neuron, whose row is `chunks` long.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    merge_rows(const Chunk<kWidth>* __restrict__ added_mean, int64_t chunks, MergeWeights weights,
               Chunk<kWidth>* __restrict__ mean, float* __restrict__ squares) {
  int64_t row = int64_t(blockIdx.x) * chunks;
  float spread = 0;
  for (int64_t i = threadIdx.x; i < chunks; i += kThreads) {
    Chunk<kWidth> own = mean[row + i], added = added_mean[row + i];
    for (int k = 0; k < kWidth; ++k) spread += merge_mean(own.values[k], added.values[k], weights);
    mean[row + i] = own;
  }
  spread = block_sum(spread);
  if (threadIdx.x == 0) squares[blockIdx.x] += spread;
}

template <int kWidth>
void launch(const float* added_mean, int64_t neurons, int64_t hidden, MergeWeights weights, float* mean,
            float* squares, void* stream) {
  merge_rows<kWidth><<<unsigned(neurons), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      reinterpret_cast<const Chunk<kWidth>*>(added_mean), hidden / kWidth, weights,
      reinterpret_cast<Chunk<kWidth>*>(mean), squares);
}

bool is_aligned(const float* address) { return reinterpret_cast<uintptr_t>(address) % sizeof(Chunk<4>) == 0; }

// Reading the error also clears it, so that it is not blamed on a later launch.
const char* last_error() {
  cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

const char* probe(int device) {
  cudaFuncAttributes attributes;
  if (cudaSetDevice(device) == cudaSuccess) cudaFuncGetAttributes(&attributes, merge_rows<4>);
  return last_error();
}

const char* merge_variance(const float* added_mean, int64_t neurons, int64_t hidden, int64_t count, int64_t added,
                           float* mean, float* squares, int device, void* stream) {
  if (cudaSetDevice(device) == cudaSuccess) {
    bool wide = hidden % 4 == 0 && is_aligned(added_mean) && is_aligned(mean);
    (wide ? launch<4> : launch<1>)(added_mean, neurons, hidden, merge_weights(count, added), mean, squares, stream);
  }
  return last_error();
}

}  // namespace icl::cuda
