// Rounding a block of floats to integers that share one scale.
#pragma once

#include "multiply.h"

namespace icl::cpu::integer {
namespace {

// The bits of |x|. They order as the magnitudes do, with NaN above all, so a NaN reaches the block's scale.
ICL_INLINE Ints magnitude(Floats x) { return Ints(x) & 0x7fffffff; }
ICL_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// Each lane takes the lane whose number differs from its own in the bit `Bit`.
template <int Bit, class Vector, int... Lane>
ICL_INLINE Vector partners(Vector x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Bit)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Bit)...});
#endif
}

// Every lane becomes `combine` of all the lanes.
template <int Bit = 1, class Combine>
ICL_INLINE Ints across(Ints x, Combine combine) {
  if constexpr (Bit < kLanes) return across<2 * Bit>(combine(x, partners<Bit>(x, kEachLane)), combine);
  return x;
}

ICL_INLINE Ints highest(Ints x) {
  return across(x, [](Ints a, Ints b) { return larger(a, b); });
}

// The step that takes each lane's largest magnitude to the integer `most`.
struct Step {
  Floats scale, inverse;

  ICL_INLINE Step(Ints peak, float most) : scale(Floats(peak) * (1 / most)) {
    inverse = Floats(peak) > 1e-34f ? most / Floats(peak) : Floats{};  // a block of zeros has no inverse
  }

  // The nearest integer is in the low 22 bits.
  ICL_INLINE Words round(Floats x) const { return Words(x * inverse + 12582912.f); }
};

// ---- 8 bits. A block is first rotated, which spreads an outlier over all its values. The weights are rotated alike,
// so the dot product is the same. The rotation is a fixed pattern of signs, and then a Hadamard matrix.

constexpr int kLongBlock = 4 * kBlockWords, kShortBlock = 64;
constexpr float kMostInt8 = 127;
constexpr float kShrink = 1.f / 16;  // with it, the rotation of a long block keeps lengths

// The Rudin-Shapiro signs. The Hadamard matrix alone would gather a constant offset into one outlier.
struct alignas(64) Signs {
  float values[kLongBlock] = {};
  constexpr Signs() {
    for (int i = 0; i < kLongBlock; ++i) values[i] = __builtin_parity(i & i >> 1) ? -kShrink : kShrink;
  }
};
constexpr Signs kSigns;

// A row, padded to whole short blocks, is cut into blocks of 256, and what is left into 128 and 64.
struct Blocks {
  int64_t depth, whole, count;

  explicit Blocks(int64_t inputs) : depth(round_up(inputs, kShortBlock)), whole(depth / kLongBlock) {
    count = whole + __builtin_popcount(depth % kLongBlock);
  }
  int64_t start(int64_t block) const {
    return block >= count ? depth : block <= whole ? block * kLongBlock : depth - kShortBlock;
  }
  int64_t holding(int64_t input) const { return input >= start(count - 1) ? count - 1 : input / kLongBlock; }
  int64_t length(int64_t block) const { return start(block + 1) - start(block); }

  // Calls body(std::integral_constant) with a block's length.
  template <class Body>
  ICL_INLINE void with_length(int64_t block, Body body) const {
    if (block < whole) return body(std::integral_constant<int, kLongBlock>{});
    if (length(block) == kShortBlock) return body(std::integral_constant<int, kShortBlock>{});
    body(std::integral_constant<int, 2 * kShortBlock>{});
  }
};

template <int Bit = 1>
ICL_INLINE Floats hadamard_of_lanes(Floats x) {
  if constexpr (Bit < kLanes) {
    Floats signs = (lane_numbers() & Bit) ? splat(-1) : splat(1);
    return hadamard_of_lanes<2 * Bit>(partners<Bit>(x, kEachLane) + x * signs);
  }
  return x;
}

template <int Count>
ICL_INLINE void hadamard(Floats* x) {
  if constexpr (Count == 1) {
    *x = hadamard_of_lanes(*x);
  } else {
    hadamard<Count / 2>(x), hadamard<Count / 2>(x + Count / 2);
    ICL_UNROLL for (int i = 0; i < Count / 2; ++i) {
      Floats low = x[i], high = x[i + Count / 2];
      x[i] = low + high, x[i + Count / 2] = low - high;
    }
  }
}

// Rotates and rounds a block of which `count` values exist, and returns its scale.
// Word i holds the values i, i + Length / 4, i + Length / 2 and i + 3 Length / 4.
template <int Length, bool LimitsPairs>
ICL_INLINE float round_int8(const float* from, int64_t count, Ints* words) {
  constexpr int kCount = Length / kLanes, kQuarter = kCount / 4;
  float padded[Length];
  if (count < Length) {
    memset(padded, 0, sizeof padded);
    from = static_cast<const float*>(memcpy(padded, from, count * sizeof(float)));
  }
  Floats x[kCount];
  ICL_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load(from + i * kLanes) * load(kSigns.values + i * kLanes);
  hadamard<kCount>(x);
  Ints peaks[2] = {};
  ICL_UNROLL for (int i = 0; i < kQuarter; ++i) ICL_UNROLL for (int half = 0; half < 2; ++half) {
    Floats first = x[i + 2 * half * kQuarter], second = x[i + (2 * half + 1) * kQuarter];
    Ints peak = larger(magnitude(first), magnitude(second));
    peaks[half] = larger(peaks[half], LimitsPairs ? larger(peak, magnitude(first + second)) : peak);
  }
  Step step(highest(larger(peaks[0], peaks[1])), kMostInt8);
  ICL_UNROLL for (int i = 0; i < kQuarter; ++i) {
    Words word{};
    ICL_UNROLL for (int byte = 0; byte < 4; ++byte) word |= (step.round(x[i + byte * kQuarter]) & 0xff) << 8 * byte;
    words[i] = Ints(word);
  }
  return step.scale[0];
}

// Applies the transpose of the rotation to a block, of which `count` values are kept.
template <int Length>
void rotate_back(const float* from, int64_t count, float* to) {
  Floats x[Length / kLanes];
  memcpy(x, from, sizeof x);
  hadamard<Length / kLanes>(x);
  for_vectors(min(count, Length), [&](int64_t i, int64_t n) {
    store(to + i, x[i / kLanes] * load(kSigns.values + i), n);
  });
}

// ---- 16 bits, in blocks of 128. A block is scaled to a length below the root of 2^31, so no dot product overflows.

constexpr int kInt16Block = 2 * kBlockWords;

// The size of each lane's values so far.
struct Size {
  Ints peak{};
  Floats squares{};

  ICL_INLINE void add(Floats x) { peak = larger(peak, magnitude(x)), squares += x * x; }

  ICL_INLINE Size of_all_lanes() const { return {highest(peak), splat(sum(squares))}; }

  ICL_INLINE Step step() const {
    constexpr float kMostValue = 32767, kMostLength = 46000;
    constexpr float kLongest = 11.32f;  // a block's length is at most the root of 128 times its peak
    Floats length, most = Floats(peak);
    ICL_UNROLL for (int lane = 0; lane < kLanes; ++lane) length[lane] = sqrtf(squares[lane]);
    length = (most > 1e-15f) & (most < 1e17f) ? length : most * kLongest;  // else the squares leave float32
    return Step(larger(peak, magnitude(length * (kMostValue / kMostLength))), kMostValue);
  }
};

ICL_INLINE Ints paired(Words low, Words high) { return Ints((low & 0xffff) | high << 16); }

// Rounds each lane as a block of its own, and returns their scales. Word i holds the values i and i + `count`.
ICL_INLINE Floats round_lanes_int16(const Floats* x, int64_t count, Ints* words, int64_t stride) {
  Size low, high;
  for (int64_t i = 0; i < count; ++i) low.add(x[i]), high.add(x[i + count]);
  Step step = Size{larger(low.peak, high.peak), low.squares + high.squares}.step();
  for (int64_t i = 0; i < count; ++i) words[i * stride] = paired(step.round(x[i]), step.round(x[i + count]));
  return step.scale;
}

}  // namespace
}  // namespace icl::cpu::integer
