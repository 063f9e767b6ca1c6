// How a block of the decode kernel takes a work item through one pass or, rarely, several.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/tile_walk.cuh"
#include "ops/attention/cuda/work_item.cuh"

namespace samebits::cuda {

// What only the stores and the next pass need, in shared memory: in registers it would crowd out the main loop.
// Thread 0 writes it, so it may be read after any barrier that includes thread 0.
struct PassRecord {
  WorkItem item;
  int first, count;  // the pass's packed rows

  SAMEBITS_DEVICE RowIndex row_index(const AttentionParams& p, int row) const {
    return RowIndex::of_folded(p, item.unit.sequence.batch, item.unit.sequence.first_row, item.kv_head, first + row);
  }
};

// The whole block calls run(pass), first with the pass of all the item's rows. It returns whether the thread stored a
// NaN.
template <class Run>
SAMEBITS_DEVICE void for_each_pass(const AttentionParams& p, const WorkItem& item, Pass pass, PassRecord& record,
                                   const uint64_t* paths, Run run) {
  if (threadIdx.x == 0) record.item = item;

  for (bool alone = false;; alone = true) {
    if (threadIdx.x == 0) record.first = pass.unit.first, record.count = pass.unit.count;
    const bool saw_nan = run(pass);
    if (!__syncthreads_or(alone || (saw_nan && pass.has_several_queries()))) return;

    const Unit unit = record.item.unit;
    const Unit rows = query_alone(p, unit, alone ? record.first + record.count : unit.first, unit.first + unit.count);
    if (!__syncthreads_or(rows.count > 0)) return;  // the barrier also keeps the record until all have read it
    pass = Pass(p, rows, record.item.kv_head, record.item.tiles, paths);
  }
}

}  // namespace samebits::cuda
