// Storage types and their conversions. Rounding is to nearest even, and every NaN rounds to one pattern.
#pragma once

#include <cuda_fp8.h>

#include "core/cuda/ptx.cuh"
#include "samebits/tensor.h"

namespace samebits::cuda {

using bfloat16 = __nv_bfloat16;
using float8 = __nv_fp8_e4m3;

template <class T>
SAMEBITS_DEVICE float widen(T value) {
  return static_cast<float>(value);
}

// float8 saturates.
template <class T>
SAMEBITS_DEVICE T narrow(float value) {
  return static_cast<T>(value);
}

template <class To, class From>
SAMEBITS_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Two values rounded to a 16-bit type, `low` in the low half.
template <class T>
SAMEBITS_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Bytes kLow and kHigh of four float8 values as a pair of a 16-bit type, exactly.
template <class T, int kLow, int kHigh>
SAMEBITS_DEVICE uint32_t widen_float8_pair(uint32_t bytes) {
  static_assert(kHigh == kLow + 1 ? kLow % 2 == 0 : kHigh == kLow + 2);
  // The conversion can read either half of a register, but only this form of the split is folded into it.
  const uint32_t paired = kHigh == kLow + 1 ? bytes : __byte_perm(bytes, 0, 0x3120);
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(paired));
  const half2 pair = __nv_cvt_fp8x2_to_halfraw2(halves[kLow > 0], __NV_E4M3);
  if constexpr (std::is_same_v<T, half>) return bit_cast<uint32_t>(pair);
  const float2 wide = __half22float2(pair);
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);  // 4 significant bits: nothing to round
}

// A pair of halves, each times its scale in float32, rounded to a 16-bit type.
template <class T>
SAMEBITS_DEVICE uint32_t scale_half_pair(uint32_t pair, float low_scale, float high_scale) {
  const float2 wide = __half22float2(bit_cast<half2>(pair));
  return pack_pair<T>(wide.x * low_scale, wide.y * high_scale);
}

// kCount consecutive elements, moved as 16-byte words where the address allows. The values are the same either way.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(16) Chunk {
  T values[kCount];

  SAMEBITS_DEVICE static bool is_whole(const T* address, int64_t count) {
    return count >= kCount && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }
  // The first `count` elements, then zeros.
  SAMEBITS_DEVICE static Chunk load(const T* source, int64_t count) {
    if (is_whole(source, count)) return *reinterpret_cast<const Chunk*>(source);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunk.values[i] = i < count ? source[i] : T{};
    return chunk;
  }
  SAMEBITS_DEVICE void store(T* target, int64_t count) const {
    if (is_whole(target, count)) {
      *reinterpret_cast<Chunk*>(target) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) target[i] = values[i];
    }
  }
  SAMEBITS_DEVICE float operator[](int i) const { return widen(values[i]); }
};

// Calls `body` with a value of the type that stores `dtype`.
template <class Body>
void with_element(DType dtype, Body body) {
  if (dtype == DType::kFloat16) {
    body(half{});
  } else if (dtype == DType::kBFloat16) {
    body(bfloat16{});
  } else {
    body(float{});
  }
}

// The same for a `dtype` of 16 bits.
template <class Body>
void with_16_bits(DType dtype, Body body) {
  dtype == DType::kFloat16 ? body(half{}) : body(bfloat16{});
}

}  // namespace samebits::cuda
