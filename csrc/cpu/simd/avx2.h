// Vec on AVX2, FMA and F16C: two registers. portable.h documents the interface.
#pragma once

#include <immintrin.h>

#include "cpu/element.h"
#include "params/backends.h"

namespace samebits::cpu {
inline namespace avx2 {

inline constexpr Isa kIsa = Isa::kAvx2;

struct Vec {
  __m256 low, high;
};

SAMEBITS_INLINE __m128i load_bytes(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
SAMEBITS_INLINE void store_bytes(void* target, __m128i bytes) {
  _mm_storeu_si128(static_cast<__m128i*>(target), bytes);
}

SAMEBITS_INLINE Vec splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }

SAMEBITS_INLINE Vec load(const float* source) { return {_mm256_loadu_ps(source), _mm256_loadu_ps(source + 8)}; }
SAMEBITS_INLINE Vec load(const Float16* source) {
  return {_mm256_cvtph_ps(load_bytes(source)), _mm256_cvtph_ps(load_bytes(source + 8))};
}
SAMEBITS_INLINE Vec load(const BFloat16* source) {
  // One byte shuffle of a broadcast load, where a zero-extension and a shift would take two arithmetic slots.
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  const auto eight = [&](const BFloat16* from) {
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bytes(from)), spread));
  };
  return {eight(source), eight(source + 8)};
}
SAMEBITS_INLINE Vec load(const Float8* source) {
  // Moved up 7 bits, an e4m3 magnitude is the float16 that is 256 times smaller.
  const __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(source)), 7);
  const __m256i magnitude = _mm256_set1_epi16(0x7F << 7);
  const __m256i nan = _mm256_cmpeq_epi16(_mm256_and_si256(wide, magnitude), magnitude);
  const __m256i half = _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), wide), nan);
  const __m256 scale = _mm256_set1_ps(256.0f);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(half)) * scale,
          _mm256_cvtph_ps(_mm256_extracti128_si256(half, 1)) * scale};
}

SAMEBITS_INLINE __m256 with_one_nan(__m256 value) {
  return _mm256_blendv_ps(value, _mm256_set1_ps(float_of(kNanBits)), _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}
SAMEBITS_INLINE void spill(float* target, const Vec& value) {
  _mm256_storeu_ps(target, value.low);
  _mm256_storeu_ps(target + 8, value.high);
}
SAMEBITS_INLINE void store(float* target, const Vec& value) {
  spill(target, {with_one_nan(value.low), with_one_nan(value.high)});
}
SAMEBITS_INLINE void store(Float16* target, const Vec& value) {
  store_bytes(target, _mm256_cvtps_ph(with_one_nan(value.low), _MM_FROUND_TO_NEAREST_INT));
  store_bytes(target + 8, _mm256_cvtps_ph(with_one_nan(value.high), _MM_FROUND_TO_NEAREST_INT));
}
SAMEBITS_INLINE void store(BFloat16* target, const Vec& value) {
  const auto eight = [](__m256 floats) {
    const __m256i bits = _mm256_castps_si256(with_one_nan(floats));
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
  };
  store_bytes(target, eight(value.low));
  store_bytes(target + 8, eight(value.high));
}

SAMEBITS_INLINE Vec operator+(const Vec& a, const Vec& b) { return {a.low + b.low, a.high + b.high}; }
SAMEBITS_INLINE Vec operator-(const Vec& a, const Vec& b) { return {a.low - b.low, a.high - b.high}; }
SAMEBITS_INLINE Vec operator*(const Vec& a, const Vec& b) { return {a.low * b.low, a.high * b.high}; }
SAMEBITS_INLINE Vec operator/(const Vec& a, const Vec& b) { return {a.low / b.low, a.high / b.high}; }
SAMEBITS_INLINE Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
SAMEBITS_INLINE Vec if_less(const Vec& a, const Vec& b, const Vec& yes, const Vec& no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
SAMEBITS_INLINE Vec low_bits_as_exponent(const Vec& a) {
  const auto eight = [](__m256 x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)); };
  return {eight(a.low), eight(a.high)};
}

SAMEBITS_INLINE float sum(const Vec& a) {
  const __m256 eight = a.low + a.high;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}
SAMEBITS_INLINE void sum4(const Vec (&a)[4], float (&sums)[4]) {
  // Four partial sums of x in the low half, and four of y in the high half.
  const auto fours = [](const Vec& x, const Vec& y) {
    const __m256 x8 = x.low + x.high, y8 = y.low + y.high;
    return _mm256_blend_ps(x8, y8, 0xF0) + _mm256_permute2f128_ps(x8, y8, 0x21);
  };
  const __m256 even = fours(a[0], a[2]), odd = fours(a[1], a[3]);
  const __m256 twos = _mm256_shuffle_ps(even, odd, 0x44) + _mm256_shuffle_ps(even, odd, 0xEE);
  _mm_storeu_ps(sums, _mm_hadd_ps(_mm256_castps256_ps128(twos), _mm256_extractf128_ps(twos, 1)));
}

}  // namespace avx2
}  // namespace samebits::cpu
