// From the packed weights of packing.h to the operand of two tensor-core steps: 16 outputs by half a chunk.
//
// Each value is rounded as QuantizedWeight.dequantize() rounds it, so what follows has the bits of the dense kernels.
#pragma once

#include "core/cuda/small_integers.cuh"
#include "ops/linear/packing.h"

namespace samebits::cuda {

using HalfChunk = uint32_t[2][4];  // by step, as mma() takes them

// A thread's two words of a record.
struct GroupScales {
  uint32_t first, second;
};

// Turns a record's second word into int4's anchored zero points, as word * factor + base. A short record has none.
template <class T>
struct ZeroPoints {
  uint32_t factor, base;

  SAMEBITS_DEVICE static ZeroPoints of(const PackedWeight& packed) {
    if (packed.record_bytes == kLongRecord) return {pack_pair<T>(1, 1), kAnchors<T>};
    return {0, kAnchors<T> + 0x00080008};
  }
};

// The 16 bytes that hold a thread's part of half `h`, within a fragment. In int4 they hold both halves.
SAMEBITS_DEVICE constexpr int codes_offset(WeightFormat format, int h, int lane) {
  return 16 * (has_nibbles(format) ? lane : kWarp * h + lane);
}

// The e2m1 numbers in the low four bits of each half. A nibble goes to the sign and to the exponent's low end, and a
// product makes up for the exponent's bias.
template <class T>
SAMEBITS_DEVICE Pair<T> widen_e2m1(uint32_t bits) {
  constexpr bool kHalf = std::is_same_v<T, half>;
  bits &= 0x000F000F;
  bits = kHalf ? (bits << 12 & 0x80008000) | (bits << 9 & 0x0E000E00) : bits * 0x1040 & 0x81C081C0;
  return __hmul2(bit_cast<Pair<T>>(bits), bit_cast<Pair<T>>(kHalf ? 0x74007400u : 0x7E807E80u));
}

template <class T, WeightFormat kFormat>
SAMEBITS_DEVICE void widen_half_chunk(HalfChunk& weights, uint4 codes, int h, GroupScales scales, ZeroPoints<T> zeros) {
  const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
  if constexpr (has_nibbles(kFormat)) {
    const Pair<T> scale = bit_cast<Pair<T>>(scales.first);
    const Pair<T> zero =
        __hfma2(bit_cast<Pair<T>>(scales.second), bit_cast<Pair<T>>(zeros.factor), bit_cast<Pair<T>>(zeros.base));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto own = [&](Pair<T> both) { return i % 2 ? Pair<T>(both.y, both.y) : Pair<T>(both.x, both.x); };
      const uint32_t pair = words[i / 2] >> 4 * (2 * h + i % 2);
      const Pair<T> steps =
          kFormat == WeightFormat::kMxfp4 ? widen_e2m1<T>(pair) : widen_nibbles<T>(pair, bit_cast<uint32_t>(own(zero)));
      weights[i / 4][i % 4] = bit_cast<uint32_t>(__hmul2(steps, own(scale)));
    }
  } else {
    const float upper = __uint_as_float(scales.first), lower = __uint_as_float(scales.second);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      weights[w / 2][w % 2 * 2] = scale_half_pair<T>(widen_float8_pair<half, 0, 1>(words[w]), upper, upper);
      weights[w / 2][w % 2 * 2 + 1] = scale_half_pair<T>(widen_float8_pair<half, 2, 3>(words[w]), lower, lower);
    }
  }
}

}  // namespace samebits::cuda
