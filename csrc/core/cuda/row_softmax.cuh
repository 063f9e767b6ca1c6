// Online softmax for kernels whose query rows take the tensor cores' 16 side. A thread holds 16 of a tile's scores in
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

// Raises the rows' maxima and rounds their weights. Returns the factors for all that the rows have summed so far.
template <class T>
SAMEBITS_DEVICE float2 weigh_tile(float (&max)[2], const TileScores& scores, TileWeights& weights) {
  float tops[2] = {max[0], max[1]};
#pragma unroll
  for (int i = 0; i < 32; i += 2) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], fmaxf(scores[i], scores[i + 1]));
  tops[0] = warp_max<1, 2>(tops[0]), tops[1] = warp_max<1, 2>(tops[1]);
  const Weigher weigh[2] = {Weigher::under(tops[0]), Weigher::under(tops[1])};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    weights[i / 4][i % 4] = pack_pair<T>(weigh[i % 2](scores[2 * i]), weigh[i % 2](scores[2 * i + 1]));
  const float2 rescale{weigh[0](max[0]), weigh[1](max[1])};
  max[0] = tops[0], max[1] = tops[1];
  return rescale;
}

}  // namespace samebits::cuda
