// One register of AVX2, with FMA and F16C. portable.h documents the interface.
#pragma once

#include <immintrin.h>

#include "core/backends.h"
#include "core/cpu/element.h"
#include "core/cpu/simd/flushing.h"

namespace samebits::cpu {
inline namespace avx2 {

inline constexpr Isa kIsa = Isa::kAvx2;
inline constexpr int kRegLanes = 8;
inline constexpr int kTileRows = 6, kWideTileRows = 2;  // of 16 registers, 12 can accumulate

using Reg = float __attribute__((vector_size(32)));
using RegBits = uint32_t __attribute__((vector_size(32)));

SAMEBITS_INLINE __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
SAMEBITS_INLINE __m128i load_8_bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
SAMEBITS_INLINE void store_16_bytes(void* to, __m128i bytes) { _mm_storeu_si128(static_cast<__m128i*>(to), bytes); }
SAMEBITS_INLINE __m128i low_halves(RegBits words) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words), _mm256_extracti128_si256((__m256i)words, 1));
}

SAMEBITS_INLINE Reg splat_reg(float value) { return _mm256_set1_ps(value); }

SAMEBITS_INLINE Reg load_reg(const float* source) { return _mm256_loadu_ps(source); }
SAMEBITS_INLINE Reg load_reg(const Float16* source) { return _mm256_cvtph_ps(load_16_bytes(source)); }
SAMEBITS_INLINE Reg load_reg(const BFloat16* source) {
  // One byte shuffle of a broadcast load, where a zero-extension and a shift would take two arithmetic slots.
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Reg)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(source)), spread);
}
SAMEBITS_INLINE Reg load_reg(const Float8* source) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  const Halves halves = float8_as_float16((Halves)_mm_cvtepi8_epi16(load_8_bytes(source)));
  return _mm256_cvtph_ps((__m128i)halves) * kFloat8OverFloat16;
}
SAMEBITS_INLINE Reg load_reg(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_8_bytes(source)));
}

SAMEBITS_INLINE void store_reg(float* target, Reg value) { _mm256_storeu_ps(target, with_one_nan<RegBits>(value)); }
SAMEBITS_INLINE void store_reg(Float16* target, Reg value) {
  store_16_bytes(target, _mm256_cvtps_ph(with_one_nan<RegBits>(value), _MM_FROUND_TO_NEAREST_INT));
}
SAMEBITS_INLINE void store_reg(BFloat16* target, Reg value) {
  store_16_bytes(target, low_halves(round_to_bfloat16((RegBits)with_one_nan<RegBits>(value))));
}
SAMEBITS_INLINE void store_reg(Float8* target, Reg value) {
  const __m128i halves = low_halves(round_to_float8<RegBits>(value));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packus_epi16(halves, halves));
}

SAMEBITS_INLINE Reg look_up(const float* table, const uint8_t* codes) {
  uint32_t word;
  std::memcpy(&word, codes, sizeof word);
  const RegBits index = word >> RegBits{0, 4, 8, 12, 16, 20, 24, 28};
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load_reg(table), (__m256i)index),
                          _mm256_permutevar8x32_ps(load_reg(table + 8), (__m256i)index), (__m256)(index << 28));
}

SAMEBITS_INLINE Reg in_register(Reg value) {
  asm("" : "+v"(value));
  return value;
}

SAMEBITS_INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
SAMEBITS_INLINE Reg max(Reg a, Reg b) { return _mm256_max_ps(a, b); }
SAMEBITS_INLINE Reg min(Reg a, Reg b) { return _mm256_min_ps(a, b); }

SAMEBITS_INLINE Reg odd_halves(Reg pairs) { return (Reg)((RegBits)pairs & 0xFFFF0000); }
SAMEBITS_INLINE Reg even_halves(Reg pairs) {
  // On Intel's processors a shift would take the place of a multiply-add, and a shuffle does not.
  const RegBits spread = RegBits{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010000 + 0x0100FFFF;
  return (Reg)_mm256_shuffle_epi8((__m256i)pairs, (__m256i)spread);
}
// Assembly keeps each sum in its own register. With the intrinsic, GCC 12 moves and spills those of a tall tile.
SAMEBITS_INLINE Reg flushing_fma(Reg a, Reg b, Reg c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
SAMEBITS_INLINE Reg flushing_add(Reg a, Reg b) { return a + b; }

template <int kGap>
SAMEBITS_INLINE void pair_lanes(Reg a, Reg b, Reg& near, Reg& far) {
  if constexpr (kGap == 4) {
    near = _mm256_permute2f128_ps(a, b, 0x20);
    far = _mm256_permute2f128_ps(a, b, 0x31);
  } else {
    near = _mm256_shuffle_ps(a, b, kGap == 2 ? 0x44 : 0x88);
    far = _mm256_shuffle_ps(a, b, kGap == 2 ? 0xEE : 0xDD);
  }
}

}  // namespace avx2
}  // namespace samebits::cpu
