// The 8-bit weight, and the forward products with it.
#pragma once

#include "../swiglu.h"
#include "rounding.h"

namespace icl::cpu::integer {
namespace {

// Where the blocks of a packed weight lie: panel after panel, each as its WeightBlocks in order.
struct Layout {
  Blocks blocks;
  const Ints* data;
  int64_t panel_vectors;

  explicit Layout(Int8Matrix weight) : blocks(weight.inputs), data(static_cast<const Ints*>(weight.data)) {
    panel_vectors = (blocks.depth / 4 + blocks.count) * kVectors;
  }
  WeightBlock at(int64_t panel, int64_t block) const {
    return {data + panel * panel_vectors + (blocks.start(block) / 4 + block) * kVectors, blocks.length(block) / 4};
  }
  // One output's further words, and then its scale, follow kWidth apart.
  const uint32_t* first_word(int64_t output, int64_t block) const {
    return reinterpret_cast<const uint32_t*>(at(output / kWidth, block).data) + output % kWidth;
  }
};

int64_t panel_bytes(int64_t inputs) { return Layout({nullptr, 0, inputs}).panel_vectors * sizeof(Ints); }

void pack(const float* weight, int64_t outputs, int64_t inputs, void* panels) {
  Layout layout({panels, outputs, inputs});
#pragma omp parallel for
  for (int64_t output = 0; output < round_up(outputs, kWidth); ++output)
    for (int64_t block = 0; block < layout.blocks.count; ++block)
      layout.blocks.with_length(block, [&](auto length) {
        Ints words[length / 4 / kLanes] = {};
        int64_t start = layout.blocks.start(block);
        float scale = 0;
        if (output < outputs)
          scale = round_int8<length, false>(weight + output * inputs + start, inputs - start, words);
        scale *= kLongBlock / length;  // kShrink is too small for a shorter block, in the inputs too
        auto* to = const_cast<uint32_t*>(layout.first_word(output, block));
        for (int i = 0; i < length / 4; ++i) to[i * kWidth] = words[i / kLanes][i % kLanes] ^ kWeightOffsets;
        memcpy(to + length / 4 * kWidth, &scale, sizeof scale);
      });
}

void embed(const int32_t* tokens, int64_t rows, Int8Matrix weight, float* y) {
  Layout layout(weight);
#pragma omp parallel for if (rows * weight.inputs > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t block = 0; block < layout.blocks.count; ++block)
      layout.blocks.with_length(block, [&](auto length) {
        const uint32_t* from = layout.first_word(tokens[row], block);
        float scale, rotated[length];
        memcpy(&scale, from + length / 4 * kWidth, sizeof scale);
        for (int i = 0; i < length / 4; ++i)
          ICL_UNROLL for (int byte = 0; byte < 4; ++byte)
            rotated[i + byte * length / 4] = int8_t((from[i * kWidth] ^ kWeightOffsets) >> 8 * byte) * scale;
        int64_t start = layout.blocks.start(block);
        rotate_back<length>(rotated, weight.inputs - start, y + row * weight.inputs + start);
      });
}

// Called by all threads.
void round_inputs(const float* x, int64_t width, const Blocks& blocks, const Inputs& inputs) {
#pragma omp for
  for (int64_t row = 0; row < inputs.rows; ++row)
    for (int64_t block = 0; block < blocks.count; ++block)
      blocks.with_length(block, [&](auto length) __attribute__((always_inline)) {
        InputBlock& to = inputs.holding(row, block);
        Ints *words = reinterpret_cast<Ints*>(to.words[row % kRows]), offsets{};
        int64_t start = blocks.start(block);
        to.scales[row % kRows] = round_int8<length, kLimitsPairs>(x + row * width + start, width - start, words);
        for (int i = 0; i < length / 4 / kLanes; ++i) add_dot<8>(offsets, Ints(Words{} + kWeightOffsets), words[i]);
        to.starts[row % kRows] = -across(offsets, [](Ints a, Ints b) { return a + b; })[0];
      });
}

template <int Parts, class Finish>
ICL_INLINE void multiply_int8(const float* x, int64_t rows, Int8Matrix weight, Finish finish) {
  if (!rows) return;
  Layout layout(weight);
  Inputs inputs(rows, layout.blocks.count);
  int64_t panels = ceil_div(weight.outputs, kWidth) / Parts;
  auto fetch = [&](int64_t panel, int64_t block, WeightBuffer&) { return layout.at(panel, block); };
  auto ahead = [&](Item item, int part, int64_t block) {
    int64_t panel = part * panels + item.panel, next_panel = part + 1 < Parts ? panel + panels : item.panel + 1;
    WeightBlock next = block + 1 < inputs.blocks ? layout.at(panel, block + 1) : layout.at(next_panel, 0);
    return Ahead(next.data, next.bytes());
  };
  // Few panels would leave threads idle, so many rows are then divided too.
  int64_t least_groups = min(ceil_div(8 * thread_count(), panels), rows / 48);
  Shares shares;
#pragma omp parallel
  {
    round_inputs(x, weight.inputs, layout.blocks, inputs);
    multiply<8, Parts>(inputs, panels, least_groups, shares, fetch, ahead, finish);
  }
}

void linear(const float* x, int64_t rows, Int8Matrix weight, const float* bias, float* y) {
  auto finish = [=](int64_t row, int64_t panel, RowTotals<1> totals) __attribute__((always_inline)) {
    for_columns(panel, weight.outputs, [&](int64_t at, int64_t n, int v) __attribute__((always_inline)) {
      store(y + row * weight.outputs + at, bias ? totals.part[0][v] + load(bias + at, n) : totals.part[0][v], n);
    });
  };
  multiply_int8<1>(x, rows, weight, finish);
}

void gated(const float* x, int64_t rows, Int8Matrix gate_up, Gains gains, bool gelu, float* output) {
  int64_t neurons = gate_up.outputs / 2;
  auto finish = [=](int64_t row, int64_t panel, RowTotals<2> totals) __attribute__((always_inline)) {
    const float* gain = gains_of(gains, row, neurons);
    ICL_UNROLL for (int v = 0; v < kVectors; ++v) {
      int64_t at = panel * kWidth + v * kLanes;
      Floats gate = totals.part[0][v], active = gate * opening(gate, gelu) * totals.part[1][v];
      store(output + row * neurons + at, gain ? active * load(gain + at) : active);
    }
  };
  multiply_int8<2>(x, rows, gate_up, finish);
}

}  // namespace
}  // namespace icl::cpu::integer
