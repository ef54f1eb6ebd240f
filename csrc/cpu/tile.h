// The inner loop of every matrix product: a few rows times one panel, held in registers.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 8;  // 32 registers
#else
constexpr int kTileRows = 4;
#endif
constexpr int kTileVectors = 3;
// A tile's inputs are laid out [depth / kRun][kTileRows][kRun], so that one pointer walks all its rows.
constexpr int kRun = 16;

// What a 32-bit word of the panel holds, and how it is multiplied.
enum class Product {
  kFloat,    // a float32
  kWidened,  // two bfloat16, widened exactly and multiplied in float32
  kPairs,    // two bfloat16, multiplied by two bfloat16 inputs in one instruction
};

struct Tile {
  const float *inputs, *panel;
  int64_t words;  // the panel's depth, a multiple of kRun
  float* output;
  int64_t output_stride, columns;
  bool accumulate;
  const char* ahead;  // memory to prefetch while multiplying, `ahead_step` bytes a word
  int64_t ahead_step;
};

template <int Rows>
ICL_INLINE void multiply_add(Floats (&totals)[Rows][kTileVectors], const float* inputs,
                             const Floats (&weights)[kTileVectors]) {
  ICL_UNROLL for (int r = 0; r < Rows; ++r) {
    Floats input = splat(inputs[r * kRun]);
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[r][v] += input * weights[v];
  }
}

template <Product P, int Rows>
ICL_INLINE void multiply_word(Floats (&totals)[Rows][kTileVectors], const float* inputs, const float* panel) {
  Floats weights[kTileVectors];
  ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = load(panel + v * kLanes);
  if constexpr (P == Product::kFloat) {
    multiply_add(totals, inputs, weights);
  } else if constexpr (P == Product::kWidened) {
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = Floats(Words(weights[v]) << 16);
    multiply_add(totals, inputs, weights);
    asm("" : "+r"(panel));  // load again: there are no registers left to keep the words in
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
      weights[v] = Floats(Words(load(panel + v * kLanes)) & 0xffff0000u);
    multiply_add(totals, inputs + 1, weights);
  } else {
#ifdef __AVX512BF16__
    ICL_UNROLL for (int r = 0; r < Rows; ++r) {
      __m512bh pair = __m512bh(_mm512_set1_ps(inputs[r * kRun]));
      ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
        totals[r][v] = _mm512_dpbf16_ps(totals[r][v], pair, __m512bh(weights[v]));
    }
#endif
  }
}

// Whole panels only: `output` has kPanel columns.
template <Product P, int Rows>
__attribute__((noinline)) void multiply_rows(const Tile& tile, float* output, int64_t stride) {
  constexpr int kInputsPerWord = P == Product::kWidened ? 2 : 1;
  const char* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  for (int column = 0; column < kPanel; column += kTileVectors * kLanes) {
    Floats totals[Rows][kTileVectors];
    ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      float* at = output + r * stride + column + v * kLanes;
      __builtin_prefetch(at, 1);
      totals[r][v] = tile.accumulate ? load(at) : Floats{};
    }
    const float *inputs = tile.inputs, *panel = tile.panel + column, *end = panel + tile.words * kPanel;
    for (; panel < end; inputs += kTileRows * kRun) {
#pragma GCC unroll 1
      for (int i = 0; i < kRun; i += kInputsPerWord, panel += kPanel, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        // The panel and the inputs are in the L2 cache, and Intel's cores do not fetch them soon enough.
        ICL_UNROLL for (int v = 0; v < kTileVectors * kLanes; v += 16) __builtin_prefetch(panel + 8 * kPanel + v);
        __builtin_prefetch(inputs + (kRun + i) * kTileRows);
        multiply_word<P>(totals, inputs + i, panel);
      }
    }
    ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
      store(output + r * stride + column + v * kLanes, totals[r][v]);
  }
}

template <Product P, int Rows = kTileRows>
void multiply_tile(const Tile& tile, int64_t rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<P, Rows - 1>(tile, rows);
  if (tile.columns >= kPanel) return multiply_rows<P, Rows>(tile, tile.output, tile.output_stride);
  float whole[Rows][kPanel] = {};
  size_t bytes = tile.columns * sizeof(float);
  for (int r = 0; r < Rows && tile.accumulate; ++r) memcpy(whole[r], tile.output + r * tile.output_stride, bytes);
  multiply_rows<P, Rows>(tile, whole[0], kPanel);
  for (int r = 0; r < Rows; ++r) memcpy(tile.output + r * tile.output_stride, whole[r], bytes);
}

// Where input `k` of row `r` lies in a tile.
ICL_INLINE int64_t tile_offset(int64_t r, int64_t k) { return (k / kRun * kTileRows + r) * kRun + k % kRun; }

}  // namespace
}  // namespace icl::cpu
