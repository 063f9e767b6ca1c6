// Vec: 16 floats, whatever the register width. Each kernel file is compiled once per instruction set, and
// everything that touches a Vec or a Reg lives in that set's inline namespace.
#pragma once

#if defined(SAMEBITS_ISA_AVX512)
#include "core/cpu/simd/avx512.h"
#define SAMEBITS_ISA avx512
#elif defined(SAMEBITS_ISA_AVX2)
#include "core/cpu/simd/avx2.h"
#define SAMEBITS_ISA avx2
#else
#include "core/cpu/simd/portable.h"
#define SAMEBITS_ISA portable
#endif

// For a loop over registers, which must be unrolled for them to stay registers.
#define SAMEBITS_UNROLL _Pragma("GCC unroll 32")

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kVec = 16, kRegs = kVec / kRegLanes;

struct Vec {
  Reg regs[kRegs];
};

// The Vec whose register i is `value`, an expression in i.
#define SAMEBITS_RETURN_VEC(value)                                        \
  Vec result;                                                             \
  SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) result.regs[i] = value; \
  return result

SAMEBITS_INLINE Vec splat(float value) { SAMEBITS_RETURN_VEC(splat_reg(value)); }

template <class T>
SAMEBITS_INLINE Vec load(const T* source) {
  SAMEBITS_RETURN_VEC(load_reg(source + i * kRegLanes));
}
// Rounds like narrow().
template <class T>
SAMEBITS_INLINE void store(T* target, const Vec& value) {
  SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) store_reg(target + i * kRegLanes, value.regs[i]);
}
// For scratch memory, where any NaN will do.
SAMEBITS_INLINE void spill(float* target, Reg value) { std::memcpy(target, &value, sizeof value); }
SAMEBITS_INLINE void spill(float* target, const Vec& value) {
  SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) spill(target + i * kRegLanes, value.regs[i]);
}

SAMEBITS_INLINE Vec operator+(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(a.regs[i] + b.regs[i]); }
SAMEBITS_INLINE Vec operator-(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(a.regs[i] - b.regs[i]); }
SAMEBITS_INLINE Vec operator*(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(a.regs[i] * b.regs[i]); }
SAMEBITS_INLINE Vec operator/(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(a.regs[i] / b.regs[i]); }
SAMEBITS_INLINE Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  SAMEBITS_RETURN_VEC(fma(a.regs[i], b.regs[i], c.regs[i]));
}
// Both give `b` if either is NaN.
SAMEBITS_INLINE Vec max(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(max(a.regs[i], b.regs[i])); }
SAMEBITS_INLINE Vec min(const Vec& a, const Vec& b) { SAMEBITS_RETURN_VEC(min(a.regs[i], b.regs[i])); }
// a < b ? yes : no, so a NaN in a or b gives `no`.
SAMEBITS_INLINE Vec if_less(const Vec& a, const Vec& b, const Vec& yes, const Vec& no) {
  SAMEBITS_RETURN_VEC(a.regs[i] < b.regs[i] ? yes.regs[i] : no.regs[i]);
}
// Moves each element's low 9 bits into its sign and exponent, over a mantissa of zero.
SAMEBITS_INLINE Vec low_bits_as_exponent(const Vec& a) { SAMEBITS_RETURN_VEC((Reg)((RegBits)a.regs[i] << 23)); }

#undef SAMEBITS_RETURN_VEC

SAMEBITS_INLINE float first_lane(const Vec& a) { return a.regs[0][0]; }

// 0, 1, ... 15.
SAMEBITS_INLINE Vec lane_numbers() {
  static constexpr float kNumbers[kVec] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// The first `count` elements, then zeros. Reads nothing past them.
template <class T>
SAMEBITS_INLINE Vec load_first(const T* source, int64_t count) {
  if (count >= kVec) return load(source);
  T padded[kVec] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <class T>
SAMEBITS_INLINE void store_first(T* target, const Vec& value, int64_t count) {
  if (count >= kVec) return store(target, value);
  T padded[kVec];
  store(padded, value);
  std::memcpy(target, padded, count * sizeof(T));
}

// Widens `count` elements into scratch memory, padded with zeros to whole Vecs.
template <class T>
SAMEBITS_INLINE void widen_row(float* target, const T* source, int count) {
  int i = 0;
  for (; i + kVec <= count; i += kVec) spill(target + i, load(source + i));
  if (i < count) spill(target + i, load_first(source + i, count - i));
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
