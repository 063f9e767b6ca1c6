// One float32 output by a whole warp, in the order of sums of float32.cu.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/reduce.cuh"

namespace samebits::cuda {

SAMEBITS_DEVICE float warp_dot(const float* x, const float* weight, int count) {
  float sum = 0;
  for (int column = 4 * lane_id(); column < count; column += 4 * kWarp) {
    const auto weights = Chunk<float>::load(weight + column, count - column);
    const auto inputs = Chunk<float>::load(x + column, count - column);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(inputs[i], weights[i], sum);
  }
  return 0.0f + warp_sum(sum);
}

}  // namespace samebits::cuda
