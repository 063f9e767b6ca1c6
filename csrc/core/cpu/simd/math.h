// Our own elementary functions, so that the C library's version cannot change a result.
#pragma once

#include <cmath>

#include "core/cpu/simd/reduce.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// Coefficients run from the highest power down.
template <int kTerms>
SAMEBITS_INLINE Vec polynomial(const Vec& x, const float (&coefficients)[kTerms]) {
  Vec result = splat(coefficients[0]);
  SAMEBITS_UNROLL for (int i = 1; i < kTerms; ++i) result = fma(result, x, splat(coefficients[i]));
  return result;
}

// 2^x. Exactly 1 at 0; zero below -126.5 and infinite from 127.5.
SAMEBITS_INLINE Vec exp2(Vec x) {
  x = min(splat(128.0f), max(splat(-127.0f), x));
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits; 127 is the exponent's bias.
  const Vec anchor = splat(12582912.0f + 127.0f), shifted = x + anchor;
  // Fitted for the least worst relative error from -0.5 to 0.5.
  constexpr float kSeries[] = {
      1.53533619e-4f, 1.33988744e-3f, 9.61843736e-3f, 5.55033247e-2f, 2.40226479e-1f, 6.93147203e-1f, 1.0f};
  return polynomial(x - (shifted - anchor), kSeries) * low_bits_as_exponent(shifted);
}

SAMEBITS_INLINE float exp2(float x) { return first_lane(exp2(splat(x))); }

SAMEBITS_INLINE Vec tanh(const Vec& x) {
  const Vec zero = splat(0), one = splat(1), square = x * x;
  const Vec far = one - splat(2) / (exp2(max(zero - x, x) * splat(2.8853900817779268f)) + one);
  // Near zero that subtraction cancels, and a polynomial fitted up to 0.875 takes over.
  constexpr float kSeries[] = {1.37098983e-3f,  -7.00325142e-3f, 2.10171053e-2f,
                               -5.37616025e-2f, 1.33309749e-1f,  -3.33332424e-1f};
  return if_less(square, splat(0.765625f), fma(x * square, polynomial(square, kSeries), x),
                 if_less(x, zero, zero - far, far));
}

// For x of at least 1, as a sum of softmax weights is. Infinity and NaN pass through.
inline float log2(float x) {
  if (!(x < INFINITY)) return x;
  const int exponent = static_cast<int>((bits_of(x) + 0x00400000) >> 23) - 127;
  const double mantissa = float_of(bits_of(x) - (static_cast<uint32_t>(exponent) << 23));  // from 0.75 to 1.5
  const double z = (mantissa - 1) / (mantissa + 1);
  double series = 0;  // ln(mantissa) = 2 atanh(z)
  for (int power = 13; power > 0; power -= 2) series = series * (z * z) + 1.0 / power;
  return static_cast<float>(exponent + series * z * 2.8853900817779268);
}

struct SinCos {
  float sin, cos;
};

inline SinCos sincos_of_turns(double turns) {
  const double quarters = 4 * (turns - std::floor(turns)), quadrant = std::floor(quarters + 0.5);
  const double x = (quarters - quadrant) * 1.5707963267948966, square = x * x;
  double sin = 1, cos = 1;
  for (int k = 10; k > 0; k -= 2) {
    sin = 1 - sin * square * (1.0 / (k * (k + 1)));
    cos = 1 - cos * square * (1.0 / (k * (k - 1)));
  }
  const float s = static_cast<float>(sin * x), c = static_cast<float>(cos);
  if (quadrant == 1) return {c, -s};
  if (quadrant == 2) return {-s, -c};
  if (quadrant == 3) return {-c, s};
  return {s, c};
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
