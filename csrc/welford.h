// The arithmetic of a running variance, shared by the CPU and CUDA kernels.
// T is a float or a vector of floats. Each function returns what it adds to the sum of squared deviations.
#pragma once

#ifdef __CUDACC__
#define ICL_SHARED __host__ __device__ __forceinline__
#else
#define ICL_SHARED static inline __attribute__((always_inline))
#endif

namespace icl {

// How far a set of `added` samples moves a mean over `count` samples, and what their distance weighs.
struct MergeWeights {
  float step, spread;
};

ICL_SHARED MergeWeights merge_weights(long long count, long long added) {
  double step = double(added) / double(count + added);
  return {float(step), float(step * double(count))};
}

// Chan's merge of two means. With one added sample it is Welford's update.
template <class T>
ICL_SHARED T merge_mean(T& mean, T added_mean, MergeWeights weights) {
  T distance = added_mean - mean;
  mean += distance * weights.step;
  return distance * distance * weights.spread;
}

}  // namespace icl
