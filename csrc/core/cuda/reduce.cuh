// Reductions in a fixed order. Every thread gets the result.
#pragma once

#include "core/cuda/ptx.cuh"

namespace samebits::cuda {

// Adds threads 16 apart, then 8, 4, 2 and 1 apart.
SAMEBITS_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(kFullMask, value, gap);
  return value;
}

// Over threads that differ only in the bits from kLowGap to kHighGap. NaN is skipped.
template <int kLowGap = 1, int kHighGap = kWarp / 2>
SAMEBITS_DEVICE float warp_max(float value) {
#pragma unroll
  for (int gap = kLowGap; gap <= kHighGap; gap *= 2) value = fmaxf(value, __shfl_xor_sync(kFullMask, value, gap));
  return value;
}

// The sum over this thread and all lower ones.
SAMEBITS_DEVICE int warp_running_sum(int value) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const int lower = __shfl_up_sync(kFullMask, value, gap);
    if (lane_id() >= gap) value += lower;
  }
  return value;
}

// Among four neighbouring threads: word i of thread j becomes word j of thread i.
SAMEBITS_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int gap = 1; gap <= 2; gap *= 2) {
    const bool upper = lane_id() & gap;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t &low = words[pair * (3 - gap)], &high = words[pair * (3 - gap) + gap];
      const uint32_t taken = __shfl_xor_sync(kFullMask, upper ? low : high, gap);
      low = upper ? taken : low, high = upper ? high : taken;
    }
  }
}

// Each warp's sum, then the warps from left to right. Once per kernel.
SAMEBITS_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[kWarp];
  value = warp_sum(value);
  if (lane_id() == 0) warp_sums[warp_id()] = value;
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) total += warp_sums[warp];
  return total;
}

// The index of the set bit that has `rank` set bits below it.
SAMEBITS_DEVICE int nth_set_bit(uint64_t mask, int rank) {
  int bit = 0;
#pragma unroll
  for (int width = 32; width > 0; width /= 2) {
    if (__popcll(mask & ((uint64_t{1} << (bit + width)) - 1)) <= rank) bit += width;
  }
  return bit;
}

}  // namespace samebits::cuda
