// Whether a processor's bfloat16 dot product has the arithmetic that pairs.h builds on.
#pragma once

#include "core/cpu/simd/vec.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// Operands come from a few kinds, so that sums round, tie, cancel, overflow, and land on both sides of the subnormals.
class TrialOperands {
 public:
  struct Exponents {
    uint32_t least, count;
  };

  // Half of the mantissas have only their ends drawn, and all zeros or all ones between.
  uint32_t draw(Exponents exponents, int mantissa_bits) {
    const uint32_t all = (1u << mantissa_bits) - 1, ends = 1u << (mantissa_bits - 1) | 1, kind = next() % 4;
    const uint32_t mantissa = kind == 0 ? next() & ends : kind == 1 ? all & ~(next() & ends) : next() & all;
    const uint32_t exponent = (exponents.least + next() % exponents.count) % 256, sign = next() % 2;
    return (sign << 8 | exponent) << mantissa_bits | mantissa;
  }
  uint32_t draw_pair(Exponents exponents) {
    const uint32_t odd = draw(exponents, 7);
    return odd << 16 | draw(exponents, 7);
  }

 private:
  uint32_t next() { return static_cast<uint32_t>((state_ = state_ * 6364136223846793005 + 1) >> 33); }
  uint64_t state_ = 1;
};

template <class Unit>
__attribute__((noinline)) bool passes_trials(Unit unit) {
  constexpr TrialOperands::Exponents kKinds[][3] = {
      {{120, 14}, {120, 14}, {120, 14}},  // ordinary values
      {{60, 8}, {60, 8}, {0, 4}},         // products near the least normal number
      {{50, 4}, {50, 4}, {1, 1}},         // products near the last place of that number
      {{0, 2}, {126, 8}, {0, 8}},         // subnormal factors
      {{254, 4}, {254, 4}, {254, 4}},     // the largest and the least exponents
      {{189, 4}, {189, 4}, {252, 3}},     // products that overflow
  };
  TrialOperands operands;
  for (const auto& kind : kKinds) {
    for (int trial = 0; trial < 1024 / kRegLanes; ++trial) {
      RegBits a{}, b{}, c{};
      for (int i = 0; i < kRegLanes; ++i) {
        a[i] = operands.draw_pair(kind[0]), b[i] = operands.draw_pair(kind[1]), c[i] = operands.draw(kind[2], 23);
      }
      const Reg half = flushing_fma(odd_halves((Reg)a), odd_halves((Reg)b), (Reg)c);
      const Reg wanted = with_one_nan<RegBits>(flushing_fma(even_halves((Reg)a), even_halves((Reg)b), half));
      const Reg got = with_one_nan<RegBits>(unit((Reg)a, (Reg)b, (Reg)c));
      if (std::memcmp(&got, &wanted, sizeof got) != 0) return false;
    }
  }
  return true;
}

// Whether unit(a, b, c) has the bits of two flushing_fma(), the odd halves first, NaN's payload apart.
template <class Unit>
bool equals_flushing_fmas(Unit unit) {
  const Flushing flushing;
  return passes_trials(unit);
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
