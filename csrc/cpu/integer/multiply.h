// The integer matrix product. Both operands are cut into blocks along the axis that is summed, each with a scale of
// its own. A block is summed exactly in 32 bits, and the blocks are added in order, in float32. So an output's bits do
// not depend on the other rows or on the number of threads.
#pragma once

#include <atomic>

#include "dot.h"

namespace icl::cpu::integer {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectors = 4, kRows = 6;  // a tile: 24 of the 32 registers
#else
constexpr int kVectors = 2, kRows = kLimitsPairs ? 5 : 6;  // of 16 registers, some of which the products need
#endif
constexpr int kWidth = kVectors * kLanes;  // the outputs of a panel
constexpr int kBlockWords = 64;            // at most, so that a block of a panel stays in the L1 cache
constexpr int64_t kMostRows = 300;         // that share a pass over a panel: their totals stay in the L2 cache

// One block of the rows of one tile.
struct alignas(64) InputBlock {
  int32_t words[kRows][kBlockWords];
  float scales[kRows];
  int32_t starts[kRows];  // of the sums: they cancel kWeightOffsets
};

// The rounded left operand, [blocks][tiles], in scratch memory.
struct Inputs {
  int64_t rows, blocks, tiles;
  InputBlock* data;

  Inputs(int64_t rows, int64_t blocks) : rows(rows), blocks(blocks), tiles(ceil_div(rows, kRows)) {
    size_t floats = blocks * tiles * sizeof(InputBlock) / sizeof(float);
    data = reinterpret_cast<InputBlock*>(scratch(Scratch::kShared, floats));
  }
  InputBlock& holding(int64_t row, int64_t block) const { return data[block * tiles + row / kRows]; }
};

// One block of one panel: `words` times kVectors vectors, and then kVectors vectors of scales.
struct WeightBlock {
  const Ints* data;
  int64_t words;

  int64_t bytes() const { return (words + 1) * kVectors * sizeof(Ints); }
};
typedef Ints WeightBuffer[kBlockWords + 1][kVectors];

typedef Floats TileTotals[kRows][kVectors];

// With `Streams`, no other tile has brought the weights to the cache, so those ahead are fetched meanwhile.
template <int Bits, int Rows, bool Streams>
__attribute__((noinline)) void multiply_rows(const InputBlock& inputs, WeightBlock weights, TileTotals& totals) {
  constexpr int kAhead = 4096 / sizeof(Ints);
  Ints sums[Rows][kVectors];
  ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kVectors; ++v)
    sums[r][v] = Ints{} + (Bits == 8 ? inputs.starts[r] : 0);
  const Ints *from = weights.data, *end = from + weights.words * kVectors;
  const int32_t* word = inputs.words[0];
#pragma GCC unroll 2
  do {
    if constexpr (Streams)
      ICL_UNROLL for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(from + kAhead + at / kLanes, 0, 2);
    Ints columns[kVectors];
    ICL_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = from[v];
    ICL_UNROLL for (int r = 0; r < Rows; ++r) {
      Ints input = Ints{} + word[r * kBlockWords];
      ICL_UNROLL for (int v = 0; v < kVectors; ++v) add_dot<Bits>(sums[r][v], columns[v], input);
    }
    ++word, from += kVectors;
  } while (from < end);
  ICL_UNROLL for (int r = 0; r < Rows; ++r) ICL_UNROLL for (int v = 0; v < kVectors; ++v)
    totals[r][v] += __builtin_convertvector(sums[r][v], Floats) * Floats(end[v]) * inputs.scales[r];
}

template <int Bits, bool Streams, int Rows = kRows>
ICL_INLINE void multiply_tile(const InputBlock& inputs, int64_t rows, WeightBlock weights, TileTotals& totals) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Bits, Streams, Rows - 1>(inputs, rows, weights, totals);
  multiply_rows<Bits, Rows, Streams>(inputs, weights, totals);
}

// Memory that will be read next, in pieces that lie `stride` bytes apart. It is fetched a share at a time.
class Ahead {
 public:
  Ahead(const void* first, int64_t bytes, int64_t pieces = 1, int64_t stride = 0)
      : piece_(static_cast<const char*>(first)), bytes_(bytes), pieces_(pieces), stride_(stride) {}

  int64_t lines() const { return ceil_div(bytes_, 64) * pieces_; }

  ICL_INLINE void fetch(int64_t lines) {
    for (; lines && pieces_; --lines) {
      __builtin_prefetch(piece_ + done_, 0, 2);
      if ((done_ += 64) >= bytes_) done_ = 0, piece_ += stride_, --pieces_;
    }
  }

 private:
  const char* piece_;
  int64_t bytes_, pieces_, stride_, done_ = 0;
};

// Shares items out among threads. A thread takes its own run in order, so that it can fetch the next item's weights,
// and then helps with the others', since cores are seldom equally fast. One Shares serves one `for_items`.
class Shares {
 public:
  template <class Body>
  ICL_INLINE void for_items(int64_t items, Body body) {
    for (int64_t turn = 0; turn < count_; ++turn) {
      int64_t run = (thread_number() + turn) % count_;
      int64_t first = items * run / count_, count = items * (run + 1) / count_ - first;
      std::atomic<int64_t>& taken = runs_[run].taken;
      for (int64_t i; taken.load(std::memory_order_relaxed) < count && (i = taken++) < count;) body(first + i);
    }
  }

 private:
  static constexpr int kMostRuns = 64;
  struct alignas(64) Run {
    std::atomic<int64_t> taken{0};
  } runs_[kMostRuns];
  int64_t count_ = min(thread_count(), kMostRuns);
};

// The tiles [first, end) times one panel.
struct Item {
  int64_t panel, first, end;
};

// The totals of one row and one panel, in each part of the weight.
template <int Parts>
struct RowTotals {
  const Floats* part[Parts];
};

// Called by all threads. The weight has `Parts` times `panels` panels, and a result needs the same panel of each part.
//   fetch(panel, block, buffer) gives a WeightBlock, which it may build in the buffer.
//   ahead(item, part, block) gives what to fetch while that block is multiplied.
//   finish(row, panel, totals) takes a row's RowTotals.
template <int Bits, int Parts, class Fetch, class LookAhead, class Finish>
ICL_INLINE void multiply(const Inputs& inputs, int64_t panels, int64_t least_groups, Shares& shares, Fetch fetch,
                         LookAhead ahead, Finish finish) {
  int64_t groups = max(least_groups, ceil_div(inputs.rows, kMostRows)), group_tiles = ceil_div(inputs.tiles, groups);
  groups = ceil_div(inputs.tiles, group_tiles);
  auto* totals = reinterpret_cast<TileTotals*>(scratch(Scratch::kPrivate, Parts * group_tiles * kRows * kWidth));
  bool streams = Bits == 8 && inputs.tiles <= 4;
  WeightBuffer buffer;
  shares.for_items(groups * panels, [&](int64_t number) __attribute__((always_inline)) {
    int64_t first = number / panels * group_tiles;
    Item item{number % panels, first, min(inputs.tiles, first + group_tiles)};
    for (int part = 0; part < Parts; ++part)
      for (int64_t block = 0; block < inputs.blocks; ++block) {
        WeightBlock weights = fetch(part * panels + item.panel, block, buffer);
        Ahead next = ahead(item, part, block);
        int64_t share = streams ? 0 : ceil_div(next.lines(), item.end - first);
        for (int64_t tile = first; tile < item.end; ++tile) {
          const InputBlock& rounded = inputs.data[block * inputs.tiles + tile];
          TileTotals* own = totals + (tile - first) * Parts;
          int64_t rows = min(kRows, inputs.rows - tile * kRows);
          if (!block)
            for (int r = 0; r < rows; ++r) ICL_UNROLL for (int v = 0; v < kVectors; ++v) own[part][r][v] = Floats{};
          next.fetch(share);
          if (streams && tile == first)
            multiply_tile<Bits, Bits == 8>(rounded, rows, weights, own[part]);
          else
            multiply_tile<Bits, false>(rounded, rows, weights, own[part]);
          if (part < Parts - 1 || block < inputs.blocks - 1) continue;
          for (int r = 0; r < rows; ++r) {
            RowTotals<Parts> finished;
            ICL_UNROLL for (int each = 0; each < Parts; ++each) finished.part[each] = own[each][r];
            finish(tile * kRows + r, item.panel, finished);
          }
        }
      }
  });
}

// Calls body(column, count, vector) for the vectors of a panel, in an array that is `outputs` wide.
template <class Body>
ICL_INLINE void for_columns(int64_t panel, int64_t outputs, Body body) {
  int64_t first = panel * kWidth;
  if (first + kWidth <= outputs)
    ICL_UNROLL for (int v = 0; v < kVectors; ++v) body(first + v * kLanes, kLanes, v);
  else
    for (int v = 0; first + v * kLanes < outputs; ++v) body(first + v * kLanes, outputs - first - v * kLanes, v);
}

}  // namespace
}  // namespace icl::cpu::integer
