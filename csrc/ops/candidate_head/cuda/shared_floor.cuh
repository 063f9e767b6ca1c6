// How the blocks of a pass find a floor together, with no pilot and without waiting for each other.
//
// Runs of 16 tokens are dealt to Kc groups, and warps raise their group's maximum in the workspace as they go. The
// maxima belong to Kc different tokens, so at any moment the least of them is a safe floor. Timing decides only how
// high it is. An earlier kernel of the call sets them to 0, which is below every score.
#pragma once

#include "core/cuda/reduce.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// `maximum` is over the run of tokens that starts at `id`.
SAMEBITS_DEVICE void raise_group_maximum(const CandidateHeadParams& p, int id, int row, float maximum) {
  atomicMax(p.group_maxima(static_cast<unsigned>(id / kWarpTokens) % p.candidates) + row, order_of(maximum));
}

// By a warp, for four rows. Each thread gets the floor of row first_row + lane_id() % 4.
SAMEBITS_DEVICE CandidateKey read_shared_floors(const CandidateHeadParams& p, int first_row) {
  constexpr int kInFlight = 2;
  uint32_t least[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
#pragma unroll 1
  for (int first = 0; first < p.candidates; first += kInFlight * kWarp) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = lesser(first + i * kWarp + lane_id(), p.candidates - 1);
      loaded[i] = __ldcg(reinterpret_cast<const uint4*>(p.group_maxima(group) + first_row));
    }
#pragma unroll
    for (const uint4& orders : loaded) {
      least[0] = lesser(least[0], orders.x), least[1] = lesser(least[1], orders.y);
      least[2] = lesser(least[2], orders.z), least[3] = lesser(least[3], orders.w);
    }
  }
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t order = __reduce_min_sync(kFullMask, least[i]);
    if (lane_id() % 4 == i) own = order;
  }
  return CandidateKey{own} << 32;
}

}  // namespace samebits::cuda
