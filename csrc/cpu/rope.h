// RoPE plus the KV write, and moving keys to other positions.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

// Writes the turned part of one head: forwards with `direction` 1 and back with -1. `to` may be `from`.
ICL_INLINE void rotate(const float* from, Rotation rotation, int64_t row, float direction, float* to) {
  int64_t pairs = rotation.pairs;
  const float* angles = rotation.values + row * 2 * pairs;
  for_vectors(pairs, [&](int64_t i, int64_t n) {
    Floats cos = load(angles + i, n), sin = load(angles + pairs + i, n) * direction;
    Floats first = load(from + i, n), second = load(from + pairs + i, n);
    store(to + i, first * cos - second * sin, n);
    store(to + pairs + i, second * cos + first * sin, n);
  });
}

void rope_store(float* qkv, Rotation rotation, const int32_t* slots, int64_t rows, Heads heads, Cache cache) {
  int64_t dim = heads.dim, width = (heads.query + 2 * heads.kv) * dim, turned = 2 * rotation.pairs;
#pragma omp parallel for if (rows * width > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    float *queries = qkv + row * width, *keys = queries + heads.query * dim, *values = keys + heads.kv * dim;
    for (int64_t h = 0; h < heads.query; ++h) rotate(queries + h * dim, rotation, row, 1, queries + h * dim);
    for (int64_t h = 0; h < heads.kv; ++h) {
      int64_t at = (h * cache.capacity + slots[row]) * dim;
      rotate(keys + h * dim, rotation, row, 1, cache.keys + at);
      memcpy(cache.keys + at + turned, keys + h * dim + turned, (dim - turned) * sizeof(float));
      memcpy(cache.values + at, values + h * dim, dim * sizeof(float));
    }
  }
}

void move_keys(const int32_t* sources, const int32_t* targets, Rotation rotation, int64_t rows, Heads heads,
               Cache cache) {
  int64_t dim = heads.dim, turned = 2 * rotation.pairs;
#pragma omp parallel for collapse(2) if (rows * heads.kv * dim > kParallelFloats)
  for (int64_t h = 0; h < heads.kv; ++h)
    for (int64_t row = 0; row < rows; ++row) {
      int64_t from = (h * cache.capacity + sources[row]) * dim, to = (h * cache.capacity + targets[row]) * dim;
      rotate(cache.keys + from, rotation, row, 1, cache.keys + to);
      memcpy(cache.keys + to + turned, cache.keys + from + turned, (dim - turned) * sizeof(float));
      memcpy(cache.values + to, cache.values + from, dim * sizeof(float));
    }
}

}  // namespace
}  // namespace icl::cpu
