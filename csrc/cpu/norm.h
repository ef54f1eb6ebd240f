// Residual plus RMSNorm.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

ICL_INLINE float inverse_rms(const float* x, int64_t hidden, float eps) {
  return 1.f / sqrtf(dot(x, x, hidden) / hidden + eps);
}

void add_norm(float* residual, const float* update, const float* weight, int64_t rows, int64_t hidden, float eps,
              float* output) {
#pragma omp parallel for if (rows * hidden > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    float* x = residual + row * hidden;
    if (update)
      for_vectors(hidden, [&](int64_t i, int64_t n) {
        store(x + i, load(x + i, n) + load(update + row * hidden + i, n), n);
      });
    float scale = inverse_rms(x, hidden, eps);
    for_vectors(hidden, [&](int64_t i, int64_t n) {
      store(output + row * hidden + i, load(x + i, n) * scale * load(weight + i, n), n);
    });
  }
}

void norm_backward(const float* grad, const float* input, const float* weight, int64_t rows, int64_t hidden,
                   float eps, float* grad_residual) {
#pragma omp parallel for if (rows * hidden > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    const float *x = input + row * hidden, *g = grad + row * hidden;
    float* out = grad_residual + row * hidden;
    Floats along{};
    for_vectors(hidden, [&](int64_t i, int64_t n) { along += load(g + i, n) * load(weight + i, n) * load(x + i, n); });
    float scale = inverse_rms(x, hidden, eps), radial = sum(along) * scale * scale / hidden;
    for_vectors(hidden, [&](int64_t i, int64_t n) {
      Floats through = load(g + i, n) * load(weight + i, n) - load(x + i, n) * radial;
      store(out + i, load(out + i, n) + through * scale, n);
    });
  }
}

}  // namespace
}  // namespace icl::cpu
