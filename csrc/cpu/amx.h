// Products with a bfloat16 weight on Intel's matrix unit, which multiplies bfloat16 and adds in float32.
// A float32 input is the exact sum of three bfloat16 parts, so multiplying all three loses nothing.
#pragma once

#include "tile.h"

namespace icl::cpu {
namespace {
namespace amx {

// A register holds kRows rows of one vector: kDepthStep bfloat16 inputs, or kLanes float32 outputs.
constexpr int64_t kRows = 16, kRowBytes = 64, kWords = kRows * kLanes;
constexpr int64_t kBlockRegisters = 1024;  // of inputs that share a pass over the panels: they stay in the L2 cache
constexpr int64_t kLeastRowTiles = 8;      // in such a block, or reading the weights would take longer than using them
constexpr int64_t kStreamSteps = 8;        // how far ahead a panel is fetched that serves one tile of rows
static_assert(kPanel == 3 * kLanes && kDepthStep == 2 * kLanes);

struct alignas(64) Shapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr Shapes kShapes;

// The size of the fewest equal pieces of `count` that are no larger than `most`.
ICL_INLINE int64_t even_share(int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); }

// GCC does not know that the registers' loads and stores touch memory.
ICL_INLINE void settle_memory() { asm volatile("" ::: "memory"); }

// Lays rows out as [rows / kRows][depth / kDepthStep][Parts] registers. Called by all threads.
template <int Parts>
void split_inputs(const float* x, int64_t rows, int64_t inputs, int64_t steps, float* split) {
#pragma omp for
  for (int64_t row = 0; row < rows; ++row) {
    float* to = split + row / kRows * steps * Parts * kWords + row % kRows * kLanes;
    for (int64_t k = 0; k < steps * kDepthStep; k += kDepthStep) {
      const float* from = x + row * inputs + k;
      Floats low = load(from, inputs - k), high = load(from + kLanes, inputs - k - kLanes);
      ICL_UNROLL for (int part = 1; part < Parts; ++part, to += kWords) {
        Floats low_top = Floats(Words(low) & 0xffff0000u), high_top = Floats(Words(high) & 0xffff0000u);
        store(to, Floats(_mm512_cvtne2ps_pbh(high_top, low_top)));
        low -= low_top, high -= high_top;
      }
      store(to, Floats(_mm512_cvtne2ps_pbh(high, low)));
      to += kWords;
    }
  }
}

// kRows rows times a stretch of one panel.
struct Tile {
  const float *split, *panel;
  int64_t steps;
  const char* ahead;  // memory to prefetch while multiplying, `ahead_lines` cache lines for each part of each step
  int64_t ahead_lines;
};

// output = start + the product. Registers 0 to 2 hold the outputs, 3 to 5 the weights, and 6 the inputs.
template <int Parts>
ICL_INLINE void multiply_rows(Tile tile, const float* start, int64_t start_stride, float* output, int64_t stride) {
  constexpr int64_t kPanelBytes = kPanel * sizeof(float);
  settle_memory();
  _tile_loadd(0, start, start_stride * sizeof(float));
  _tile_loadd(1, start + kLanes, start_stride * sizeof(float));
  _tile_loadd(2, start + 2 * kLanes, start_stride * sizeof(float));
  for (int64_t step = 0; step < tile.steps; ++step, tile.panel += kRows * kPanel) {
    _tile_loadd(3, tile.panel, kPanelBytes);
    _tile_loadd(4, tile.panel + kLanes, kPanelBytes);
    _tile_loadd(5, tile.panel + 2 * kLanes, kPanelBytes);
    ICL_UNROLL for (int part = 0; part < Parts; ++part, tile.split += kWords) {
      _tile_loadd(6, tile.split, kRowBytes);
      _tile_dpbf16ps(0, 6, 3);
      _tile_dpbf16ps(1, 6, 4);
      _tile_dpbf16ps(2, 6, 5);
      for (int64_t line = 0; line < tile.ahead_lines; ++line, tile.ahead += 64) __builtin_prefetch(tile.ahead, 0, 2);
    }
  }
  _tile_stored(0, output, stride * sizeof(float));
  _tile_stored(1, output + kLanes, stride * sizeof(float));
  _tile_stored(2, output + 2 * kLanes, stride * sizeof(float));
  settle_memory();
}

// Adds to `first_row` in every row, or with none to y itself. At an edge of y, through a whole tile.
template <int Parts>
ICL_INLINE void multiply_tile(Tile tile, const float* first_row, float* y, int64_t stride, int64_t rows,
                              int64_t columns) {
  if (rows == kRows && columns == kPanel)
    return multiply_rows<Parts>(tile, first_row ? first_row : y, first_row ? 0 : stride, y, stride);
  alignas(64) float whole[kRows * kPanel];
  size_t bytes = columns * sizeof(float);
  for (int64_t r = 0; r < rows && !first_row; ++r) memcpy(whole + r * kPanel, y + r * stride, bytes);
  multiply_rows<Parts>(tile, first_row ? first_row : whole, first_row ? 0 : kPanel, whole, kPanel);
  for (int64_t r = 0; r < rows; ++r) memcpy(y + r * stride, whole + r * kPanel, bytes);
}

// With one part, the inputs are rounded to bfloat16.
template <int Parts>
void linear(const float* x, int64_t rows, Matrix weight, const float* bias, float* y) {
  int64_t steps = ceil_div(weight.inputs, kDepthStep), outputs = weight.outputs, panels = ceil_div(outputs, kPanel);
  int64_t row_tiles = ceil_div(rows, kRows), most_tiles = kBlockRegisters / Parts;
  int64_t block_steps = even_share(steps, most_tiles / min(row_tiles, kLeastRowTiles));
  int64_t block_rows = kRows * even_share(row_tiles, most_tiles / block_steps), blocks = ceil_div(rows, block_rows);
  int64_t ahead_steps = row_tiles == 1 ? kStreamSteps : steps;  // else the next panel
  int64_t ahead_lines = ceil_div(kRows * kPanel / kLanes, Parts * block_rows / kRows);
  float* split = scratch(Scratch::kShared, row_tiles * steps * Parts * kWords);
#pragma omp parallel
  {
    split_inputs<Parts>(x, rows, weight.inputs, steps, split);
    _tile_loadconfig(&kShapes);
    for (int64_t step = 0; step < steps; step += block_steps) {
#pragma omp for schedule(guided)
      for (int64_t item = 0; item < blocks * panels; ++item) {
        int64_t begin = item / panels * block_rows, end = min(rows, begin + block_rows);
        int64_t column = item % panels * kPanel, columns = min(kPanel, outputs - column);
        const float* panel = static_cast<const float*>(weight.data) + (column * steps + step * kPanel) * kRows;
        const char* ahead = reinterpret_cast<const char*>(panel + ahead_steps * kRows * kPanel);
        Tile tile{nullptr, panel, min(block_steps, steps - step), ahead, ahead_lines};
        alignas(64) float added[kPanel] = {};
        if (bias) memcpy(added, bias + column, columns * sizeof(float));
        for (int64_t row = begin; row < end; row += kRows, tile.ahead += tile.steps * Parts * ahead_lines * 64) {
          tile.split = split + (row / kRows * steps + step) * Parts * kWords;
          multiply_tile<Parts>(tile, step ? nullptr : added, y + row * outputs + column, outputs,
                               min(kRows, end - row), columns);
        }
      }
    }
    _tile_release();
  }
}

}  // namespace amx
}  // namespace
}  // namespace icl::cpu
