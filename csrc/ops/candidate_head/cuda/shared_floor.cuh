// How the blocks of a pass of up to 8 rows find a floor together, with no pilot and without waiting for each other.
//
// Runs of 16 tokens are dealt to Kc groups, and warps raise their group's maximum in the workspace as they go. The
// maxima belong to Kc different tokens, so at any moment the least of them is a safe floor. Timing decides only how
// high it is. An earlier kernel of the call sets them to 0, which is below every score.
#pragma once

#include "core/cuda/reduce.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// By one block.
SAMEBITS_DEVICE void clear_group_maxima(const CandidateHeadParams& p) {
  if (p.launch.rows != kFirstBucket) return;
  for (int i = threadIdx.x; i < p.candidates * kFirstBucket; i += blockDim.x) p.group_maxima()[i] = 0;
}

// By a warp whose first token is `id`. Thread t holds the maxima of rows 2t and 2t + 1.
SAMEBITS_DEVICE void raise_group_maxima(const CandidateHeadParams& p, int id, float even_row, float odd_row) {
  const int row = lane_id() % 4 * 2 + lane_id() / 4;
  if (lane_id() >= kFirstBucket || row >= p.rows) return;
  const unsigned group = static_cast<unsigned>(id / kWarpTokens) % p.candidates;
  atomicMax(p.group_maxima() + group * kFirstBucket + row, order_of(row % 2 ? odd_row : even_row));
}

// By a warp. Each thread gets the floor of row lane_id() % 8.
SAMEBITS_DEVICE CandidateKey read_shared_floor(const CandidateHeadParams& p) {
  constexpr int kInFlight = 16;
  const volatile uint32_t* maxima = p.group_maxima();
  uint32_t least = UINT32_MAX;
#pragma unroll 1
  for (int first = lane_id(); first < p.candidates * kFirstBucket; first += kInFlight * kWarp) {
    uint32_t loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = first + i * kWarp < p.candidates * kFirstBucket ? maxima[first + i * kWarp] : UINT32_MAX;
    }
#pragma unroll
    for (const uint32_t order : loaded) least = lesser(least, order);
  }
  least = lesser(least, __shfl_xor_sync(kFullMask, least, 8));
  least = lesser(least, __shfl_xor_sync(kFullMask, least, 16));
  return CandidateKey{least} << 32;
}

}  // namespace samebits::cuda
