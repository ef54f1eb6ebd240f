// Vectors as wide as the instruction set allows, through the compiler's vector extensions.
#pragma once

#include <math.h>
#include <string.h>

#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#include "kernels.h"

#define ICL_INLINE inline __attribute__((always_inline))
#define ICL_UNROLL _Pragma("GCC unroll 16")

namespace icl::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));

ICL_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
ICL_INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ICL_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

ICL_INLINE int thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

ICL_INLINE int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

ICL_INLINE Floats splat(float value) { return value - Floats{}; }
ICL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// a * b + c, rounded in the same way wherever it is used. A compiler may fuse the operators in one loop and not in another.
ICL_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

ICL_INLINE Ints lane_numbers() {
  Ints numbers{};
  ICL_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Reads `count` floats, at most a vector. The other lanes are zero.
ICL_INLINE Floats load(const float* from, int64_t count = kLanes) {
  Floats v{};
  if (count >= kLanes) {
    memcpy(&v, from, sizeof v);
    return v;
  }
  Floats part{};
  for (int i = 0; i < count; ++i) part[i] = from[i];
  return part;
}

ICL_INLINE void store(float* to, Floats v, int64_t count = kLanes) {
  if (count >= kLanes) {
    memcpy(to, &v, sizeof v);
    return;
  }
  Floats part = v;
  for (int i = 0; i < count; ++i) to[i] = part[i];
}

// Calls body(offset, count) over a length. Whole vectors get a constant count, so their loads have no branch.
template <class Body>
ICL_INLINE void for_vectors(int64_t length, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, kLanes);
  if (i < length) body(i, length - i);
}

ICL_INLINE float sum(Floats v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#elif defined(__AVX2__)
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
#else
  return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}

// The lanes of `a` and `b` in turn, from lane `From` of each. GCC has clang's builtin only from version 12.
template <int From, int... Lane>
ICL_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (From + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(From + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}
constexpr std::make_integer_sequence<int, kLanes> kEachLane;
ICL_INLINE Floats low_halves(Floats a, Floats b) { return interleave<0>(a, b, kEachLane); }
ICL_INLINE Floats high_halves(Floats a, Floats b) { return interleave<kLanes / 2>(a, b, kEachLane); }

ICL_INLINE void transpose(Floats (&square)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 mixes two vectors in one instruction only within their halves.
  Floats pairs[kLanes], fours[kLanes];
  ICL_UNROLL for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  ICL_UNROLL for (int i = 0; i < kLanes; i += 2) {
    int from = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  ICL_UNROLL for (int i = 0; i < 4; ++i) {
    square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
#else
  ICL_UNROLL for (int done = 1; done < kLanes; done *= 2) {
    Floats mixed[kLanes];
    ICL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = low_halves(square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = high_halves(square[i], square[i + kLanes / 2]);
    }
    ICL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
#endif
}

ICL_INLINE float highest(Floats v) {
  ICL_UNROLL for (int done = 1; done < kLanes; done *= 2) v = larger(low_halves(v, v), high_halves(v, v));
  return v[0];
}

// Fetches floats towards the core, without waiting for them.
ICL_INLINE void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

ICL_INLINE float dot(const float* a, const float* b, int64_t length) {
  Floats total{};
  for_vectors(length, [&](int64_t i, int64_t n) { total += load(a + i, n) * load(b + i, n); });
  return sum(total);
}

constexpr float kRounder = 12582912.f;  // adding it leaves a small number's nearest whole one in the lowest bits

// e^x as 2^n e^r with |r| <= ln(2) / 2. Exactly 0 far below zero, which keeps subnormals out of later products.
ICL_INLINE Floats exp(Floats input) {
  constexpr float kFloor = -60.f, kCeiling = 80.f;
  Floats x = input < kFloor ? splat(kFloor) : input;
  x = x > kCeiling ? splat(kCeiling) : x;
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Floats series = splat(1.f / 5040);
  series = series * r + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  Floats power = Floats((Words(shifted) + 127) << 23);
  return input < kFloor ? Floats{} : series * power;
}

// The nearest whole number. Without AVX, a number beyond 2^22 is left as it is.
ICL_INLINE Floats rounded(Floats x) {
#if defined(__AVX512F__)
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return (x < 4194304.f) & (x > -4194304.f) ? (x + kRounder) - kRounder : x;
#endif
}

// 2^(x - whole), for a whole number that x rounds to or lies below. Only its exponent depends on `whole`.
// It is exactly 0 far below 1, as `exp` is.
ICL_INLINE Floats power_of_two(Floats x, Floats whole) {
  Floats nearest = rounded(x), rest = x - nearest, exponent = nearest - whole, series = splat(1.53533619e-4f);
  constexpr float kTerms[] = {1.33988744e-3f, 9.61843736e-3f, 5.55033247e-2f, 0.240226479f, 0.693147203f, 1.f};
  ICL_UNROLL for (float term : kTerms) series = fused(series, rest, splat(term));
  return exponent < -87.f ? Floats{} : series * Floats((Words(exponent + kRounder) + 127) << 23);
}

ICL_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
ICL_INLINE Floats tanh(Floats x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// Below this many floats, a second thread costs more than it saves.
constexpr int64_t kParallelFloats = 16384;

}  // namespace
}  // namespace icl::cpu
