// One cache line of packed codes, which belongs to two outputs, g and g + 8. packing.h has the layout.
//
// rounded_table(values, T) rounds 16 values to T, which are finite or come from T's own infinities and NaNs.
//
// Int4Line(codes).expand(target, table, half, lower) writes the entries that 32 codes name: those of one half of the
// chunk and of one output, in the order of the inputs.
//
// sort_float8_line(sorted, codes) writes the 32 codes of output g and then those of g + 8, in the order of the inputs.
//
// look_up_float8(target, sorted, table) writes the weights of 32 codes, from a table of those of codes 0 to 15. A
// larger code has the mantissa of one of these, and only raises its exponent. Neither may be subnormal or overflow.
#pragma once

#include "core/cpu/simd/vec.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

#if defined(SAMEBITS_ISA_AVX512)

// Pair 4w + t lies in word 4t + w.
inline constexpr RegBits kWordOfPair{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};

// The 16 entries twice, so that a lookup may leave a fifth bit in its index.
struct Table {
  __m512i entries;
};
SAMEBITS_INLINE Table rounded_table(const Vec& values, Float16) {
  return {_mm512_broadcast_i64x4(_mm512_cvtps_ph(values.regs[0], _MM_FROUND_TO_NEAREST_INT))};
}
SAMEBITS_INLINE Table rounded_table(const Vec& values, BFloat16) {
  const RegBits low_halves = RegBits{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7} * 0x40004 + 0x20000;
  return {_mm512_permutexvar_epi16((__m512i)low_halves, (__m512i)round_to_bfloat16((RegBits)values.regs[0]))};
}

class Int4Line {
 public:
  SAMEBITS_INLINE explicit Int4Line(const char* codes)
      : words_((RegBits)_mm512_permutexvar_epi32((__m512i)kWordOfPair, _mm512_loadu_si512(codes))) {}

  SAMEBITS_INLINE void expand(void* target, const Table& table, int half, int lower) const {
    _mm512_storeu_si512(target, _mm512_permutexvar_epi16((__m512i)(words_ >> (8 * half + 4 * lower)), table.entries));
  }

 private:
  RegBits words_;
};

SAMEBITS_INLINE void sort_float8_line(Float8* sorted, const char* codes) {
  const RegBits even_pair = RegBits{0, 8, 1, 9, 2, 10, 3, 11, 0, 8, 1, 9, 2, 10, 3, 11} * 2 +
                            RegBits{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
  const RegBits places = even_pair | (even_pair + 8) << 16;
  _mm512_storeu_si512(sorted, _mm512_permutexvar_epi16((__m512i)places, _mm512_loadu_si512(codes)));
}

SAMEBITS_INLINE void look_up_float8(BFloat16* target, const Float8* sorted, const Table& table) {
  using Halves = uint16_t __attribute__((vector_size(64)));
  const Halves codes = (Halves)_mm512_cvtepi8_epi16(_mm256_loadu_epi8(sorted)), magnitude = codes & 0x7F;
  const Halves index = (Halves)_mm512_min_epu16((__m512i)magnitude, (__m512i)((codes & 7) | 8));
  const Halves entry = (Halves)_mm512_permutexvar_epi16((__m512i)index, table.entries);
  const Halves weight = (entry + ((magnitude - index) << 4)) ^ (codes & 0x8000);
  _mm512_storeu_si512(target, (__m512i)(magnitude == 0x7F ? 0x7FC0 : weight));
}

#elif defined(SAMEBITS_ISA_AVX2)

// The entries' low bytes and their high bytes, in both halves of a register.
struct Table {
  __m256i low, high;
};
// Words `places` of `bytes` hold four low bytes each, and the high bytes lie two words further on.
SAMEBITS_INLINE Table split_table(__m256i bytes, RegBits places) {
  return {_mm256_permutevar8x32_epi32(bytes, (__m256i)places),
          _mm256_permutevar8x32_epi32(bytes, (__m256i)(places + 2))};
}
SAMEBITS_INLINE Table rounded_table(const Vec& values, Float16) {
  const __m256i halves = _mm256_setr_m128i(_mm256_cvtps_ph(values.regs[0], _MM_FROUND_TO_NEAREST_INT),
                                           _mm256_cvtps_ph(values.regs[1], _MM_FROUND_TO_NEAREST_INT));
  const __m128i low_first = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  return split_table(_mm256_shuffle_epi8(halves, _mm256_broadcastsi128_si256(low_first)),
                     RegBits{0, 1, 4, 5, 0, 1, 4, 5});
}
SAMEBITS_INLINE Table rounded_table(const Vec& values, BFloat16) {
  const auto bytes = [&](int i) {  // round_to_bfloat16() without its shifts, which would compete with the shuffles
    const RegBits bits = (RegBits)values.regs[i];
    const RegBits is_odd = (RegBits)_mm256_min_epu32((__m256i)(bits & 0x10000), _mm256_set1_epi32(1));
    const __m128i tops = _mm_setr_epi8(2, 6, 10, 14, 2, 6, 10, 14, 3, 7, 11, 15, 3, 7, 11, 15);
    return _mm256_shuffle_epi8((__m256i)(bits + 0x7FFF + is_odd), _mm256_broadcastsi128_si256(tops));
  };
  return split_table(_mm256_blend_epi32(bytes(0), bytes(1), 0xAA), RegBits{0, 4, 1, 5, 0, 4, 1, 5});
}

// `pick` moves four pairs of bytes to the front of each half of a register, from the 16 bytes of one thread. This does
// it for four threads, and puts their pairs side by side: the first two of each in `first`, and the others in `second`.
SAMEBITS_INLINE void gather_threads(const char* codes, __m256i pick, __m256i& first, __m256i& second) {
  const auto of = [&](int t) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(codes + 16 * t)), pick);
  };
  const __m256i early = _mm256_unpacklo_epi16(of(0), of(1)), late = _mm256_unpacklo_epi16(of(2), of(3));
  first = _mm256_unpacklo_epi32(early, late), second = _mm256_unpackhi_epi32(early, late);
}

class Int4Line {
 public:
  SAMEBITS_INLINE explicit Int4Line(const char* codes) {
    const __m256i pick = _mm256_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 0, 0, 0, 0, 0, 0, 0, 0,  //
                                          4, 6, 12, 14, 5, 7, 13, 15, 0, 0, 0, 0, 0, 0, 0, 0);
    gather_threads(codes, pick, halves_[0], halves_[1]);
  }

  SAMEBITS_INLINE void expand(void* target, const Table& table, int half, int lower) const {
    const __m256i index = (__m256i)((RegBits)halves_[half] >> 4 * lower & 0x0F0F0F0F);
    const __m256i low = _mm256_shuffle_epi8(table.low, index), high = _mm256_shuffle_epi8(table.high, index);
    _mm256_storeu_si256(static_cast<__m256i*>(target), _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256(static_cast<__m256i*>(target) + 1, _mm256_unpackhi_epi8(low, high));
  }

 private:
  __m256i halves_[2];  // each has the bytes of words 0, 2, 1 and 3, as the unpacking needs
};

SAMEBITS_INLINE void sort_float8_line(Float8* sorted, const char* codes) {
  const __m256i pick = _mm256_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 0, 0, 0, 0, 0, 0, 0, 0,  //
                                        8, 9, 12, 13, 10, 11, 14, 15, 0, 0, 0, 0, 0, 0, 0, 0);
  __m256i upper, lower;
  gather_threads(codes, pick, upper, lower);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(sorted), upper);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(sorted) + 1, lower);
}

SAMEBITS_INLINE void look_up_float8(BFloat16* target, const Float8* sorted, const Table& table) {
  using Bytes = uint8_t __attribute__((vector_size(32)));
  using Halves = uint16_t __attribute__((vector_size(32)));
  const Bytes codes =
      (Bytes)_mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(sorted)), 0xD8);
  const Bytes magnitude = codes & 0x7F, is_nan = (Bytes)(magnitude == 0x7F);
  const __m256i index = _mm256_min_epu8((__m256i)magnitude, (__m256i)((codes & 7) | 8));
  const __m256i low = (__m256i)((Bytes)_mm256_shuffle_epi8(table.low, index) | is_nan);
  const __m256i high = (__m256i)(((Bytes)_mm256_shuffle_epi8(table.high, index) ^ (codes & 0x80)) | is_nan);
  const __m256i raise = (__m256i)((magnitude - (Bytes)index) & ~is_nan), zero = _mm256_setzero_si256();
  const Halves weights[] = {(Halves)_mm256_unpacklo_epi8(low, high) + ((Halves)_mm256_unpacklo_epi8(raise, zero) << 4),
                            (Halves)_mm256_unpackhi_epi8(low, high) + ((Halves)_mm256_unpackhi_epi8(raise, zero) << 4)};
  SAMEBITS_UNROLL for (int i = 0; i < 2; ++i)
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(target) + i, (__m256i)weights[i]);
}

#else

SAMEBITS_INLINE int word_of_pair(int pair) { return pair % 4 * 4 + pair / 4; }

struct Table {
  uint16_t entries[kVec];
};
template <class T>
Table rounded_table(const Vec& values, T) {
  Table table;
  for (int i = 0; i < kVec; ++i) table.entries[i] = narrow<T>(values.regs[i / kRegLanes][i % kRegLanes]).bits;
  return table;
}

class Int4Line {
 public:
  explicit Int4Line(const char* codes) : codes_(codes) {}

  template <class T>
  void expand(T* target, const Table& table, int half, int lower) const {
    for (int i = 0; i < 2 * kVec; ++i) {
      target[i].bits = table.entries[codes_[4 * word_of_pair(i / 2) + 2 * (i % 2) + half] >> 4 * lower & 15];
    }
  }

 private:
  const char* codes_;
};

inline void sort_float8_line(Float8* sorted, const char* codes) {
  for (int i = 0; i < 2 * kVec; ++i) std::memcpy(sorted + 2 * i, codes + 4 * word_of_pair(i % kVec) + i / kVec * 2, 2);
}

inline void look_up_float8(BFloat16* target, const Float8* sorted, const Table& table) {
  for (int i = 0; i < 2 * kVec; ++i) {
    const int code = sorted[i].bits, magnitude = code & 0x7F, index = lesser(magnitude, (code & 7) | 8);
    target[i].bits =
        magnitude == 0x7F ? 0x7FC0 : (table.entries[index] + ((magnitude - index) << 4)) ^ (code & 0x80) << 8;
  }
}

#endif

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
