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
  // What lanes read alone is summed apart, [lanes, head dim], and merged at the end.
  bool read_alone[kTeam];
  alignas(64) float own_output[kTeam][kLanes * kMaxHeadDim];
  Floats own_peak[kTeam], own_total[kTeam];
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

// The scores of one query with `count` keys, at most a vector of them. The other lanes are -infinity.
ICL_INLINE Floats score_alone(const Attention& call, const float* query, const float* keys, int64_t count,
                              const float* read_next) {
  int64_t dim = call.heads.dim;
  Floats products[kLanes] = {};
  for_vectors(dim, [&](int64_t d, int64_t n) __attribute__((always_inline)) {
    Floats part = load(query + d, n);
    ICL_UNROLL for (int key = 0; key < kLanes; ++key) {
      __builtin_prefetch(read_next + d * kLanes + key * kLanes, 0, 2);
      products[key] += part * load(keys + min(key, count - 1) * dim + d, n);
    }
  });
  Floats scores = sums(products) * call.scale;
  return lane_numbers() < int32_t(count) ? (call.cap ? capped(scores, call.cap) : scores) : splat(-INFINITY);
}

// For keys that few lanes read, as a sequence's own in decoding: vectors run along the head instead.
// Meanwhile the values are fetched, and then what is at `next`, an offset into the cache.
void attend_alone(const Attention& call, const Chunk& chunk, Team& team, int member, int64_t next) {
  const Lanes& lanes = team.lanes[member];
  int64_t dim = call.heads.dim;
  if (!team.read_alone[member]) memset(team.own_output[member], 0, kLanes * dim * sizeof(float));
  team.read_alone[member] = true;
  for (int begin = chunk.lane_begin, end; begin < chunk.lane_end; begin = end) {  // the heads of one row
    for (end = begin; end < chunk.lane_end && lanes.row[end] == lanes.row[begin];) ++end;
    int64_t first = max(0, chunk.first[begin]), count = min(chunk.length, chunk.last[begin] + 1) - first;
    if (count <= 0) continue;
    int64_t offset = chunk.offset + first * dim;
    const float *keys = call.cache.keys + offset, *values = call.cache.values + offset;
    Floats weights[kLanes][kKeyChunk / kLanes];
    for (int lane = begin; lane < end; ++lane) {
      const float* query = call.queries + lanes.offset(lane, call.query_stride, dim);
      const float* read_next = lane == begin ? values : call.cache.keys + next;
      float before = team.own_peak[member][lane];
      Floats *own = weights[lane], peaks = splat(before), total{};
      for (int64_t key = 0; key < count; key += kLanes) {
        own[key / kLanes] = score_alone(call, query, keys + key * dim, count - key, read_next + key * dim);
        peaks = larger(peaks, own[key / kLanes]);
      }
      float peak = highest(peaks), keep = exp(splat(before - peak))[0], *output = team.own_output[member] + lane * dim;
      for (int64_t key = 0; key < count; key += kLanes) total += own[key / kLanes] = exp(own[key / kLanes] - peak);
      for_vectors(dim, [&](int64_t i, int64_t n) { store(output + i, load(output + i, n) * keep, n); });
      team.own_peak[member][lane] = peak;
      team.own_total[member][lane] = team.own_total[member][lane] * keep + sum(total);
    }
    add_weighted(values, count, reinterpret_cast<float*>(weights[begin]), kKeyChunk, dim,
                 team.own_output[member] + begin * dim, end - begin);
  }
}

// Writes a member's result, from its two parts.
void finish(const Attention& call, Team& team, int member) {
  const Lanes& lanes = team.lanes[member];
  int64_t dim = call.heads.dim, stride = call.heads.query * dim;
  Floats peak = larger(team.peak[member], team.own_peak[member]);
  Floats shared = exp(team.peak[member] - peak), own = exp(team.own_peak[member] - peak);
  Floats total = team.total[member] * shared + team.own_total[member] * own;
  lanes.scatter(team.output[member], stride, dim, shared / total, call.output);
  for (int lane = 0; lane < lanes.count; ++lane) {
    float *output = call.output + lanes.offset(lane, stride, dim), share = own[lane] / total[lane];
    if (team.read_alone[member])
      for_vectors(dim, [&](int64_t i, int64_t n) {
        store(output + i, load(output + i, n) + share * load(team.own_output[member] + lane * dim + i, n), n);
      });
    call.log_sum_exp[lanes.offset(lane, call.heads.query, 1)] = peak[lane] + logf(total[lane]);
  }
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

ICL_INLINE void attend_apart(const Attention& call, const Span& span, const Span& next, Team& team) {
  int64_t dim = call.heads.dim, next_offset = (team.lanes[0].kv_head * call.cache.capacity + next.slot) * dim;
  for (int member = 0; member < team.size; ++member)
    for_chunks(call, team.lanes[member], span, [&](const Chunk& chunk) {
      if ((chunk.lane_end - chunk.lane_begin) * 2 >= kLanes) return attend_together<1>(call, &chunk, team, member);
      attend_alone(call, chunk, team, member, next_offset);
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
    team.peak[v] = team.own_peak[v] = splat(kHidden), team.total[v] = team.own_total[v] = Floats{};
    team.read_alone[v] = false;
  }
  if (!team.size) return;
  const Lanes& last = team.lanes[team.size - 1];
  auto next_read = [&](const Span* span) {
    int32_t first_row = team.lanes[0].row[0], last_row = last.row[last.count - 1];
    while (span < last.spans_end && (span->row_end <= first_row || span->row_begin > last_row)) ++span;
    return span;
  };
  for (const Span *span = next_read(last.spans), *next; span < last.spans_end; span = next) {
    next = next_read(span + 1);
    if (all_read(team, *span))
      attend_as_a_team(call, *span, team);
    else
      attend_apart(call, *span, next < last.spans_end ? *next : *span, team);
  }
  for (int member = 0; member < team.size; ++member) finish(call, team, member);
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
