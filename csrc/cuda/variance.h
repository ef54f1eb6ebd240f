// The running variance of a weight's gradient on a GPU. Needs no CUDA header.
// Each function returns CUDA's words for what went wrong, or null.
#pragma once

#include <cstdint>

namespace icl::cuda {

// Whether the driver and the card can run the kernel.
const char* probe(int device);

// Merges the mean [neurons, hidden] of `added` samples into `mean`, which is over `count`, and adds what their
// distance weighs to `squares` [neurons]. With one added sample it is Welford's update. Queued on `stream`.
const char* merge_variance(const float* added_mean, int64_t neurons, int64_t hidden, int64_t count, int64_t added,
                           float* mean, float* squares, int device, void* stream);

}  // namespace icl::cuda
