// Stored values into the compute type. float8 is multiplied by its scale in float32, and rounded once.
#pragma once

#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// At any alignment.
SAMEBITS_DEVICE float read_element(const char* row, DType dtype, int column) {
  const auto read = [&](auto value) {
    memcpy(&value, row + column * sizeof value, sizeof value);
    return widen(value);
  };
  if (dtype == DType::kFloat8E4M3) return read(float8{});
  if (dtype == DType::kFloat32) return read(float{});
  return dtype == DType::kFloat16 ? read(half{}) : read(bfloat16{});
}

// Eight float8 values into 16 bytes of shared memory.
template <class T>
SAMEBITS_DEVICE void store_widened(uint32_t target, uint32_t low, uint32_t high, float scale) {
  const auto scaled = [&](uint32_t pair) { return scale_half_pair<T>(pair, scale, scale); };
  store_shared_16(target, {scaled(widen_float8_pair<half, 0, 1>(low)), scaled(widen_float8_pair<half, 2, 3>(low)),
                           scaled(widen_float8_pair<half, 0, 1>(high)), scaled(widen_float8_pair<half, 2, 3>(high))});
}

// A warp's slow way to fill one row of a slab, from any type and alignment. A null `source` gives zeros.
template <class T>
SAMEBITS_DEVICE void copy_slab_row(uint32_t slab, int row, const char* source, DType dtype, float scale) {
  const auto value = [&](int i) { return source ? read_element(source, dtype, 2 * lane_id() + i) * scale : 0.0f; };
  store_shared_4(slab + swizzled<kSlabRowBytes>(row, lane_id() / 4) + lane_id() % 4 * 4,
                 pack_pair<T>(value(0), value(1)));
}

}  // namespace samebits::cuda
