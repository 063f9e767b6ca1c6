// One register of floats, in the compiler's own vector types and with no processor's header. This file defines the
// interface and the results; the other instruction sets match it in bits. Arithmetic operators come with the type.
#pragma once

#include <cmath>

#include "core/backends.h"
#include "core/cpu/element.h"

namespace samebits::cpu {
inline namespace portable {

inline constexpr Isa kIsa = Isa::kPortable;
inline constexpr int kRegLanes = 4;
// A tile of products has up to kTileRows rows. Each has four accumulators up to kWideTileRows rows, and two beyond.
inline constexpr int kTileRows = 2, kWideTileRows = 0;

using Reg = float __attribute__((vector_size(16)));
using RegBits = uint32_t __attribute__((vector_size(16)));

SAMEBITS_INLINE Reg splat_reg(float value) { return Reg{value, value, value, value}; }

// A source may lie at any address.
SAMEBITS_INLINE Reg load_reg(const float* source) {
  Reg value;
  std::memcpy(&value, static_cast<const void*>(source), sizeof value);
  return value;
}
// The conversions stay out of line: unrolled into every kernel, they would take minutes to compile.
template <class T>
__attribute__((noinline)) Reg load_reg(const T* source) {
  T values[kRegLanes];
  std::memcpy(values, static_cast<const void*>(source), sizeof values);
  return Reg{widen(values[0]), widen(values[1]), widen(values[2]), widen(values[3])};
}
// Rounds like narrow().
template <class T>
__attribute__((noinline)) void store_reg(T* target, Reg value) {
  for (int i = 0; i < kRegLanes; ++i) target[i] = narrow<T>(value[i]);
}
// The entries of a table of 16 that 4-bit codes name, the low half of a byte first.
SAMEBITS_INLINE Reg look_up(const float* table, const uint8_t* codes) {
  return Reg{table[codes[0] % 16], table[codes[0] / 16], table[codes[1] % 16], table[codes[1] / 16]};
}

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
SAMEBITS_INLINE Reg fma(Reg a, Reg b, Reg c) {
  for (int i = 0; i < kRegLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
#else
// Without the instruction. The product is exact in float64; the sum is rounded to odd there, which keeps enough of what
// was lost for the second rounding to be the right one.
__attribute__((noinline)) inline Reg fma(Reg a, Reg b, Reg c) {
  using Pair = double __attribute__((vector_size(16)));
  using PairBits = uint64_t __attribute__((vector_size(16)));
  const auto pair = [&](int i) {
    const Pair product = Pair{a[i], a[i + 1]} * Pair{b[i], b[i + 1]}, addend{c[i], c[i + 1]};
    const Pair sum = product + addend, share = sum - product, lost = (product - (sum - share)) + (addend - share);
    const PairBits inexact = (PairBits)(lost * lost > 0) >> 63, rounded_outwards = (PairBits)(lost * sum < 0) >> 63;
    return (Pair)(((PairBits)sum - rounded_outwards) | inexact);
  };
  const Pair low = pair(0), high = pair(2);
  return Reg{static_cast<float>(low[0]), static_cast<float>(low[1]), static_cast<float>(high[0]),
             static_cast<float>(high[1])};
}
#endif

// Each word of a register may hold a pair of bfloat16 values. These widen the second of each pair, and the first.
SAMEBITS_INLINE Reg odd_halves(Reg pairs) { return (Reg)((RegBits)pairs & 0xFFFF0000); }
SAMEBITS_INLINE Reg even_halves(Reg pairs) { return (Reg)((RegBits)pairs << 16); }

// The next two take a subnormal operand for zero, and give zero for a result that would be subnormal after rounding to
// 24 bits. Signs are kept. They may be called only while a Flushing exists, which on x86 sets the processor's mode.
struct Flushing {
  Flushing() {}
};
SAMEBITS_INLINE Reg flushed(Reg a) {
  return (Reg)((RegBits)a & (~(RegBits)(((RegBits)a & kInfinityBits) == 0) | kSignBit));
}
// `a` and `b` are bfloat16 values, so their product is exact in float64, and rounding the sum twice does no harm. It is
// rounded at twice its size, where everything that may round up to a normal number has 24 bits.
SAMEBITS_INLINE Reg flushing_fma(Reg a, Reg b, Reg c) {
  using Doubles = double __attribute__((vector_size(32)));
  const Doubles sum = __builtin_convertvector(flushed(a), Doubles) * __builtin_convertvector(flushed(b), Doubles) +
                      __builtin_convertvector(flushed(c), Doubles);
  const Reg twice = (Reg)((RegBits) __builtin_convertvector(sum + sum, Reg) & ~kSignBit);
  return (Reg)((RegBits) __builtin_convertvector(sum, Reg) & (~(RegBits)(twice < 0x1p-125f) | kSignBit));
}
// Neither operand is subnormal.
SAMEBITS_INLINE Reg flushing_add(Reg a, Reg b) { return flushed(a + b); }

// Keeps the compiler from loading a value again for each of its uses.
SAMEBITS_INLINE Reg in_register(Reg value) { return value; }

// Both give `b` if either is NaN.
SAMEBITS_INLINE Reg max(Reg a, Reg b) { return a > b ? a : b; }
SAMEBITS_INLINE Reg min(Reg a, Reg b) { return a < b ? a : b; }

// Lines up the elements that lie kGap apart, of `a` and then of `b`. Gaps of 1 and 2 stay within each run of four
// elements.
template <int kGap>
SAMEBITS_INLINE void pair_lanes(Reg a, Reg b, Reg& near, Reg& far) {
  near = kGap == 2 ? Reg{a[0], a[1], b[0], b[1]} : Reg{a[0], a[2], b[0], b[2]};
  far = kGap == 2 ? Reg{a[2], a[3], b[2], b[3]} : Reg{a[1], a[3], b[1], b[3]};
}

}  // namespace portable
}  // namespace samebits::cpu
