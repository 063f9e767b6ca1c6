// Vec in plain C++. This file defines the interface and the results; the other instruction sets match it in bits.
#pragma once

#include <cmath>

#include "cpu/element.h"
#include "params/backends.h"

namespace samebits::cpu {
inline namespace portable {

inline constexpr Isa kIsa = Isa::kPortable;

struct Vec {
  float lane[16];
};

template <class Lane>
SAMEBITS_INLINE Vec from_lanes(Lane lane) {
  Vec result;
  for (int i = 0; i < 16; ++i) result.lane[i] = lane(i);
  return result;
}

SAMEBITS_INLINE Vec splat(float value) {
  return from_lanes([&](int) { return value; });
}
// The conversions and fma() stay out of line: unrolled into every kernel, they would take minutes to compile.
template <class T>
__attribute__((noinline)) Vec load(const T* source) {
  return from_lanes([&](int i) { return widen(source[i]); });
}
// Rounds like narrow().
template <class T>
__attribute__((noinline)) void store(T* target, const Vec& value) {
  for (int i = 0; i < 16; ++i) target[i] = narrow<T>(value.lane[i]);
}
// For scratch memory, where any NaN will do.
SAMEBITS_INLINE void spill(float* target, const Vec& value) { std::memcpy(target, value.lane, sizeof value); }

SAMEBITS_INLINE Vec operator+(const Vec& a, const Vec& b) {
  return from_lanes([&](int i) { return a.lane[i] + b.lane[i]; });
}
SAMEBITS_INLINE Vec operator-(const Vec& a, const Vec& b) {
  return from_lanes([&](int i) { return a.lane[i] - b.lane[i]; });
}
SAMEBITS_INLINE Vec operator*(const Vec& a, const Vec& b) {
  return from_lanes([&](int i) { return a.lane[i] * b.lane[i]; });
}
SAMEBITS_INLINE Vec operator/(const Vec& a, const Vec& b) {
  return from_lanes([&](int i) { return a.lane[i] / b.lane[i]; });
}
__attribute__((noinline)) inline Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return from_lanes([&](int i) { return std::fma(a.lane[i], b.lane[i], c.lane[i]); });
}
// a < b ? yes : no, so a NaN in a or b gives `no`.
SAMEBITS_INLINE Vec if_less(const Vec& a, const Vec& b, const Vec& yes, const Vec& no) {
  return from_lanes([&](int i) { return a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]; });
}
// Moves each lane's low 9 bits into its sign and exponent, over a mantissa of zero.
SAMEBITS_INLINE Vec low_bits_as_exponent(const Vec& a) {
  return from_lanes([&](int i) { return float_of(bits_of(a.lane[i]) << 23); });
}

// Adds lanes 8 apart, then 4, 2 and 1 apart.
inline float sum(Vec a) {
  for (int gap = 8; gap > 0; gap /= 2) {
    for (int i = 0; i < gap; ++i) a.lane[i] += a.lane[i + gap];
  }
  return a.lane[0];
}
inline void sum4(const Vec (&a)[4], float (&sums)[4]) {
  for (int i = 0; i < 4; ++i) sums[i] = sum(a[i]);
}

}  // namespace portable
}  // namespace samebits::cpu
