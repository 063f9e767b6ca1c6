// Writing a row into a cache of another type.
#pragma once

#include <cmath>

#include "core/cpu/simd/reduce.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

template <class T>
float largest_finite_magnitude(const T* values, int count) {
  Vec largest = splat(0);
  for (int i = 0; i < count; i += kVec) {
    const Vec value = load_first(values + i, count - i), magnitude = max(splat(0) - value, value);
    largest = if_less(magnitude, splat(INFINITY), max(magnitude, largest), largest);
  }
  return largest_lane(largest);
}

// `target` may lie at any address. Only float8 is divided by the scale, and equal types are copied bit for bit.
template <class T>
void convert_row(void* target, DType dtype, const T* source, int count, float scale) {
  with_stored(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (std::is_same_v<Stored, T>) return void(std::memcpy(target, source, count * sizeof(T)));
    for (int i = 0; i < count; i += kVec) {
      const Vec values = load_first(source + i, count - i);
      Stored rounded[kVec];
      store(rounded, std::is_same_v<Stored, Float8> ? values / splat(scale) : values);
      char* bytes = static_cast<char*>(target) + i * sizeof stored;
      count - i >= kVec ? std::memcpy(bytes, rounded, sizeof rounded)
                        : std::memcpy(bytes, rounded, (count - i) * sizeof stored);
    }
  });
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
