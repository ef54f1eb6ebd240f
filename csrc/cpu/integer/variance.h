// The running variance of a weight's gradient, with each sample G^T H multiplied in 16-bit integers.
#pragma once

#include "../../welford.h"
#include "rounding.h"

namespace icl::cpu::integer {
namespace {

// Rounds `count` columns of one block of rows, as `round_lanes_int16` does.
ICL_INLINE Floats round_columns(const float* from, int64_t row_stride, int64_t rows, int64_t count, Ints* words,
                                int64_t stride) {
  Floats columns[kInt16Block + 1];
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_prefetch(from + row * row_stride + 32, 0, 2);
    columns[row] = load(from + row * row_stride, count);
  }
  columns[rows] = Floats{};
  return round_lanes_int16(columns, ceil_div(rows, 2), words, stride);
}

void update_variance16(const float* g, int64_t g_stride, const float* h, int64_t rows, int64_t neurons, int64_t hidden,
                       int64_t count, float* mean, float* squares) {
  int64_t blocks = ceil_div(rows, kInt16Block), panels = ceil_div(hidden, kWidth);
  int64_t weight_floats = panels * blocks * sizeof(WeightBuffer) / sizeof(float);
  float* memory = scratch(Scratch::kPanels, weight_floats + panels * neurons);
  auto* weights = reinterpret_cast<WeightBuffer*>(memory);  // H, [panels][blocks]
  float* added = memory + weight_floats;                    // to `squares`, [panels][neurons]
  Inputs inputs(neurons, blocks);                           // G^T
  MergeWeights merging = merge_weights(count, 1);
  auto rows_of = [&](int64_t block) { return min(kInt16Block, rows - block * kInt16Block); };
  auto fetch = [&](int64_t panel, int64_t block, WeightBuffer&) {
    return WeightBlock{weights[panel * blocks + block][0], ceil_div(rows_of(block), 2)};
  };
  auto ahead = [&](Item item, int, int64_t block) {  // a share of the next item's means
    int64_t share = ceil_div((item.end - item.first) * kRows, blocks), first = item.first * kRows + block * share;
    const float* next = mean + first * hidden + (item.panel + 1) * kWidth;
    return Ahead(next, kWidth * sizeof(float), share, hidden * sizeof(float));
  };
  auto finish = [&](int64_t neuron, int64_t panel, RowTotals<1> sample) __attribute__((always_inline)) {
    Floats total{};
    for_columns(panel, hidden, [&](int64_t at, int64_t n, int v) __attribute__((always_inline)) {
      Floats value = load(mean + neuron * hidden + at, n);
      total += merge_mean(value, sample.part[0][v], merging);
      store(mean + neuron * hidden + at, value, n);
    });
    added[panel * neurons + neuron] = sum(total);
  };
  Shares shares;
#pragma omp parallel
  {
#pragma omp for collapse(2) nowait
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t column = 0; column < panels * kWidth; column += kLanes) {
        Ints* to = &weights[column / kWidth * blocks + block][0][column % kWidth / kLanes];
        const float* from = h + block * kInt16Block * hidden + column;
        Floats scales = round_columns(from, hidden, rows_of(block), hidden - column, to, kVectors);
        to[ceil_div(rows_of(block), 2) * kVectors] = Ints(scales);
      }
#pragma omp for collapse(2)
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t first = 0; first < neurons; first += kLanes) {
        Ints words[kBlockWords] = {};
        const float* from = g + block * kInt16Block * g_stride + first;
        Floats scales = round_columns(from, g_stride, rows_of(block), neurons - first, words, 1);
        int64_t height = min(kLanes, neurons - first);
        for (int64_t at = 0; 2 * at < rows_of(block); at += kLanes) {
          Floats square[kLanes];
          memcpy(square, words + at, sizeof square);
          transpose(square);
          for (int64_t i = 0; i < height; ++i)
            memcpy(inputs.holding(first + i, block).words[(first + i) % kRows] + at, &square[i], sizeof(Floats));
        }
        for (int64_t i = 0; i < height; ++i) inputs.holding(first + i, block).scales[(first + i) % kRows] = scales[i];
      }
    multiply<16, 1>(inputs, panels, ceil_div(neurons, 96), shares, fetch, ahead, finish);
#pragma omp barrier
#pragma omp for nowait
    for (int64_t neuron = 0; neuron < neurons; ++neuron) {
      float total = 0;
      for (int64_t panel = 0; panel < panels; ++panel) total += added[panel * neurons + neuron];
      squares[neuron] += total;
    }
  }
}

}  // namespace
}  // namespace icl::cpu::integer
