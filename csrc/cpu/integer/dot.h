// The dot products of each instruction set. A 32-bit word holds four 8-bit values or two 16-bit ones, and each lane
// of the total gains the dot product of its own two words.
#pragma once

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#include "../simd.h"
#include "kernels.h"

namespace icl::cpu::integer {
namespace {

#ifdef __AVX2__
// x86 multiplies an unsigned byte by a signed one, so a weight is stored with 128 added.
constexpr uint32_t kWeightOffsets = 0x80808080;
constexpr bool kHasFastInt8 = true, kHasFastInt16 = true;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr uint32_t kWeightOffsets = 0;
constexpr bool kHasFastInt8 = true, kHasFastInt16 = false;
#else
constexpr uint32_t kWeightOffsets = 0;
constexpr bool kHasFastInt8 = false, kHasFastInt16 = false;
#endif

// Without VNNI, x86 adds two products in 16 bits, and saturates. 255 * (a + b) fits only while |a + b| <= 128.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kLimitsPairs = true;
#else
constexpr bool kLimitsPairs = false;
#endif

// The signed value number `index` of each word, which has `Bits` bits.
template <int Bits>
ICL_INLINE Ints field(Ints words, int index) {
  return Ints(Words(words) << (32 - Bits - Bits * index)) >> (32 - Bits);
}

// The sums are in assembly, since GCC otherwise copies each total between registers at every step.
template <int Bits>
ICL_INLINE void add_dot(Ints& total, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  if constexpr (Bits == 8) asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
  if constexpr (Bits == 16) asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
#elif defined(__AVXVNNI__)
  if constexpr (Bits == 8) asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(inputs));
  if constexpr (Bits == 16) asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(inputs));
#elif defined(__AVX512F__)
  __m512i w = __m512i(weights), x = __m512i(inputs), ones = _mm512_set1_epi16(1);
  __m512i dots = Bits == 8 ? _mm512_madd_epi16(_mm512_maddubs_epi16(w, x), ones) : _mm512_madd_epi16(w, x);
  asm("vpaddd %1, %0, %0" : "+v"(total) : "v"(dots));
#elif defined(__AVX2__)
  __m256i w = __m256i(weights), x = __m256i(inputs), ones = _mm256_set1_epi16(1);
  __m256i dots = Bits == 8 ? _mm256_madd_epi16(_mm256_maddubs_epi16(w, x), ones) : _mm256_madd_epi16(w, x);
  asm("vpaddd %1, %0, %0" : "+x"(total) : "x"(dots));
#else
#ifdef __ARM_FEATURE_DOTPROD
  if constexpr (Bits == 8) {
    total = Ints(vdotq_s32(int32x4_t(total), int8x16_t(weights), int8x16_t(inputs)));
    return;
  }
#endif
  ICL_UNROLL for (int i = 0; i < 32 / Bits; ++i) total += field<Bits>(weights, i) * field<Bits>(inputs, i);
#endif
}

}  // namespace
}  // namespace icl::cpu::integer
