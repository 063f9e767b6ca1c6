// From int4 codes to their bfloat16 weights as floats, through a table for each group. For AVX2 and AVX-512.
//
// A word of a line holds one pair of each half of the chunk, so it feeds one partial sum of each of two outputs. Words
// stay in their lanes, and transposed() moves a Vec from the order of the pairs to that of the words, or back.
//
// GroupTables::set(scales, zero_points) takes a fragment's 16 groups. tables[place] is one group's table, if the size
// of its scale is from kLeastScale to kLargestScale, and its zero point is a code.
//
// look_up_pairs(table, load_words(codes), lower, half) takes the pairs of one output and half. weights_of(pairs, step)
// is their odd weights in step 0, and then their even ones. A zero may have either sign, which no result shows.
#pragma once

#include "core/cpu/simd/vec.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr float kLeastScale = 0x1p-120f, kLargestScale = 0x1p100f;

#if defined(SAMEBITS_ISA_AVX512)

SAMEBITS_INLINE Vec transposed(const Vec& a) {
  const RegBits places{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return {_mm512_permutexvar_ps((__m512i)places, a.regs[0])};
}

class GroupTables {
 public:
  SAMEBITS_INLINE void set(const Vec& scales, const Vec& zero_points) {
    spill(zero_points_, zero_points);
    spill(raised_, scales * splat(0x1p16f + 1));
    spill(offsets_, scales * splat(-0x1p16f));
  }

  // Beside 2^16 times itself, a value is rounded to 8 bits. Every other operation here is exact.
  SAMEBITS_INLINE Reg operator[](int place) const {
    const Reg steps = lane_numbers().regs[0] - zero_points_[place];
    return fma(steps, splat_reg(offsets_[place]), steps * raised_[place]);
  }

 private:
  alignas(64) float zero_points_[kVec], raised_[kVec], offsets_[kVec];
};

SAMEBITS_INLINE RegBits load_words(const char* codes) { return (RegBits)_mm512_loadu_si512(codes); }

// The table, and words whose two halves each begin with a code.
struct Pairs {
  Reg table;
  RegBits codes;
};
SAMEBITS_INLINE Pairs look_up_pairs(Reg table, RegBits words, int lower, int half) {
  return {table, words >> (8 * half + 4 * lower)};
}
SAMEBITS_INLINE Reg weights_of(const Pairs& pairs, int step) {
  return _mm512_permutexvar_ps((__m512i)(step == 0 ? pairs.codes >> 16 : pairs.codes), pairs.table);
}

#else

SAMEBITS_INLINE Vec transposed(const Vec& a) {
  Reg near, far;
  pair_lanes<2>(a.regs[0], a.regs[1], near, far);
  const RegBits places{0, 4, 2, 6, 1, 5, 3, 7};
  return {_mm256_permutevar8x32_ps(near, (__m256i)places), _mm256_permutevar8x32_ps(far, (__m256i)places)};
}

// A scale times -15 to 15, rounded, for each sign and low byte of the scale. The rest of its exponent only adds to
// the high bytes. Those are stored as distances below a ceiling, so that one saturating subtraction also makes the
// zero.
struct alignas(64) Multiples {
  static constexpr uint32_t kHeadroom =
      0x83;  // of the ceiling over the scale's high byte: a sign, and the most carries

  Multiples() {
    constexpr int kHighByte = 0x3F;
    for (int kind = 0; kind < 512; ++kind) {
      const float scale = float_of((kind & 256u) << 23 | kHighByte << 24 | (kind & 255) << 16);
      for (int i = 0; i < 31; ++i) {
        const int bits = narrow<BFloat16>(static_cast<float>(i - 15) * scale).bits;
        bytes[kind * 64 + i] = bits & 255;
        bytes[kind * 64 + 32 + i] = i == 15 ? 255 : kHighByte + kHeadroom - (bits >> 8);
      }
    }
  }

  uint8_t bytes[512 * 64];
};

// The entries' low bytes and their high bytes, in both halves of a register.
struct ByteTable {
  __m256i low, high;
};

class GroupTables {
 public:
  SAMEBITS_INLINE void set(const Vec& scales, const Vec& zero_points) {
    static const Multiples multiples;
    multiples_ = multiples.bytes;
    SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) {
      const RegBits bits = (RegBits)scales.regs[i], zero = (RegBits)_mm256_cvttps_epi32(zero_points.regs[i]);
      const RegBits starts = (bits >> 17 & 0x4000) + (bits >> 10 & 0x3FC0) + 15 - zero;
      const RegBits top_byte = RegBits{3, 7, 11, 15, 3, 7, 11, 15} * 0x01010101;
      const RegBits ceilings =
          (RegBits)_mm256_shuffle_epi8((__m256i)((bits & ~kSignBit) + (Multiples::kHeadroom << 24)), (__m256i)top_byte);
      spill(reinterpret_cast<float*>(starts_) + i * kRegLanes, (Reg)starts);
      spill(reinterpret_cast<float*>(ceilings_) + i * kRegLanes, (Reg)ceilings);
    }
  }

  SAMEBITS_INLINE ByteTable operator[](int place) const {
    const auto at = [&](int byte) {
      return _mm256_broadcastsi128_si256(load_16_bytes(multiples_ + starts_[place] + byte));
    };
    return {at(0), _mm256_subs_epu8(_mm256_set1_epi32(ceilings_[place]), at(32))};
  }

 private:
  alignas(64) uint32_t starts_[kVec], ceilings_[kVec];
  const uint8_t* multiples_;
};

// Of each four words, the bytes of the chunk's first half, and then those of its second.
SAMEBITS_INLINE RegBits load_words(const char* codes) {
  const __m256i by_half = _mm256_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15,  //
                                           0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  return (RegBits)_mm256_shuffle_epi8(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)), by_half);
}

using Pairs = RegBits;  // of bfloat16 weights

SAMEBITS_INLINE Pairs look_up_pairs(const ByteTable& table, RegBits words, int lower, int half) {
  const __m256i index = (__m256i)(words >> 4 * lower & 0x0F0F0F0F);
  const __m256i low = _mm256_shuffle_epi8(table.low, index), high = _mm256_shuffle_epi8(table.high, index);
  return (Pairs)(half == 0 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high));
}
SAMEBITS_INLINE Reg weights_of(Pairs pairs, int step) { return (Reg)(step == 0 ? pairs & 0xFFFF0000 : pairs << 16); }

#endif

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
