// The queue kernel's scheduler: one warp takes items from the queue, and turns them into tasks.
#pragma once

#include "ops/attention/cuda/queue_shape.cuh"

namespace samebits::cuda {

SAMEBITS_DEVICE bool has_plan(const AttentionParams& p) { return p.launch.schedule == AttentionSchedule::kMixed; }

SAMEBITS_DEVICE int item_count(const AttentionParams& p, const QueuePlan& plan) {
  return has_plan(p) ? plan.items : p.launch.units * p.cache.heads;
}

// Only lane 0's answer counts, and it does not wait for that.
SAMEBITS_DEVICE int start_taking_item(const AttentionParams& p, bool first) {
  if (p.launch.queue.counter_bytes == 0) return first ? blockIdx.x : INT_MAX;
  return lane_id() == 0 ? atomicAdd(&p.launch.queue.counters()->next_item, 1) : 0;
}

SAMEBITS_DEVICE void load_paths(const AttentionParams& p, const Sequence& sequence, uint64_t* paths) {
  const auto parent_of = [&](int node) { return p.parents.at(sequence.batch, sequence.first_row + node); };
  const int nodes = uniform(sequence.rows);
  // A parent is an earlier row, so each node adds itself to a path that is already there.
#pragma unroll 1
  for (int first = 0; first < nodes; first += kWarp) {
    const int own = first + lane_id() < nodes ? clamp_to_int(parent_of(first + lane_id()), -1, kMaxTreeNodes) : -1;
#pragma unroll 1
    for (int node = first; node < lesser(first + kWarp, nodes); ++node) {
      const int parent = __shfl_sync(kFullMask, own, node);
      if (lane_id() == 0) paths[node] = uint64_t{1} << node | (parent >= 0 && parent < node ? paths[parent] : 0);
    }
  }
  __syncwarp();
}

// By a whole warp. Returns false for an item that has no rows. Heads vary fastest, so the blocks that read one token's
// heads run together, and a sequence's units run last to first, since its last rows see the most keys.
SAMEBITS_DEVICE bool describe_item(const AttentionParams& p, const QueuePlan& plan, int item, Task& task) {
  Unit unit;
  int cut_index = -1, part = 0;
  if (has_plan(p)) {
    const QueuePlan::Entry entry =
        plan.entries[warp_search(p.sequences, item, [&](int i) { return plan.entries[i].first_item; })];
    unit.sequence = plan.sequence(p, entry.sequence);
    const unsigned rows = unit.sequence.rows * p.group, units = plan.units_of(rows);
    const unsigned place = (item - entry.first_item) / p.cache.heads;
    cut_index = entry.cut;
    part = units == 1 ? place : place / units;
    unit.first = ((part + 1) * units - 1 - place) * plan.row_tile;
    unit.count = lesser<int>(rows - unit.first, plan.row_tile);
  } else {
    const int index = p.launch.units - 1 - item / p.cache.heads;
    const auto start = [&](int i) { return first_ragged_unit(row_offset(p, i), i, p.group, kTallRowTile); };
    unit.sequence =
        read_sequence(p, p.row_offsets ? warp_search(p.sequences, index, start) : index / p.launch.units_per_sequence);
    unit = unit_within(p, unit.sequence, index, kTallRowTile);
    // Lengths that are being written may look different to each thread.
    if (__any_sync(kFullMask, unit.count == 0)) return false;
  }
  if (uniform(unit.sequence.tree)) load_paths(p, unit.sequence, task.paths);

  if (lane_id() == 0) {
    const int kv_head = item % p.cache.heads;  // every sequence has a multiple of the heads
    TileSpan tiles = unit_keys(p, unit).walked_tiles();
    if (cut_index >= 0) {
      const Cut cut = plan.cut(p, unit.sequence, cut_index);
      tiles = cut.part(p.launch.runs, part);
      task.partial_rows = unit.sequence.rows * p.group;
      const int partial = kv_head * cut.partials(p.launch.runs) + cut.partial_at(p.launch.runs, tiles.begin);
      task.first_partial_row = plan.cuts[cut_index].first_pool_row + partial * task.partial_rows;
    }
    Pass pass(p, unit, kv_head, tiles, task.paths);
    // Rows that may run again alone can load keys that only other units see, and then whole tiles go by TMA.
    if (pass.has_several_queries()) pass.keys = QueuePlan::keys_of(p, unit.sequence);
    task.pass = pass;
    task.unit_end = unit.first + unit.count;
    task.alone = false, task.folds = part == 0, task.cut = cut_index;
  }
  return true;
}

class Scheduler {
 public:
  // `first_item` is from start_taking_item().
  SAMEBITS_DEVICE Scheduler(const AttentionParams& p, const QueuePlan& plan, int first_item)
      : p_(p), plan_(plan), item_(first_item) {}

  // Refills a task that all have finished. The block stops once the `other` task cannot need another pass either.
  SAMEBITS_DEVICE Task::Kind refill(Task& task, const Task& other) {
    if (!holds_item_) item_ = start_taking_item(p_, false);
    holds_item_ = true;
    const bool worked = uniform(task.kind == Task::kWork);
    const bool works = (worked && run_again(task)) || take_item(task, worked);
    const Task::Kind kind = works ? Task::kWork : other.kind == Task::kWork ? Task::kNothing : Task::kStop;
    __syncwarp();
    if (lane_id() == 0) task.kind = kind, task.saw_nan = 0;
    __syncwarp();
    return static_cast<Task::Kind>(uniform(kind));
  }

 private:
  SAMEBITS_DEVICE bool run_again(Task& task) const {
    const Unit last = task.pass.unit;
    if (!uniform(task.alone || (task.saw_nan && task.pass.has_several_queries()))) return false;
    const Unit rows = query_alone(p_, last, last.first + (task.alone ? last.count : 0), task.unit_end);
    if (uniform(rows.count <= 0)) return false;
    __syncwarp();
    if (lane_id() == 0) task.pass = Pass(p_, rows, task.pass.kv_head, task.pass.tiles, task.paths), task.alone = true;
    return true;
  }

  SAMEBITS_DEVICE bool take_item(Task& task, bool worked) {
    __syncwarp();
    if (worked && lane_id() == 0 && task.cut >= 0)
      publish_one_more(&p_.launch.queue.counters()->finished_items[task.cut]);
#pragma unroll 1
    for (;; item_ = start_taking_item(p_, false)) {
      const int item = __shfl_sync(kFullMask, item_, 0);
      if (uniform(item >= item_count(p_, plan_))) return false;
      if (describe_item(p_, plan_, item, task)) break;
    }
    holds_item_ = false;
    return true;
  }

  const AttentionParams& p_;
  const QueuePlan& plan_;
  int item_;
  bool holds_item_ = true;
};

}  // namespace samebits::cuda
