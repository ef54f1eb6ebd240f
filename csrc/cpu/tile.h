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
constexpr int kTileVectors = 3, kPanel = kTileVectors * kLanes;
// A tile's inputs are laid out [depth / kRun][kTileRows][kRun], so that one pointer walks all its rows.
constexpr int kRun = 16;
constexpr int kAheadEvery = 48;  // words of a panel

// What a 32-bit word of the panel holds, and how it is multiplied.
enum class Product {
  kFloat,    // a float32
  kWidened,  // two bfloat16, widened exactly and multiplied in float32
  kKept,     // the same, and the widened panel is kept for the next tiles
  kPairs,    // two bfloat16, multiplied by two bfloat16 inputs in one instruction
};

struct Tile {
  const float *inputs, *panel;
  int64_t words;  // the panel's depth, a multiple of kRun
  float* output;
  int64_t output_stride, columns;
  bool accumulate;
  const char* ahead;  // memory to prefetch while multiplying: `ahead_step` bytes for each kAheadEvery of the panel
  int64_t ahead_step;
  float* widened = nullptr;  // for kKept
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
ICL_INLINE void multiply_word(Floats (&totals)[Rows][kTileVectors], const float* inputs, const float* panel,
                              [[maybe_unused]] float* widened) {
  Floats weights[kTileVectors];
  ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = load(panel + v * kLanes);
  if constexpr (P == Product::kFloat) {
#ifdef __AVX2__
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) asm("" : "+v"(weights[v]));  // or GCC loads it for each row
#endif
    multiply_add(totals, inputs, weights);
  } else if constexpr (P != Product::kPairs) {
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = Floats(Words(weights[v]) << 16);
    if constexpr (P == Product::kKept)
      ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) store(widened + v * kLanes, weights[v]);
    multiply_add(totals, inputs, weights);
    asm("" : "+r"(panel));  // load again: there are no registers left to keep the words in
    ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
      weights[v] = Floats(Words(load(panel + v * kLanes)) & 0xffff0000u);
    if constexpr (P == Product::kKept)
      ICL_UNROLL for (int v = 0; v < kTileVectors; ++v) store(widened + kPanel + v * kLanes, weights[v]);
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
  constexpr int kInputsPerWord = P == Product::kWidened || P == Product::kKept ? 2 : 1;
  // With narrow vectors the loop's own instructions would hold the multiplications up, so it is unrolled.
  constexpr int kGroup = kLanes == 16 ? 1 : 4;
  constexpr int kNear = 384;  // words ahead, into the L1 cache
  constexpr bool kFetchesPanel = kLanes == 16 || kInputsPerWord == 2;
  const char* ahead = tile.ahead;
  float* widened = tile.widened;
  const int64_t ahead_step = tile.ahead_step;
  Floats totals[Rows][kTileVectors];
  ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
    totals[r][v] = tile.accumulate ? load(output + r * stride + v * kLanes) : Floats{};
  const float *inputs = tile.inputs, *panel = tile.panel, *end = panel + tile.words * kPanel;
  for (int run = 0; panel < end; inputs += kTileRows * kRun, ++run) {
    if (run < Rows)
      ICL_UNROLL for (int at = 0; at < kPanel; at += 16) __builtin_prefetch(output + run * stride + at, 1);
#pragma GCC unroll 1
    for (int i = 0; i < kRun; i += kGroup * kInputsPerWord) {
      ICL_UNROLL for (int at = 0; at < kGroup * kPanel; at += kAheadEvery, ahead += ahead_step)
        __builtin_prefetch(ahead, 0, 2);
      // The panel and the inputs are in the L2 cache, and Intel's cores do not fetch them soon enough.
      ICL_UNROLL for (int at = 0; at < kGroup * kInputsPerWord * kTileRows; at += 16)
        __builtin_prefetch(inputs + (kRun + i) * kTileRows + at);
      ICL_UNROLL for (int word = 0; word < kGroup; ++word, panel += kPanel) {
        if constexpr (kFetchesPanel)
          ICL_UNROLL for (int line = ceil_div(word * kPanel, 16); line * 16 < (word + 1) * kPanel; ++line)
            __builtin_prefetch(panel + kNear + line * 16 - word * kPanel);
        multiply_word<P>(totals, inputs + i + word * kInputsPerWord, panel, widened);
        if constexpr (P == Product::kKept) widened += 2 * kPanel;
      }
    }
  }
  ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
    store(output + r * stride + v * kLanes, totals[r][v]);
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
