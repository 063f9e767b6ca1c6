// The plan kernel: one block turns the lengths into the queue kernel's list of items.
//
// It plans before the previous kernel has ended, and again only if the lengths have changed since. The queue kernel
// leaves it an SM for that.
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/queue_items.cuh"
#include "ops/attention/cuda/queue_planner.cuh"

namespace samebits::cuda {
namespace {

// `tiles` are those that the unit walks.
SAMEBITS_DEVICE Item item_of(const AttentionParams& p, const Unit& unit, TileSpan tiles, int value_half) {
  Item item{};
  if (unit.count == 0) return item;
  item.pass = Pass(p, unit, 0, tiles, nullptr);
  item.may_leak = item.pass.has_several_queries() || unit.sequence.tree;
  // Rows that may run again alone can load keys that only other units see, and then whole tiles go by TMA.
  if (item.may_leak) item.pass.keys = sequence_keys(p, unit.sequence);
  item.unit_end = unit.first + unit.count;
  item.cut = -1, item.value_half = value_half, item.folds = true;
  return item;
}

// Units run last to first, since a sequence's last rows see the most keys.
SAMEBITS_DEVICE Item unplanned_item(const AttentionParams& p, int index) {
  const int halves = p.launch.queue.value_halves();
  const Unit unit = read_unit(p, p.launch.units - 1 - index / halves, kTallRowTile);
  return item_of(p, unit, unit_keys(p, unit).walked_tiles(), index % halves);
}

SAMEBITS_DEVICE Item planned_item(const AttentionParams& p, const QueuePlan& plan, int index) {
  const QueuePlan::Entry& entry =
      plan.entries[last_start_at_or_before(p.sequences, index, [&](int i) { return plan.entries[i].first_item; })];
  Unit unit{plan.sequence(p, entry.sequence)};
  const RowTiles row_tiles = RowTiles::of(p, unit.sequence.rows * p.group, plan.tall);
  const int place = index - entry.first_item, part = place / row_tiles.items(), within = place % row_tiles.items();
  unit.first = (row_tiles.units - 1 - within / row_tiles.halves) * row_tiles.height;
  unit.count = lesser(unit.sequence.rows * p.group - unit.first, row_tiles.height);
  const int value_half = row_tiles.halves < p.launch.queue.value_halves() ? -1 : within % row_tiles.halves;
  if (entry.cut < 0) return item_of(p, unit, unit_keys(p, unit).walked_tiles(), value_half);

  const CutSequence& sequence = plan.cuts[entry.cut];
  const Cut cut{sequence_keys(p, unit.sequence).walked_tiles(), entry.first_end, entry.grain};
  const TileSpan tiles = cut.part(p.launch.runs, part);
  Item item = item_of(p, unit, tiles, value_half);
  item.cut = entry.cut, item.folds = part == 0;
  item.first_partial_row = sequence.first_pool_row + cut.partial_at(p.launch.runs, tiles.begin) * sequence.rows;
  item.head_rows = sequence.partials * sequence.rows;
  return item;
}

// The first items follow it, until the workspace may be written.
struct PlanShared {
  QueuePlan plan;
  QueuePlanner::Scratch scratch;
};
constexpr int kItemPieces = sizeof(Item) / sizeof(int4);

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ AttentionParams p, int held) {
  extern __shared__ __align__(16) char memory[];
  QueuePlan& plan = reinterpret_cast<PlanShared*>(memory)->plan;
  QueuePlanner::Scratch& scratch = reinterpret_cast<PlanShared*>(memory)->scratch;
  Item* const held_items = reinterpret_cast<Item*>(memory + sizeof(PlanShared));
  const bool planned = p.launch.schedule == AttentionSchedule::kMixed;
  const auto item_at = [&](int index) { return planned ? planned_item(p, plan, index) : unplanned_item(p, index); };
  let_next_kernel_start();

  // Turn 0 plans. Turn 1 writes that plan while it reads the lengths again, and only a change leads to a turn 2.
  QueueHead& head = QueueHead::of(p);
  QueueHead::Counts counts{};
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    if (turn == (planned ? 1 : 0)) wait_for_earlier_kernels();
    if (turn > 0 && threadIdx.x == 0) head.counts = counts, head.next_item = 0;
    if (threadIdx.x < counts.cuts)
      head.cuts[threadIdx.x] = plan.cuts[threadIdx.x], head.finished_items[threadIdx.x] = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < lesser(counts.items, held) * kItemPieces; i += kPlanThreads)
      reinterpret_cast<int4*>(head.items())[i] = reinterpret_cast<const int4*>(held_items)[i];
    if (turn == (planned ? 2 : 1) || (planned && !plan.read_lengths(p, turn > 0))) break;
    counts = planned ? QueuePlanner(p, plan, scratch).run()
                     : QueueHead::Counts{p.launch.units * p.launch.queue.value_halves(), 0, 0};
#pragma unroll 1
    for (int index = threadIdx.x; index < lesser(counts.items, held); index += kPlanThreads)
      held_items[index] = item_at(index);
    __syncthreads();
  }
#pragma unroll 1
  for (int index = held + threadIdx.x; index < counts.items; index += kPlanThreads)
    head.items()[index] = item_at(index);
}

}  // namespace

void launch_plan(const Backend& backend, const AttentionParams& p) {
  const int room = (p.launch.max_shared_bytes - sizeof(PlanShared)) / sizeof(Item);
  const int held = lesser(p.launch.units * p.launch.queue.value_halves() + 2 * p.launch.blocks, room);
  const int shared_bytes = sizeof(PlanShared) + held * sizeof(Item);
  launch_kernel<plan_kernel>("attention", backend, {1, kPlanThreads, shared_bytes, Carveout::kLargest}, p, held);
}

}  // namespace samebits::cuda
