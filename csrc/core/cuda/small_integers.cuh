// Widening int4 and int8 codes to pairs of a 16-bit type, exactly, with no conversion instruction.
#pragma once

#include "core/cuda/element.cuh"

namespace samebits::cuda {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;

// In both halves, the number whose last place is worth 1: a small integer in its low bits adds to it exactly.
template <class T>
inline constexpr uint32_t kAnchors = std::is_same_v<T, half> ? 0x64006400 : 0x43004300;

// (bits & mask) | kAnchors, as one instruction: left to itself, the compiler makes two.
template <class T>
SAMEBITS_DEVICE uint32_t anchored(uint32_t bits, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(kAnchors<T>));
  return bits;
}

template <class T>
SAMEBITS_DEVICE Pair<T> subtract_pairs(uint32_t a, uint32_t b) {
  return __hsub2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b));
}

// Values 2 * pair and 2 * pair + 1 of the word's four, as their low seven bits less their sign bit's 128.
template <class T>
SAMEBITS_DEVICE uint32_t widen_int8_pair(uint32_t word, int pair) {
  const uint32_t bytes = __byte_perm(word, 0, pair ? 0x4342 : 0x4140);
  return bit_cast<uint32_t>(subtract_pairs<T>(anchored<T>(bytes, 0x007F007F), anchored<T>(bytes, 0x00800080)));
}

// The low four bits of each half, less the zero points that `anchored_zeros` holds on top of kAnchors.
template <class T>
SAMEBITS_DEVICE Pair<T> widen_nibbles(uint32_t bits, uint32_t anchored_zeros) {
  return subtract_pairs<T>(anchored<T>(bits, 0x000F000F), anchored_zeros);
}

}  // namespace samebits::cuda
