// RoPE plus the KV write.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

// Rotates one head, forwards with `direction` 1 and back with -1. `to` may be `from`.
ICL_INLINE void rotate(const float* from, const float* rotation, int64_t dim, float direction, float* to) {
  int64_t half = dim / 2;
  for_vectors(half, [&](int64_t i, int64_t n) {
    Floats cos = load(rotation + i, n), sin = load(rotation + half + i, n) * direction;
    Floats first = load(from + i, n), second = load(from + half + i, n);
    store(to + i, first * cos - second * sin, n);
    store(to + half + i, second * cos + first * sin, n);
  });
}

void rope_store(float* qkv, const float* rotation, const int32_t* slots, int64_t rows, Heads heads, Cache cache) {
  int64_t dim = heads.dim, width = (heads.query + 2 * heads.kv) * dim;
#pragma omp parallel for if (rows * width > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    float *queries = qkv + row * width, *keys = queries + heads.query * dim, *values = keys + heads.kv * dim;
    const float* angles = rotation + row * dim;
    for (int64_t h = 0; h < heads.query; ++h) rotate(queries + h * dim, angles, dim, 1, queries + h * dim);
    for (int64_t h = 0; h < heads.kv; ++h) {
      int64_t at = (h * cache.capacity + slots[row]) * dim;
      rotate(keys + h * dim, angles, dim, 1, cache.keys + at);
      memcpy(cache.values + at, values + h * dim, dim * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace icl::cpu
