// The noise that sample adds. It is made of integer steps and single float32 operations, so every backend agrees.
#pragma once

#include <cstring>

#include "core/views.h"

namespace samebits {

// ln(x) for a positive, finite, normal x. Exactly 0 at 1, and its relative error stays small around there.
SAMEBITS_INLINE float natural_log(float x) {
  int32_t bits;
  memcpy(&bits, &x, sizeof bits);
  const int exponent = (bits - 0x3F3504F3) >> 23;  // leaves a mantissa from sqrt(1/2) to sqrt(2)
  bits -= exponent * (1 << 23);
  float mantissa;
  memcpy(&mantissa, &bits, sizeof mantissa);
  const float z = (mantissa - 1) / (mantissa + 1), square = z * z;  // ln(mantissa) = 2 atanh(z)
  const float series = 2 + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7 + square * (2.0f / 9))));
  return static_cast<float>(exponent) * 0.693147181f + z * series;
}

// `bits` is not 0.
SAMEBITS_INLINE int leading_zeros(uint64_t bits) {
#if defined(__CUDA_ARCH__)
  return __clzll(static_cast<long long>(bits));
#else
  return __builtin_clzll(bits);
#endif
}

// Output `counter` of the SplitMix64 generator that starts from `state`.
SAMEBITS_INLINE uint64_t splitmix64(uint64_t state, uint64_t counter) {
  uint64_t bits = state + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// One token's noise: -ln(-ln(1 - v)) for v = bits / 2^64. Large noise comes from a small v, where a float is finest,
// so even a token with a probability of 1e-15 has its chance.
struct Gumbel {
  uint64_t bits;

  SAMEBITS_INLINE static uint64_t stream(int64_t seed, int64_t position) {
    return splitmix64(splitmix64(seed, 0), position);
  }
  SAMEBITS_INLINE static Gumbel of(uint64_t stream, int id) { return {splitmix64(stream, id) | 1}; }

  SAMEBITS_INLINE float value() const {
    const float v = lesser(static_cast<float>(bits) * 0x1p-64f, 1 - 0x1p-24f), rest = 1 - v;
    // The quotient undoes the rounding of `rest`.
    return -natural_log(rest == 1 ? v : -natural_log(rest) * (v / (1 - rest)));
  }

  // Above value(), and far cheaper: the noise is below -ln(v), and ln(2) is below 0.7.
  SAMEBITS_INLINE float ceiling() const { return 0.7f * static_cast<float>(leading_zeros(bits) + 1); }
};

}  // namespace samebits
