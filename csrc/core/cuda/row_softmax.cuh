// The scores of kernels whose query rows take the tensor cores' 16 side. A thread holds 16 of a tile's scores in
// each of two rows, 8 apart, and shares those rows with its three neighbours.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/reduce.cuh"
#include "core/cuda/softmax.cuh"

namespace samebits::cuda {

using TileScores = float[32];
using TileWeights = uint32_t[4][4];  // the first operand of mma(), for each step of 16 keys

// Of the thread's two rows, within its warp's 16.
SAMEBITS_DEVICE int warp_row(int r) { return lane_id() / 4 + 8 * r; }
SAMEBITS_DEVICE int accumulator_column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Calls body(score, which of the two rows, key within the tile).
template <class Body>
SAMEBITS_DEVICE void for_each_score(TileScores& scores, Body body) {
#pragma unroll
  for (int i = 0; i < 32; ++i) body(scores[i], i / 2 % 2, accumulator_column(i));
}

}  // namespace samebits::cuda
