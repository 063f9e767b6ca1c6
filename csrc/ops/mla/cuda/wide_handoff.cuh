// The wide kernel's messages, from a score warp to the two value warps that have its rows.
#pragma once

#include "ops/mla/cuda/partials.cuh"
#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// In a block's own total 8 rows lie side by side, 16 columns at a time, so that a warp's additions fill whole lines.
inline constexpr int kOwnTotalPitch = 8 * 16;

// What becomes of one row's values at the end of a run.
struct alignas(16) RunEnd {
  RunWeights weights;
  float normalize;  // for the output
  float* total;     // null for a row past the unit's last
  void* out;
};

struct alignas(16) Handoff {
  // After kTile: what to do at a run's end. The total is the sum of the earlier runs.
  enum Kind { kTile, kNoRows, kStore, kAdd, kOutput, kAddAndOutput, kStop };

  union {
    uint4 weights[4][kWarp];  // TileWeights, by step and thread
    RunEnd ends[kWarpRows];
  };
  float2 rescale[kWarp / 4];  // with a tile: the factors of each thread's two rows
  Kind kind;
  int own_total;  // at a run's end: the total is the block's own, and not a partial
  RingBarriers<1> barriers;
};

template <int kRowWarps>
struct WideHandoffs {
  static constexpr int kNarrowRows = 0;
  Handoff of_warp[kRowWarps];

  SAMEBITS_DEVICE void init(unsigned thread) {
    if (thread < kRowWarps) of_warp[thread].barriers.init_stage(0, kWarp, kValueGroups * kWarp);
  }
};

template <class T, int kValueColumns, bool kOnHopper>
using WideShape = MlaShape<T, kValueColumns, kOnHopper, WideHandoffs<mla_row_warps(kOnHopper)>>;

}  // namespace samebits::cuda
