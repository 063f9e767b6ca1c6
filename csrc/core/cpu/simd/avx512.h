// One register of AVX-512 (F, BW, DQ and VL). portable.h documents the interface.
#pragma once

// GCC 12 warns about the deliberately undefined registers in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "core/backends.h"
#include "core/cpu/element.h"
#include "core/cpu/simd/flushing.h"

namespace samebits::cpu {
inline namespace avx512 {

inline constexpr Isa kIsa = Isa::kAvx512;
inline constexpr int kRegLanes = 16;
inline constexpr int kTileRows = 8, kWideTileRows = 6;  // of 32 registers, 24 can accumulate

using Reg = float __attribute__((vector_size(64)));
using RegBits = uint32_t __attribute__((vector_size(64)));

SAMEBITS_INLINE Reg splat_reg(float value) { return _mm512_set1_ps(value); }

SAMEBITS_INLINE Reg load_reg(const float* source) { return _mm512_loadu_ps(source); }
SAMEBITS_INLINE Reg load_reg(const Float16* source) { return _mm512_cvtph_ps(_mm256_loadu_epi16(source)); }
SAMEBITS_INLINE Reg load_reg(const BFloat16* source) {
  // One permutation, where a zero-extension and a shift would take two arithmetic slots.
  const RegBits spread = RegBits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  const __m512i packed = _mm512_castsi256_si512(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
  return (Reg)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)spread, packed);
}
SAMEBITS_INLINE Reg load_reg(const Float8* source) {
  using Halves = uint16_t __attribute__((vector_size(32)));
  const Halves halves = float8_as_float16((Halves)_mm256_cvtepi8_epi16(_mm_loadu_epi8(source)));
  return _mm512_cvtph_ps((__m256i)halves) * kFloat8OverFloat16;
}
SAMEBITS_INLINE Reg load_reg(const int8_t* source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(source)));
}

SAMEBITS_INLINE void store_reg(float* target, Reg value) { _mm512_storeu_ps(target, with_one_nan<RegBits>(value)); }
SAMEBITS_INLINE void store_reg(Float16* target, Reg value) {
  _mm256_storeu_epi16(target, _mm512_cvtps_ph(with_one_nan<RegBits>(value), _MM_FROUND_TO_NEAREST_INT));
}
SAMEBITS_INLINE void store_reg(BFloat16* target, Reg value) {
  _mm256_storeu_epi16(target, _mm512_cvtepi32_epi16((__m512i)round_to_bfloat16((RegBits)with_one_nan<RegBits>(value))));
}
SAMEBITS_INLINE void store_reg(Float8* target, Reg value) {
  _mm_storeu_epi8(target, _mm512_cvtepi32_epi8((__m512i)round_to_float8<RegBits>(value)));
}

SAMEBITS_INLINE Reg look_up(const float* table, const uint8_t* codes) {
  const RegBits byte{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7},
      shift{0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4};
  const RegBits index =
      (RegBits)_mm512_shuffle_epi8(_mm512_broadcastq_epi64(_mm_loadu_si64(codes)), (__m512i)byte) >> shift;
  return _mm512_permutexvar_ps((__m512i)index, load_reg(table));
}

SAMEBITS_INLINE Reg in_register(Reg value) {
  asm("" : "+v"(value));
  return value;
}

SAMEBITS_INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm512_fmadd_ps(a, b, c); }
SAMEBITS_INLINE Reg max(Reg a, Reg b) { return _mm512_max_ps(a, b); }
SAMEBITS_INLINE Reg min(Reg a, Reg b) { return _mm512_min_ps(a, b); }

SAMEBITS_INLINE Reg odd_halves(Reg pairs) { return (Reg)((RegBits)pairs & 0xFFFF0000); }
SAMEBITS_INLINE Reg even_halves(Reg pairs) { return (Reg)((RegBits)pairs << 16); }
SAMEBITS_INLINE Reg flushing_fma(Reg a, Reg b, Reg c) {  // in assembly, as in avx2.h
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
SAMEBITS_INLINE Reg flushing_add(Reg a, Reg b) { return a + b; }

// Two flushing_fma(), of the odd halves and then of the even ones, on a processor with AVX512-BF16. It is assembly so
// that the compiler has no licence to use that extension anywhere else.
SAMEBITS_INLINE Reg dot_pairs(Reg a, Reg b, Reg c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

template <int kGap>
SAMEBITS_INLINE void pair_lanes(Reg a, Reg b, Reg& near, Reg& far) {
  constexpr int kNear = kGap == 8 || kGap == 2 ? 0x44 : 0x88, kFar = kGap == 8 || kGap == 2 ? 0xEE : 0xDD;
  near = kGap >= 4 ? _mm512_shuffle_f32x4(a, b, kNear) : _mm512_shuffle_ps(a, b, kNear);
  far = kGap >= 4 ? _mm512_shuffle_f32x4(a, b, kFar) : _mm512_shuffle_ps(a, b, kFar);
}

}  // namespace avx512
}  // namespace samebits::cpu
