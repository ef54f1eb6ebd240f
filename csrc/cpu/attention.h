// Attention over the prefix tree. A shared span is read once for all lanes; partial results merge by log-sum-exp.
#pragma once

#include "queries.h"

namespace icl::cpu {
namespace {

// Vectors of lanes that read a span together, so that each key and value is loaded once for all of them.
constexpr int kTeam = kTileVectors;
constexpr int64_t kTeamRows = 192;  // in smaller steps, teams would leave threads idle

struct Team {
  int size = 0;
  Lanes lanes[kTeam];
  ByDimension queries[kTeam], output[kTeam];  // `output` is not yet divided by `total`
  Floats peak[kTeam], total[kTeam];
};

// V members from `first` on, with each one's view of the same keys.
template <int V>
ICL_INLINE void attend_together(const Attention& call, const Chunk* chunks, Team& team, int first) {
  int64_t dim = call.heads.dim, offset = chunks->offset, length = chunks->length;
  ByKey all_weights[V];
  Floats keep[V];
  const float* read_next[] = {call.cache.values + offset, call.cache.keys + offset + length * dim};
  score<V>(call.cache.keys + offset, length, team.queries + first, dim, all_weights);
  for (int v = 0; v < V; ++v) {
    int member = first + v;
    Floats *weights = all_weights[v], peak = team.peak[member], total{};
    if (call.cap)
      for (int key = 0; key < length; ++key) weights[key] = capped(weights[key], call.cap);
    for (int key = 0; key < length; ++key) {
      weights[key] = chunks[v].sees(key) ? weights[key] : splat(-INFINITY);
      peak = larger(peak, weights[key]);
    }
    for (int key = 0; key < length; ++key) {
      if (V > 1 && v < 2)
        for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(read_next[v] + key * dim + d, 0, 2);
      total += weights[key] = exp(weights[key] - peak);
    }
    keep[v] = exp(team.peak[member] - peak);
    team.peak[member] = peak, team.total[member] = team.total[member] * keep[v] + total;
  }
  blend<V>(call.cache.values + offset, length, all_weights, dim, keep, team.output + first);
}

// For keys that few lanes read, as a sequence's own in decoding: vectors run along the head instead.
ICL_INLINE void attend_alone(const Attention& call, const Chunk& chunk, Team& team, int member, int lane) {
  int64_t dim = call.heads.dim, first = max(0, chunk.first[lane]);
  int64_t count = min(chunk.length, chunk.last[lane] + 1) - first, at = chunk.offset + first * dim;
  if (count <= 0) return;
  const float* query = call.queries + team.lanes[member].offset(lane, call.query_stride, dim);
  float weights[kKeyChunk], output[kMaxHeadDim], peak = team.peak[member][lane];
  for (int64_t key = 0; key < count; ++key) {
    for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(call.cache.values + at + key * dim + d);
    weights[key] = dot(query, call.cache.keys + at + key * dim, dim) * call.scale;
    peak = weights[key] > peak ? weights[key] : peak;
  }
  if (call.cap) {
    for_vectors(count, [&](int64_t i, int64_t n) { store(weights + i, capped(load(weights + i, n), call.cap), n); });
    peak = team.peak[member][lane];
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
  float keep = exp(splat(team.peak[member][lane] - peak))[0];
  for (int64_t d = 0; d < dim; ++d) {
    float& value = reinterpret_cast<float*>(team.output[member] + d)[lane];
    value = value * keep + output[d];
  }
  team.peak[member][lane] = peak, team.total[member][lane] = team.total[member][lane] * keep + sum(total);
}

ICL_INLINE bool all_read(const Team& team, const Span& span) {
  const Lanes& last = team.lanes[team.size - 1];
  return team.size == kTeam && span.row_begin <= team.lanes[0].row[0] && span.row_end > last.row[last.count - 1];
}

ICL_INLINE void attend_as_a_team(const Attention& call, const Span& span, Team& team) {
  View views[kTeam];
  int64_t begin = span.length, end = 0;
  for (int v = 0; v < kTeam; ++v) {
    views[v] = view_of(call, team.lanes[v], span);
    begin = min(begin, views[v].begin), end = max(end, views[v].end);
  }
  for (int32_t key = begin; key < end; key += kKeyChunk) {
    Chunk chunks[kTeam];
    for (int v = 0; v < kTeam; ++v) chunks[v] = views[v].keys.part(key, end, call.heads.dim);
    attend_together<kTeam>(call, chunks, team, 0);
  }
}

ICL_INLINE void attend_apart(const Attention& call, const Span& span, Team& team) {
  for (int member = 0; member < team.size; ++member)
    for_chunks(call, team.lanes[member], span, [&](const Chunk& chunk) {
      if ((chunk.lane_end - chunk.lane_begin) * 2 >= kLanes) return attend_together<1>(call, &chunk, team, member);
      for (int lane = chunk.lane_begin; lane < chunk.lane_end; ++lane) attend_alone(call, chunk, team, member, lane);
    });
}

// Tiles [begin, end) of one block.
void attend(const Attention& call, int64_t kv_head, int64_t begin, int64_t end) {
  int64_t dim = call.heads.dim;
  Team team;
  for (int v = 0; begin + v < end; team.size = ++v) {
    team.lanes[v] = Lanes(call, kv_head, begin + v);
    if (team.lanes[v].count <= 0) break;
    team.lanes[v].gather(call.queries, call.query_stride, dim, call.scale, team.queries[v]);
    memset(team.output[v], 0, dim * sizeof(Floats));
    team.peak[v] = splat(kHidden), team.total[v] = Floats{};
  }
  if (!team.size) return;
  for (const Span* span = team.lanes[0].spans; span < team.lanes[0].spans_end; ++span)
    all_read(team, *span) ? attend_as_a_team(call, *span, team) : attend_apart(call, *span, team);
  for (int v = 0; v < team.size; ++v) {
    const Lanes& lanes = team.lanes[v];
    lanes.scatter(team.output[v], call.heads.query * dim, dim, 1.f / team.total[v], call.output);
    for (int lane = 0; lane < lanes.count; ++lane)
      call.log_sum_exp[lanes.offset(lane, call.heads.query, 1)] = team.peak[v][lane] + logf(team.total[v][lane]);
  }
}

void attention(const Attention& call) {
  int64_t size = call.rows < kTeamRows ? 1 : kTeam, block_tiles = Lanes::per_block(call);
  int64_t block_teams = ceil_div(block_tiles, size), teams = ceil_div(call.rows, call.block_rows) * block_teams;
#pragma omp parallel for schedule(dynamic)
  for (int64_t item = 0; item < teams * call.heads.kv; ++item) {
    int64_t block_begin = item % teams / block_teams * block_tiles, begin = block_begin + item % block_teams * size;
    attend(call, item / teams, begin, min(begin + size, block_begin + block_tiles));
  }
}

}  // namespace
}  // namespace icl::cpu
