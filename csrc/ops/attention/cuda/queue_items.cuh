// What the plan kernel leaves in the workspace for the queue kernel.
#pragma once

#include "ops/attention/cuda/tile_walk.cuh"

namespace samebits::cuda {

// One part of one unit's keys. The queue hands it out once for each KV head.
struct alignas(16) Item {
  Pass pass;     // with no rows, for a unit that a ragged batch leaves empty
  int unit_end;  // the packed row after the unit's last
  int cut;       // its sequence's place among the cut ones; -1 if the item is the whole unit, and gives the output
  // In the pool: packed row 0 of the item's first partial for head 0, and the distance to the next head's.
  int first_partial_row, head_rows;
  // Values above 128 columns are halved, so that two sets of accumulators fit: between two items, or if this is
  // negative between the warp groups, which then take the same rows.
  int value_half;
  bool folds;     // the item is its unit's first part
  bool may_leak;  // it loads keys that some of its rows do not see
  bool alone;     // the pass is one query row of the unit
  int padding[7];
};
static_assert(sizeof(Item) == WorkQueue::kItemBytes && sizeof(Item) == 4 * kWarp);

// A sequence whose units are cut, all alike. Its rows in the pool are [KV head][partial][packed row].
struct alignas(16) CutSequence {
  int batch, first_row, rows;  // packed rows
  int partials, first_pool_row;
  int items;       // for all heads
  int first_fold;  // a fold is one warp's: fold_rows() rows of one head
  int padding;

  // A warp has room for 32 partials of one row, or 8 of four.
  SAMEBITS_DEVICE static int fold_rows(int rows, int partials) { return rows >= 16 && partials <= 16 ? 4 : 1; }
  SAMEBITS_DEVICE static int folds_per_head(int rows, int partials) {
    return fold_rows(rows, partials) == 1 ? rows : ceil_div(rows, 4);
  }
};

// Which of `count` cut sequences a fold belongs to. For a whole warp.
SAMEBITS_DEVICE int cut_with_fold(const CutSequence* cuts, int count, int fold) {
  int started = 0;
#pragma unroll
  for (int i = lane_id(), round = 0; round < WorkQueue::kMaxCutSequences / kWarp; ++round, i += kWarp)
    started += i < count && cuts[i].first_fold <= fold;
  return __reduce_add_sync(kFullMask, started) - 1;
}

struct QueueHead {
  struct alignas(16) Counts {
    int items, cuts, folds;
  } counts;
  alignas(128) int next_item;
  alignas(128) int finished_items[WorkQueue::kMaxCutSequences];
  CutSequence cuts[WorkQueue::kMaxCutSequences];

  SAMEBITS_DEVICE static QueueHead& of(const AttentionParams& p) {
    // A workspace is aligned to 16 bytes only.
    return *reinterpret_cast<QueueHead*>((reinterpret_cast<uintptr_t>(p.launch.queue.data) + 127) & ~uintptr_t{127});
  }
  SAMEBITS_DEVICE Item* items() { return reinterpret_cast<Item*>(this + 1); }
  SAMEBITS_DEVICE static float* pool_row(const AttentionParams& p, int row) {
    return reinterpret_cast<float*>(of(p).items() + p.launch.queue.items) +
           row * partial_row_floats(p.launch.queue.columns);
  }
};
static_assert(sizeof(QueueHead) + 128 <= WorkQueue::kHeadBytes);

}  // namespace samebits::cuda
