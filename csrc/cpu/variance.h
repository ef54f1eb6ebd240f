// The running variance of a weight's gradient, summed over the hidden axis.
#pragma once

#include "../welford.h"
#include "tile.h"

namespace icl::cpu {
namespace {

ICL_INLINE Floats merge_means(float* mean, const float* added_mean, int64_t length, MergeWeights weights) {
  Floats squares{};
  for_vectors(length, [&](int64_t i, int64_t n) {
    Floats value = load(mean + i, n);
    squares += merge_mean(value, load(added_mean + i, n), weights);
    store(mean + i, value, n);
  });
  return squares;
}

void update_variance(const float* g, int64_t g_stride, const float* h, int64_t rows, int64_t neurons, int64_t hidden,
                     int64_t count, float* mean, float* squares) {
  int64_t depth = round_up(rows, kRun), panels = ceil_div(hidden, kPanel);
  float* packed = scratch(Scratch::kPanels, panels * depth * kPanel);
  MergeWeights weights = merge_weights(count, 1);
#pragma omp parallel
  {
#pragma omp for
    for (int64_t row = 0; row < depth; ++row)
      for (int64_t i = 0; i < panels * kPanel; i += kLanes)
        store(packed + (i / kPanel * depth + row) * kPanel + i % kPanel,
              row < rows ? load(h + row * hidden + i, hidden - i) : Floats{});
    float* inputs = scratch(Scratch::kPrivate, depth * kTileRows);
    memset(inputs, 0, depth * kTileRows * sizeof(float));
#pragma omp for schedule(guided, 2) nowait
    for (int64_t first = 0; first < neurons; first += kTileRows) {
      int64_t height = min(kTileRows, neurons - first);
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t r = 0; r < height; ++r) inputs[tile_offset(r, row)] = g[row * g_stride + first + r];
      Floats added[kTileRows] = {};
      for (int64_t panel = 0; panel < panels; ++panel) {
        for (int64_t row = panel; row < rows; row += panels) prefetch(g + row * g_stride + first + 16, 1);
        alignas(64) float sample[kTileRows][kPanel];
        float* means = mean + first * hidden + panel * kPanel;
        const float* next_means = mean + (first + kTileRows) * hidden + panel * kPanel * kTileRows;
        int64_t step = min(64, ceil_div(kTileRows * kAheadEvery * sizeof(float), depth));
        multiply_tile<Product::kFloat>({inputs, packed + panel * depth * kPanel, depth, sample[0], kPanel, kPanel,
                                        false, reinterpret_cast<const char*>(next_means), step},
                                       height);
        for (int64_t r = 0; r < height; ++r)
          added[r] += merge_means(means + r * hidden, sample[r], min(kPanel, hidden - panel * kPanel), weights);
      }
      for (int64_t r = 0; r < height; ++r) squares[first + r] += sum(added[r]);
    }
  }
}

}  // namespace
}  // namespace icl::cpu
