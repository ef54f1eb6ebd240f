// Attention over the prefix tree. A shared span is read once for all lanes; partial results merge by log-sum-exp.
#pragma once

#include "queries.h"

namespace icl::cpu {
namespace {

struct Softmax {
  Floats peak = splat(kHidden), total{};
  Floats output[kMaxHeadDim];  // not yet divided by `total`
};

ICL_INLINE void attend_together(const Attention& call, const Chunk& chunk, const Floats* queries, Softmax& state) {
  int64_t dim = call.heads.dim;
  Floats weights[kKeyChunk], peak = state.peak, total{};
  score(call.cache.keys + chunk.offset, chunk.length, queries, dim, weights);
  if (call.cap)
    for (int key = 0; key < chunk.length; ++key) weights[key] = capped(weights[key], call.cap);
  for (int key = 0; key < chunk.length; ++key) {
    weights[key] = chunk.sees(key) ? weights[key] : splat(-INFINITY);
    peak = larger(peak, weights[key]);
  }
  for (int key = 0; key < chunk.length; ++key) total += weights[key] = exp(weights[key] - peak);
  Floats keep = exp(state.peak - peak);
  blend(call.cache.values + chunk.offset, chunk.length, weights, dim, keep, state.output);
  state.peak = peak, state.total = state.total * keep + total;
}

// For keys that few lanes read, as a sequence's own in decoding: vectors run along the head instead.
ICL_INLINE void attend_alone(const Attention& call, const Chunk& chunk, const Lanes& lanes, int lane, Softmax& state) {
  int64_t dim = call.heads.dim, first = max(0, chunk.first[lane]);
  int64_t count = min(chunk.length, chunk.last[lane] + 1) - first, at = chunk.offset + first * dim;
  if (count <= 0) return;
  const float* query = call.queries + lanes.offset(lane, call.query_stride, dim);
  float weights[kKeyChunk], output[kMaxHeadDim], peak = state.peak[lane];
  for (int64_t key = 0; key < count; ++key) {
    for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(call.cache.values + at + key * dim + d);
    weights[key] = dot(query, call.cache.keys + at + key * dim, dim) * call.scale;
    peak = weights[key] > peak ? weights[key] : peak;
  }
  if (call.cap) {
    for_vectors(count, [&](int64_t i, int64_t n) { store(weights + i, capped(load(weights + i, n), call.cap), n); });
    peak = state.peak[lane];
    for (int64_t key = 0; key < count; ++key) peak = weights[key] > peak ? weights[key] : peak;
  }
  for (int64_t key = count; key % kLanes; ++key) weights[key] = -INFINITY;
  Floats total{};
  for (int64_t key = 0; key < count; key += kLanes) {
    Floats weight = exp(load(weights + key) - peak);
    store(weights + key, weight);
    total += weight;
  }
  memset(output, 0, dim * sizeof(float));
  add_weighted(call.cache.values + at, count, weights, dim, output);
  float keep = exp(splat(state.peak[lane] - peak))[0];
  for (int64_t d = 0; d < dim; ++d) {
    float& value = reinterpret_cast<float*>(state.output + d)[lane];
    value = value * keep + output[d];
  }
  state.peak[lane] = peak, state.total[lane] = state.total[lane] * keep + sum(total);
}

void attention(const Attention& call) {
  int64_t dim = call.heads.dim, tiles = Lanes::tiles(call);
#pragma omp parallel for schedule(guided)
  for (int64_t item = 0; item < tiles * call.heads.kv; ++item) {
    Lanes lanes(call, item / tiles, item % tiles);
    if (lanes.count <= 0) continue;
    Floats queries[kMaxHeadDim];
    lanes.gather(call.queries, call.query_stride, dim, call.scale, queries);
    Softmax state;
    memset(state.output, 0, dim * sizeof(Floats));
    for_chunks(call, lanes, [&](const Chunk& chunk) {
      if ((chunk.lane_end - chunk.lane_begin) * 2 >= kLanes) return attend_together(call, chunk, queries, state);
      for (int lane = chunk.lane_begin; lane < chunk.lane_end; ++lane) attend_alone(call, chunk, lanes, lane, state);
    });
    lanes.scatter(state.output, call.heads.query * dim, dim, 1.f / state.total, call.output);
    for (int lane = 0; lane < lanes.count; ++lane)
      call.log_sum_exp[lanes.offset(lane, call.heads.query, 1)] = state.peak[lane] + logf(state.total[lane]);
  }
}

}  // namespace
}  // namespace icl::cpu
