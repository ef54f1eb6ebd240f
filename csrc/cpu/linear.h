// Products with a packed weight. Each output is summed in input order, whatever the other rows and threads.
#pragma once

#include "tile.h"
#ifdef ICL_AMX
#include "amx.h"
#endif

namespace icl::cpu {
namespace {

constexpr int64_t kBlockRows = 256;    // rows that share a pass over a panel
constexpr int64_t kBlockDepth = 1536;  // inputs in that pass: the panel stays in the L2 cache
constexpr int64_t kWidenRows = 160;    // from here on it pays to widen a bfloat16 panel once, not once a tile

// Lays rows out as tiles of `words` words a row. Called by all threads.
template <Product P>
void pack_inputs(const float* x, int64_t rows, int64_t inputs, int64_t words, float* tiles) {
#pragma omp for
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = x + row * inputs;
    float* tile = tiles + row / kTileRows * kTileRows * words;
    for (int64_t k = 0; k < words; k += kLanes) {
      float* to = tile + tile_offset(row % kTileRows, k);
      if constexpr (P == Product::kPairs) {
#ifdef __AVX512BF16__
        Floats low = load(from + 2 * k, inputs - 2 * k), high = load(from + 2 * k + kLanes, inputs - 2 * k - kLanes);
        store(to, Floats(_mm512_cvtne2ps_pbh(high, low)));
#endif
      } else {
        store(to, load(from + k, inputs - k));
      }
    }
  }
}

// A stretch of one panel, ready to multiply, and the memory that the next one is read from.
struct Stretch {
  const float* panel;
  const float* next;
  int64_t next_words;
};

// y[rows, outputs] from `depth` padded inputs a row. fetch(panel, first input, inputs) gives a Stretch.
template <Product P, class Fetch>
void multiply(const float* x, int64_t rows, int64_t inputs, int64_t depth, int64_t outputs, const float* bias,
              float* y, Fetch fetch) {
  constexpr int kPerInputWord = P == Product::kPairs ? 2 : 1, kPerPanelWord = P == Product::kFloat ? 1 : 2;
  int64_t words = depth / kPerInputWord, panels = ceil_div(outputs, kPanel);
  int64_t block_rows = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
  int64_t blocks = ceil_div(rows, block_rows);
  float* tiles = scratch(Scratch::kShared, round_up(rows, kTileRows) * words);
#pragma omp parallel
  {
    pack_inputs<P>(x, rows, inputs, words, tiles);
#pragma omp for schedule(guided) nowait
    for (int64_t item = 0; item < blocks * panels; ++item) {
      int64_t panel = item % panels, begin = item / panels * block_rows, end = min(rows, begin + block_rows);
      int64_t column = panel * kPanel;
      for (int64_t row = begin; bias && row < end; ++row)
        memcpy(y + row * outputs + column, bias + column, min(kPanel, outputs - column) * sizeof(float));
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        int64_t length = min(kBlockDepth, depth - k), steps = length / kPerPanelWord;
        Stretch stretch = fetch(panel, k, length);
        int64_t all_steps = steps * ceil_div(end - begin, kTileRows) * (kPanel / (kTileVectors * kLanes));
        int64_t ahead_step = min(64, ceil_div(stretch.next_words * kPanel * 4, all_steps));
        const char* ahead = reinterpret_cast<const char*>(stretch.next);
        for (int64_t row = begin; row < end; row += kTileRows) {
          multiply_tile<P>({tiles + row * words + k / kPerInputWord * kTileRows, stretch.panel, steps,
                            y + row * outputs + column, outputs, outputs - column, k > 0 || bias, ahead, ahead_step},
                           end - row);
          ahead += ahead_step * steps * (kPanel / (kTileVectors * kLanes));
        }
      }
    }
  }
}

void linear(const float* x, int64_t rows, Matrix weight, const float* bias, [[maybe_unused]] bool round_inputs, float* y) {
  if (!rows) return;
#ifdef ICL_AMX
  if (weight.bfloat16) return (round_inputs ? amx::linear<1> : amx::linear<3>)(x, rows, weight, bias, y);
#endif
  int64_t depth = round_up(weight.inputs, kDepthStep), per_word = weight.bfloat16 ? 2 : 1;
  auto in_place = [&](int64_t panel, int64_t k, int64_t length) {
    const float* words = static_cast<const float*>(weight.data) + (panel * depth + k) / per_word * kPanel;
    return Stretch{words, words + length / per_word * kPanel, length / per_word};
  };
  auto widened = [&](int64_t panel, int64_t k, int64_t length) {
    Stretch stretch = in_place(panel, k, length);
    float* wide = scratch(Scratch::kPrivate, length * kPanel);
    for (int64_t word = 0; word < length / 2; ++word)
      for (int column = 0; column < kPanel; column += kLanes) {
        Words pair = Words(load(stretch.panel + word * kPanel + column));
        store(wide + 2 * word * kPanel + column, Floats(pair << 16));
        store(wide + (2 * word + 1) * kPanel + column, Floats(pair & 0xffff0000u));
      }
    return Stretch{wide, stretch.next, stretch.next_words};
  };
  int64_t inputs = weight.inputs, outputs = weight.outputs;
  if (!weight.bfloat16) return multiply<Product::kFloat>(x, rows, inputs, depth, outputs, bias, y, in_place);
#ifdef __AVX512BF16__
  if (round_inputs) return multiply<Product::kPairs>(x, rows, inputs, depth, outputs, bias, y, in_place);
#endif
  if (rows < kWidenRows) return multiply<Product::kWidened>(x, rows, inputs, depth, outputs, bias, y, in_place);
  multiply<Product::kFloat>(x, rows, inputs, depth, outputs, bias, y, widened);
}

typedef uint32_t Quad __attribute__((vector_size(16)));

// Four words of `a` and `b` laid end to end. GCC has clang's builtin only from version 12.
template <uint32_t... At>
ICL_INLINE Quad pick(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, At...);
#else
  return __builtin_shuffle(a, b, Quad{At...});
#endif
}

ICL_INLINE void store_transposed(Quad a, Quad b, Quad c, Quad d, float* to) {
  Quad ab_low = pick<0, 4, 1, 5>(a, b), ab_high = pick<2, 6, 3, 7>(a, b);
  Quad cd_low = pick<0, 4, 1, 5>(c, d), cd_high = pick<2, 6, 3, 7>(c, d);
  Quad rows[4] = {pick<0, 1, 4, 5>(ab_low, cd_low), pick<2, 3, 6, 7>(ab_low, cd_low),
                  pick<0, 1, 4, 5>(ab_high, cd_high), pick<2, 3, 6, 7>(ab_high, cd_high)};
  for (int r = 0; r < 4; ++r) memcpy(to + r * kPanel, &rows[r], sizeof(Quad));
}

// Panels of the transposed weight are made as they are needed, so no second layout is held.
void linear_backward(const float* grad_y, int64_t rows, Matrix weight, float* grad_x) {
  if (!rows) return;
  static_assert(kBlockDepth % kPanel == 0 && kPanel % kRun == 0);
  int64_t depth = round_up(weight.inputs, kDepthStep), per_word = weight.bfloat16 ? 2 : 1;
  auto transposed = [&](int64_t panel, int64_t first_output, int64_t length) {
    float* made = scratch(Scratch::kPrivate, length * kPanel);
    int64_t first_input = panel * kPanel, inputs = min(kPanel, depth - first_input);
    if (inputs < kPanel) memset(made, 0, length * kPanel * sizeof(float));
    for (int64_t output = 0; output < length; output += kPanel) {
      const float* from = static_cast<const float*>(weight.data) +
                          ((first_output + output) / kPanel * depth + first_input) / per_word * kPanel;
      for (int64_t i = 0; i < inputs / per_word * kPanel; i += 16) __builtin_prefetch(from + depth / per_word * kPanel + i);
      for (int64_t k = 0; k < inputs; k += 4)
        for (int column = 0; column < kPanel; column += 4) {
          auto quad = [&](int word) {
            Quad words;
            memcpy(&words, from + ((k >> weight.bfloat16) + word) * kPanel + column, sizeof words);
            return words;
          };
          float* to = made + (output + column) * kPanel + k;
          if (weight.bfloat16)
            store_transposed(quad(0) << 16, quad(0) & 0xffff0000u, quad(1) << 16, quad(1) & 0xffff0000u, to);
          else
            store_transposed(quad(0), quad(1), quad(2), quad(3), to);
        }
    }
    return Stretch{made, made, 0};
  };
  multiply<Product::kFloat>(grad_y, rows, weight.outputs, round_up(weight.outputs, kPanel), weight.inputs, nullptr,
                            grad_x, transposed);
}

}  // namespace
}  // namespace icl::cpu
