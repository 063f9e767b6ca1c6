// How a block takes a work item through one pass or, rarely, several.
//
// A masked key still enters the product with a weight of 0, so a NaN or an infinity in one row's values shows as NaN in
// rows that do not see it. So: run the rows together, and only on a NaN run each query row again, alone.
#pragma once

#include "ops/attention/cuda/tile_walk.cuh"
#include "ops/attention/cuda/work_item.cuh"

namespace samebits::cuda {

SAMEBITS_DEVICE Pass pass_for(const AttentionParams& p, const WorkItem& item, const Unit& rows, const uint64_t* paths) {
  return {p, rows, item.kv_head, item.share.lane_begin, item.share.lane_end, paths};
}

// What only the stores and the next pass need, in shared memory: in registers it would crowd out the main loop.
// Thread 0 writes it, so it may be read after any barrier that includes thread 0.
struct PassRecord {
  WorkItem item;
  int first, count;  // the pass's packed rows
};

// Calls run(pass), first with the pass of all the item's rows. It returns whether the thread stored a NaN. any(vote) is
// a barrier of all the threads that get here, and returns whether one of them voted true.
template <class Any, class Run>
SAMEBITS_DEVICE void for_each_pass(const AttentionParams& p, const WorkItem& item, Pass pass, PassRecord& record,
                                   const uint64_t* paths, Any any, Run run) {
  if (threadIdx.x == 0) record.item = item;

  for (bool alone = false;; alone = true) {
    if (threadIdx.x == 0) record.first = pass.unit.first, record.count = pass.unit.count;
    const bool saw_nan = run(pass);
    if (!any(alone || (saw_nan && pass.first_node < pass.last_node))) return;

    Unit rows = record.item.unit;
    const int end = rows.first + rows.count;
    if (alone) rows.first = record.first + record.count;
    if (!any(rows.first < end)) return;  // the barrier also keeps the record until all have read it
    rows.count = lesser(p.group - rows.first % p.group, end - rows.first);
    pass = pass_for(p, record.item, rows, paths);
  }
}

}  // namespace samebits::cuda
