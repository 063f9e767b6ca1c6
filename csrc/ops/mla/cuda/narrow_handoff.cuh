// The narrow kernel's messages, from the score warps to the value warps.
//
// Rows are the N side of wgmma. So a thread has rows 2c and 2c + 1 of each 8, where c is its lane % 4, and in each of
// them two of its warp's 16 keys or columns: g and g + 8, where g is its lane / 4.
#pragma once

#include "ops/mla/cuda/partials.cuh"
#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// Of the thread's row `r`: its number in the unit, and its two accumulators.
SAMEBITS_DEVICE int narrow_row(int r, int lane) { return r / 2 * 8 + lane % 4 * 2 + r % 2; }
SAMEBITS_DEVICE constexpr int narrow_accumulator(int r, int half) { return r / 2 * 4 + half * 2 + r % 2; }

// Where a run goes.
struct alignas(16) RunTarget {
  int adds;      // to the total of the item's earlier runs
  int finishes;  // the total then goes to the pool, or to the output
  int pool_row;  // negative for the output
  int count, batch, first_row, first;
};

// What comes with a tile's weights.
template <int kRows>
struct alignas(16) NarrowMessage {
  enum Flags { kRescales = 1, kEndsRun = 2, kStop = 4 };

  float rescale[kRows];  // for all that the rows have summed so far
  // The rest is for a run's end.
  float bases[kRows], tops[kRows];
  float sums[kRows][32 + 4];  // padded, so that neither side's accesses share a bank
  RunTarget target;
  int flags;
};

template <int kRows>
struct NarrowHandoffs {
  static constexpr int kNarrowRows = kRows, kSlots = 2;

  alignas(1024) char weights[kSlots][kRows * kSlabRowBytes];
  NarrowMessage<kRows> messages[kSlots];
  float4 tops[kSlots][kRows];  // each score warp's largest score in a row
  RingBarriers<kSlots> barriers;

  SAMEBITS_DEVICE void init(unsigned thread) {
    if (thread < kSlots) barriers.init_stage(thread, 4 * kWarp, kValueGroups * 4 * kWarp);
  }
};

template <class T, int kRows>
using NarrowShape = MlaShape<T, kMaxContentColumns, true, NarrowHandoffs<kRows>>;

}  // namespace samebits::cuda
