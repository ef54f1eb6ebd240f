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
constexpr int64_t kWidenRows = 64;     // from here on it pays to widen a bfloat16 panel once, not once a tile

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
  const float *panel, *next;
  int64_t next_words;
  int64_t piece_stride = 0;  // if not 0, each tile fetches a piece of `next_words`, and they lie so far apart
  int64_t pieces = 0;
};

// AMD's cores read streams a quarter faster through the L2 cache than if they are asked into the L1.
ICL_INLINE bool streams_through_l2() {
#ifdef __AVX2__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// So few rows wait for memory, which gives more to several streams than to one: a tile takes panels that lie far apart.
// Says whether there are few enough rows, and panels enough to keep the threads busy.
template <Product P, int Rows = kTileRows / 2>
bool multiply_streams(const float* x, int64_t rows, Matrix weight, const float* bias, float* y) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_streams<P, Rows - 1>(x, rows, weight, bias, y);
  constexpr int kStreams = kTileRows / Rows >= 4 ? 4 : 2, kNear = 768 / kStreams, kFar = 768;
  constexpr int kPerInputWord = P == Product::kPairs ? 2 : 1, kInputsPerWord = P == Product::kWidened ? 2 : 1;
  int64_t panels = ceil_div(weight.outputs, kPanel), share = ceil_div(panels, kStreams);
  if (rows > Rows || share < 2 * thread_count()) return false;
  int64_t words = round_up(weight.inputs, kDepthStep) / kPerInputWord;
  float* tile = scratch(Scratch::kShared, kTileRows * words);
  const bool through_l2 = streams_through_l2();
#pragma omp parallel
  {
    pack_inputs<P>(x, rows, weight.inputs, words, tile);
#pragma omp for nowait
    for (int64_t item = 0; item < share; ++item) {
      Floats totals[kStreams][Rows][kTileVectors];
      const float* streams[kStreams];
      auto for_totals = [&](auto visit) __attribute__((always_inline)) {
        ICL_UNROLL for (int s = 0; s < kStreams; ++s) ICL_UNROLL for (int r = 0; r < Rows; ++r)
          ICL_UNROLL for (int v = 0; v < kTileVectors; ++v)
            visit(totals[s][r][v], r, (item + s * share) * kPanel + v * kLanes);
      };
      for_totals([&](Floats& total, int, int64_t at) {
        total = bias ? load(bias + at, weight.outputs - at) : Floats{};
      });
      // Past the last panel, a stream reads that one again and stores nothing.
      ICL_UNROLL for (int s = 0; s < kStreams; ++s)
        streams[s] = static_cast<const float*>(weight.data) +
                     min(item + s * share, panels - 1) * (words / kInputsPerWord) * kPanel;
      for (int64_t k = 0; k < words; k += kInputsPerWord) ICL_UNROLL for (int s = 0; s < kStreams; ++s) {
        if (through_l2)
          prefetch(streams[s] + kFar, kPanel);
        else
          ICL_UNROLL for (int at = 0; at < kPanel; at += 16) __builtin_prefetch(streams[s] + kNear + at);
        multiply_word<P>(totals[s], tile + tile_offset(0, k), streams[s], nullptr);
        streams[s] += kPanel;
      }
      for_totals([&](Floats& total, int r, int64_t at) {
        store(y + r * weight.outputs + at, total, weight.outputs - at);
      });
    }
  }
  return true;
}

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
        int64_t fetches = steps * kPanel / kAheadEvery, sharing = stretch.pieces ? 1 : ceil_div(end - begin, kTileRows);
        int64_t ahead_step = min(64, ceil_div(stretch.next_words * sizeof(float), fetches * sharing));
        const char* ahead = reinterpret_cast<const char*>(stretch.next);
        bool keeps = P == Product::kWidened && end - begin >= kWidenRows;
        float* widened = keeps ? scratch(Scratch::kPrivate, length * kPanel) : nullptr;
        for (int64_t row = begin, done = 1; row < end; row += kTileRows, ++done) {
          Tile tile{tiles + row * words + k / kPerInputWord * kTileRows, stretch.panel, steps,
                    y + row * outputs + column, outputs, outputs - column, k > 0 || bias, ahead, ahead_step, widened};
          if (!keeps) {
            multiply_tile<P>(tile, end - row);
          } else if (row == begin) {
            multiply_tile<Product::kKept>(tile, end - row);
          } else {
            tile.panel = widened, tile.words = length, tile.ahead_step = ceil_div(ahead_step, 2);
            multiply_tile<Product::kFloat>(tile, end - row);
          }
          if (!stretch.pieces) ahead += ahead_step * fetches;
          if (done < stretch.pieces) ahead += stretch.piece_stride * sizeof(float);
        }
      }
    }
  }
}

template <Product P>
void multiply_in_place(const float* x, int64_t rows, Matrix weight, const float* bias, float* y) {
  if (multiply_streams<P>(x, rows, weight, bias, y)) return;
  int64_t depth = round_up(weight.inputs, kDepthStep), per_word = weight.bfloat16 ? 2 : 1;
  multiply<P>(x, rows, weight.inputs, depth, weight.outputs, bias, y, [&](int64_t panel, int64_t k, int64_t length) {
    const float* words = static_cast<const float*>(weight.data) + (panel * depth + k) / per_word * kPanel;
    return Stretch{words, words + length / per_word * kPanel, length / per_word * kPanel};
  });
}

void linear(const float* x, int64_t rows, Matrix weight, const float* bias, [[maybe_unused]] bool round_inputs,
            float* y) {
  if (!rows) return;
  if (!weight.bfloat16) return multiply_in_place<Product::kFloat>(x, rows, weight, bias, y);
#ifdef ICL_AMX
  (round_inputs ? amx::linear<1> : amx::linear<3>)(x, rows, weight, bias, y);
#else
#ifdef __AVX512BF16__
  if (round_inputs) return multiply_in_place<Product::kPairs>(x, rows, weight, bias, y);
#endif
  multiply_in_place<Product::kWidened>(x, rows, weight, bias, y);
#endif
}

// Panels of the transposed weight are made as they are needed, so no second layout is held.
void linear_backward(const float* grad_y, int64_t rows, Matrix weight, float* grad_x) {
  if (!rows) return;
  static_assert(kBlockDepth % kOutputStep == 0 && kOutputStep % kPanel == 0 && kOutputStep % kRun == 0);
  int64_t depth = round_up(weight.inputs, kDepthStep), per_word = weight.bfloat16 ? 2 : 1;
  int64_t padded = round_up(weight.outputs, kOutputStep), panel_words = depth / per_word * kPanel;
  auto source = [&](int64_t output, int64_t input) {
    return static_cast<const float*>(weight.data) + output / kPanel * panel_words + input / per_word * kPanel;
  };
  auto transposed = [&](int64_t panel, int64_t first_output, int64_t length) {
    float* made = scratch(Scratch::kPrivate, length * kPanel);
    int64_t first_input = panel * kPanel, inputs = min(kPanel, depth - first_input);
    for (int64_t output = 0; output < length; output += kPanel) {
      const float* from = source(first_output + output, first_input);
      for (int64_t i = 0; i < inputs / per_word * kPanel; i += 16) __builtin_prefetch(from + panel_words + i);
      for (int64_t k = 0; k < kPanel; k += kLanes)
        for (int column = 0; column < kPanel; column += kLanes) {
          Floats square[kLanes] = {};
          if (k < inputs && weight.bfloat16)
            ICL_UNROLL for (int i = 0; i < kLanes; i += 2) {
              Words pair = Words(load(from + (k + i) / 2 * kPanel + column));
              square[i] = Floats(pair << 16), square[i + 1] = Floats(pair & 0xffff0000u);
            }
          else if (k < inputs)
            ICL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + (k + i) * kPanel + column);
          transpose(square);
          ICL_UNROLL for (int i = 0; i < kLanes; ++i) store(made + (output + column + i) * kPanel + k, square[i]);
        }
    }
    bool is_last = first_output + length == padded;
    const float* next = is_last ? source(0, first_input + kPanel) : source(first_output + length, first_input);
    return Stretch{made, next, kPanel / per_word * kPanel, panel_words, min(padded, kBlockDepth) / kPanel};
  };
  multiply<Product::kFloat>(grad_y, rows, weight.outputs, padded, weight.inputs, nullptr, grad_x, transposed);
}

}  // namespace
}  // namespace icl::cpu
