// Sampling with no sort. The Gumbel-max winner among all tokens is also the winner of the top-p set, if it is in it.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

constexpr uint32_t kNoiseValues = 1 << 23;

// SplitMix64, as in model/backends/draws.py.
ICL_INLINE uint32_t noise_bits(uint64_t counter) {
  uint64_t x = counter * 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  return (x ^ x >> 27) * 0x94D049BB133111EBu >> 41;
}

// One row. A weight is e^score, and the highest score is 0.
struct Candidates {
  const float *scores, *weights, *slack;  // slack is 1 - u, where the noise is -log(-log(u))
  int64_t vocab;

  // Of the tokens that come before `limit`, which are all if it is `vocab`.
  int64_t winner(int64_t limit, int64_t likeliest) const {
    auto noisy = [&](int64_t token) { return scores[token] - logf(-logf(1 - slack[token])); };
    int64_t best = likeliest;
    float record = noisy(best), bar = expf(record);
    for (int64_t first = 0; first < vocab; first += kLanes) {
      // As -log(u) >= 1 - u, a token can beat the record only if its weight is above this.
      Floats margins = load(weights + first) - 0.99f * bar * load(slack + first);
      if (highest(margins) <= 0) continue;
      for (int64_t token = first; token < first + kLanes; ++token)
        if (margins[token - first] > 0 && (limit == vocab || comes_before(token, limit)) && noisy(token) > record)
          best = token, record = noisy(token), bar = expf(record);
    }
    return best;
  }

  // Ties go to the lower token.
  bool comes_before(int64_t token, int64_t other) const {
    return scores[token] > scores[other] || (scores[token] == scores[other] && token < other);
  }

  double weight_before(int64_t token) const {
    double total = 0;
    for (int64_t i = 0; i < vocab; i += kLanes) {
      Floats score = load(scores + i);
      Ints before = (score > scores[token]) | ((score == scores[token]) & (lane_numbers() < int32_t(token - i)));
      total += sum(before ? load(weights + i) : Floats{});
    }
    return total;
  }
};

int64_t draw_row(const float* logits, int64_t vocab, float temperature, float top_p, uint64_t counter) {
  int64_t likeliest = 0, padded = round_up(vocab, kLanes);
  float peak = logits[0];
  for (int64_t token = 0; token < vocab; ++token) {
    if (logits[token] <= peak) continue;
    likeliest = token, peak = logits[token];
    if (isnan(peak)) break;
  }
  if (!isfinite(peak)) return likeliest;

  float *scores = scratch(Scratch::kPrivate, 3 * padded), *weights = scores + padded, *slack = weights + padded;
  double total = 0;
  for_vectors(vocab, [&](int64_t i, int64_t n) {
    Floats score = lane_numbers() < int32_t(n) ? (load(logits + i, n) - peak) / temperature : splat(-INFINITY);
    Floats weight = exp(score);
    store(scores + i, score), store(weights + i, weight);
    total += sum(weight);
  });
  for (int64_t token = 0; token < padded; ++token)
    slack[token] = (int32_t(kNoiseValues - noise_bits(counter + token)) - 0.5f) / kNoiseValues;

  // A winner that lies outside the top-p set rules out all that come after it.
  Candidates candidates{scores, weights, slack, vocab};
  int64_t token = candidates.winner(vocab, likeliest);
  while (top_p < 1 && token != likeliest && candidates.weight_before(token) >= top_p * total)
    token = candidates.winner(token, likeliest);
  return token;
}

void draw(const float* logits, int64_t rows, int64_t vocab, float temperature, float top_p, const int64_t* counters,
          int64_t* tokens) {
#pragma omp parallel for schedule(dynamic) if (rows > 1)
  for (int64_t row = 0; row < rows; ++row)
    tokens[row] = draw_row(logits + row * vocab, vocab, temperature, top_p, counters[row]);
}

}  // namespace
}  // namespace icl::cpu
