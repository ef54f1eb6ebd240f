// grad_x = grad_y W in 16-bit integers. Blocks of the transposed weight are made as they are needed, from whichever
// form the forward pass reads, so no second copy is held.
#pragma once

#include "../tile.h"
#include "linear.h"

namespace icl::cpu::integer {
namespace {

// The words of a block of outputs. The last block is padded to whole vectors of words.
ICL_INLINE int64_t words_of(int64_t outputs, int64_t block) {
  return round_up(min(kInt16Block, outputs - block * kInt16Block), 2 * kLanes) / 2;
}

// Called by all threads.
void round_gradients(const float* grad, int64_t outputs, const Inputs& inputs) {
#pragma omp for
  for (int64_t row = 0; row < inputs.rows; ++row)
    for (int64_t block = 0; block < inputs.blocks; ++block) {
      const float* from = grad + row * outputs + block * kInt16Block;
      int64_t left = outputs - block * kInt16Block;
      auto round = [&](int64_t words, auto read) __attribute__((always_inline)) {
        Size size;
        for (int64_t i = 0; i < 2 * words; i += kLanes) size.add(read(i));
        Step step = size.of_all_lanes().step();
        InputBlock& to = inputs.holding(row, block);
        to.scales[row % kRows] = step.scale[0];
        Ints* rounded = reinterpret_cast<Ints*>(to.words[row % kRows]);
        ICL_UNROLL for (int64_t i = 0; i < words; i += kLanes)
          rounded[i / kLanes] = paired(step.round(read(i)), step.round(read(i + words)));
      };
      if (left >= kInt16Block)
        round(kBlockWords, [&](int64_t i) { return load(from + i); });
      else
        round(words_of(outputs, block), [&](int64_t i) { return load(from + i, left - i); });
    }
}

// y[rows, columns] = grad W.
//   read(output, column, square) gives kLanes columns of W, each as a vector of kLanes outputs.
//   ahead(output, column) gives the memory that the block which starts there is read from.
template <class Read, class LookAhead>
ICL_INLINE void multiply_transposed(const float* grad, int64_t rows, int64_t outputs, int64_t columns, float* y,
                                    Read read, LookAhead ahead) {
  Inputs inputs(rows, ceil_div(outputs, kInt16Block));
  int64_t panels = ceil_div(columns, kWidth);
  auto fetch = [&](int64_t panel, int64_t block, WeightBuffer& buffer) {
    int64_t words = words_of(outputs, block);
    for (int v = 0; v < kVectors; ++v) {
      Floats transposed[kInt16Block];
      for (int64_t at = 0; at < 2 * words; at += kLanes) {
        int64_t output = block * kInt16Block + at, column = panel * kWidth + v * kLanes;
        Floats square[kLanes] = {};
        if (output < outputs && column < columns) read(output, column, square);
        transpose(square);
        ICL_UNROLL for (int i = 0; i < kLanes; ++i) transposed[at + i] = square[i];
      }
      buffer[words][v] = Ints(round_lanes_int16(transposed, words, &buffer[0][v], kVectors));
    }
    return WeightBlock{buffer[0], words};
  };
  auto next = [&](Item item, int, int64_t block) {
    if (block + 1 < inputs.blocks) return ahead((block + 1) * kInt16Block, item.panel * kWidth);
    return ahead(0, (item.panel + 1) % panels * kWidth);
  };
  auto finish = [&](int64_t row, int64_t panel, RowTotals<1> totals) __attribute__((always_inline)) {
    for_columns(panel, columns, [&](int64_t at, int64_t n, int v) __attribute__((always_inline)) {
      store(y + row * columns + at, totals.part[0][v], n);
    });
  };
  // Each group of rows makes its own blocks of the weight, so rows are divided only if a thread would be left idle.
  int64_t least_groups = min(thread_count() / panels, rows / 48);
  Shares shares;
#pragma omp parallel
  {
    round_gradients(grad, outputs, inputs);
    multiply<16, 1>(inputs, panels, least_groups, shares, fetch, next, finish);
  }
}

void linear_backward16(const float* grad_y, int64_t rows, Matrix weight, float* grad_x) {
  if (!rows) return;
  int64_t per_word = weight.bfloat16 ? 2 : 1, panel_words = round_up(weight.inputs, kDepthStep) / per_word * kPanel;
  auto source = [=](int64_t output, int64_t input) {
    return static_cast<const float*>(weight.data) + output / kPanel * panel_words + (input >> weight.bfloat16) * kPanel;
  };
  auto read = [&](int64_t output, int64_t input, Floats (&square)[kLanes]) __attribute__((always_inline)) {
    const float* from = source(output, input) + output % kPanel;
    if (weight.bfloat16)
      ICL_UNROLL for (int i = 0; i < kLanes; i += 2) {
        Words pair = Words(load(from + i / 2 * kPanel));
        square[i] = Floats(pair << 16), square[i + 1] = Floats(pair & 0xffff0000u);
      }
    else
      ICL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * kPanel);
  };
  multiply_transposed(grad_y, rows, weight.outputs, weight.inputs, grad_x, read, [&](int64_t output, int64_t input) {
    int64_t pieces = ceil_div(output % kPanel + kInt16Block, kPanel), words = kWidth / per_word * kPanel;
    return Ahead(source(output, input), words * sizeof(float), pieces, panel_words * sizeof(float));
  });
}

// The product is the gradient of the rotated inputs, which is then rotated back.
void linear_backward(const float* grad_y, int64_t rows, Int8Matrix weight, float* grad_x) {
  if (!rows) return;
  Layout layout(weight);
  const Blocks& blocks = layout.blocks;
  auto read = [&](int64_t output, int64_t input, Floats (&square)[kLanes]) __attribute__((always_inline)) {
    int64_t block = blocks.holding(input), within = input - blocks.start(block);
    WeightBlock stored = layout.at(output / kWidth, block);
    const Ints* from = stored.data + output % kWidth / kLanes;
    Floats scales = Floats(from[stored.words * kVectors]);
    from += within % stored.words * kVectors;
    ICL_UNROLL for (int i = 0; i < kLanes; ++i) {
      Ints values = field<8>(Ints(Words(from[i * kVectors]) ^ kWeightOffsets), within / stored.words);
      square[i] = __builtin_convertvector(values, Floats) * scales;
    }
  };
  float* rotated = scratch(Scratch::kPanels, rows * blocks.depth);
  multiply_transposed(grad_y, rows, weight.outputs, blocks.depth, rotated, read, [&](int64_t output, int64_t input) {
    WeightBlock next = layout.at(output / kWidth, blocks.holding(input));
    return Ahead(next.data, next.bytes(), kInt16Block / kWidth, layout.panel_vectors * sizeof(Ints));
  });
#pragma omp parallel for if (rows * weight.inputs > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t block = 0; block < blocks.count; ++block)
      blocks.with_length(block, [&](auto length) {
        int64_t start = blocks.start(block), left = weight.inputs - start;
        rotate_back<length>(rotated + row * blocks.depth + start, left, grad_x + row * weight.inputs + start);
      });
}

}  // namespace
}  // namespace icl::cpu::integer
