// Storage types and their exact conversions, in integer arithmetic so that every processor agrees.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/views.h"

namespace samebits::cpu {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {  // e4m3fn: no infinities, and 0x7F is NaN
  uint8_t bits;
};

inline constexpr uint32_t kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000, kSignBit = 0x80000000;

SAMEBITS_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

SAMEBITS_INLINE float float_of(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A small float format's finite magnitudes.
template <int kMantissaBits, int kBias>
struct MiniFloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1 << 23);
  static constexpr uint32_t kAnchor = kSmallestNormal + (kDropped << 23);  // its last place is the smallest subnormal

  SAMEBITS_INLINE static float decode(uint32_t magnitude) {
    if (magnitude >> kMantissaBits) return float_of((magnitude << kDropped) + kRebias);
    return float_of(kSmallestNormal + (magnitude << kDropped)) - float_of(kSmallestNormal);
  }

  // Both round to nearest, ties to even. The result may pass the format's largest magnitude.
  template <class Bits>
  SAMEBITS_INLINE static Bits encode_normal(Bits magnitude) {
    return (magnitude - kRebias + (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  }
  SAMEBITS_INLINE static uint32_t encode(uint32_t magnitude) {
    if (magnitude < kSmallestNormal) return bits_of(float_of(magnitude) + float_of(kAnchor)) - kAnchor;
    return encode_normal(magnitude);
  }
};

SAMEBITS_INLINE float widen(float value) { return value; }
SAMEBITS_INLINE float widen(BFloat16 value) { return float_of(uint32_t{value.bits} << 16); }

SAMEBITS_INLINE float widen(Float16 value) {
  const uint32_t magnitude = value.bits & 0x7FFF, sign = (value.bits & 0x8000u) << 16;
  if (magnitude >= 0x7C00) return float_of(sign | kInfinityBits | magnitude << 13);
  return float_of(sign | bits_of(MiniFloat<10, 15>::decode(magnitude)));
}

SAMEBITS_INLINE float widen(Float8 value) {
  const uint32_t magnitude = value.bits & 0x7F, sign = (value.bits & 0x80u) << 24;
  return float_of(magnitude == 0x7F ? kNanBits : sign | bits_of(MiniFloat<3, 7>::decode(magnitude)));
}

SAMEBITS_INLINE float widen(int8_t value) { return value; }

// The next four serve registers of any width.

template <class Bits, class Floats>
SAMEBITS_INLINE Floats with_one_nan(Floats values) {
  return values == values ? values : (Floats)(Bits{} + kNanBits);
}

template <class Bits>
SAMEBITS_INLINE Bits round_to_bfloat16(Bits bits) {
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// As narrow<Float8>() does, into the low byte of each element.
template <class Bits, class Floats>
SAMEBITS_INLINE Bits round_to_float8(Floats values) {
  using Format = MiniFloat<3, 7>;
  const Bits magnitude = (Bits)values & ~kSignBit;
  const Bits subnormal = (Bits)((Floats)magnitude + float_of(Format::kAnchor)) - Format::kAnchor;
  const Bits code = magnitude < Format::kSmallestNormal ? subnormal : Format::encode_normal(magnitude);
  return values == values ? ((Bits)values & kSignBit) >> 24 | (code < 0x7E ? code : 0x7E) : 0x7F;
}

// Moved up 7 bits, a sign-extended e4m3 is the float16 that is 256 times smaller, but for a copy of the sign at the top
// of the exponent. Adding one to the magnitude flips that bit for NaN alone.
inline constexpr float kFloat8OverFloat16 = 256;
template <class Halves>
SAMEBITS_INLINE Halves float8_as_float16(Halves extended) {
  const Halves moved = extended << 7;
  return moved ^ ((moved + 0x80) & 0x4000);
}

// Rounds to nearest even. Every NaN becomes one pattern. Float8 saturates.
template <class T>
SAMEBITS_INLINE T narrow(float value) {
  const uint32_t bits = value != value ? kNanBits : bits_of(value);
  const uint32_t magnitude = bits & ~kSignBit, sign = bits & kSignBit;
  if constexpr (std::is_same_v<T, float>) {
    return float_of(bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(round_to_bfloat16(bits))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    if (bits == kNanBits) return {0x7E00};
    return {static_cast<uint16_t>(sign >> 16 | lesser(MiniFloat<10, 15>::encode(magnitude), 0x7C00u))};
  } else {
    if (bits == kNanBits) return {0x7F};
    return {static_cast<uint8_t>(sign >> 24 | lesser(MiniFloat<3, 7>::encode(magnitude), 0x7Eu))};
  }
}

// Calls `body` with a value of the type that stores `dtype`.
template <class Body>
SAMEBITS_INLINE void with_element(DType dtype, Body body) {
  if (dtype == DType::kFloat16) {
    body(Float16{});
  } else if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(float{});
  }
}

// The same for the types of a cache.
template <class Body>
SAMEBITS_INLINE void with_stored(DType dtype, Body body) {
  dtype == DType::kFloat8E4M3 ? body(Float8{}) : with_element(dtype, body);
}

}  // namespace samebits::cpu
