// Vec: 16 float lanes, whatever the register width. Each kernel file is compiled once per instruction set, and
// everything that touches a Vec lives in that set's inline namespace.
#pragma once

#if defined(SAMEBITS_ISA_AVX2)
#include "cpu/simd/avx2.h"
#define SAMEBITS_ISA avx2
#else
#include "cpu/simd/portable.h"
#define SAMEBITS_ISA portable
#endif

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kVec = 16;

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
  for (int i = 0; i < count; i += kVec) spill(target + i, load_first(source + i, count - i));
}

// A NaN in `a` is skipped.
SAMEBITS_INLINE Vec max(const Vec& a, const Vec& b) { return if_less(b, a, a, b); }

SAMEBITS_INLINE float first_lane(const Vec& a) {
  float lanes[kVec];
  spill(lanes, a);
  return lanes[0];
}

// `a` must hold no NaN.
SAMEBITS_INLINE float largest_lane(const Vec& a) {
  float lanes[kVec];
  spill(lanes, a);
  for (int gap = kVec / 2; gap > 0; gap /= 2) {
    for (int i = 0; i < gap; ++i) lanes[i] = greater(lanes[i], lanes[i + gap]);
  }
  return lanes[0];
}

// The lane sums of several Vecs, four at a time where that is possible.
template <int kCount>
SAMEBITS_INLINE void sum_each(const Vec (&a)[kCount], float (&sums)[kCount]) {
  if constexpr (kCount == 4) {
    sum4(a, sums);
  } else {
    for (int i = 0; i < kCount; ++i) sums[i] = sum(a[i]);
  }
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
