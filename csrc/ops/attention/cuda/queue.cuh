// attention's queue kernel, for Hopper: any mix of decode rows, verify passes and prompts, in one launch.
//
// A block stays on its SM. It plans the call (queue_plan.cuh), and then takes items from a queue that all blocks share
// (queue_tasks.cuh). One warp group streams queries, keys and values into shared memory (queue_producers.cuh), and two
// compute with wgmma (queue_rows.cuh). At the end they fold their share of the rows that were cut into parts.
//
// A tensor-core element has the same bits from wgmma as from mma.sync, whichever side each operand takes, so this and
// the decode kernel give one result. ops/attention/runs.h has the order of sums.
#pragma once

#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/queue_producers.cuh"
#include "ops/attention/cuda/queue_rows.cuh"

namespace samebits::cuda {

// A consumer holds two sets of 64 accumulators, the scores and the weights. Together these fill the SM's 65,536.
inline constexpr int kConsumerRegisters = SB_REGS, kProducerRegisters = 504 - 2 * SB_REGS;
// What a block asks L2 for before its turn: about what memory delivers between one kernel's last read and this one's.
inline constexpr int kQueuePrefetchBytes = 96 * 1024;

// Every item has been taken by a block that is running, so these waits end even if not all blocks have started.
template <class S>
SAMEBITS_DEVICE void fold_cut_rows(const AttentionParams& p, const QueuePlan& plan) {
  constexpr int kColumns = lesser(S::kValueDim, 128), kWarpsPerRow = S::kValueDim / kColumns;
  const WorkQueue& queue = p.launch.queue;
  const int warps = gridDim.x * kConsumerWarps;
  int finished = -1;
#pragma unroll 1
  for (int task = warp_id() * gridDim.x + blockIdx.x; task < plan.folds * kWarpsPerRow; task += warps) {
    const int fold = task / kWarpsPerRow;
    const int index = warp_search(plan.cut_count, fold, [&](int i) { return plan.cuts[i].first_fold; });
    const QueuePlan::CutSequence& cut = plan.cuts[index];
    const Sequence s = plan.sequence(p, cut.sequence);
    const unsigned rows = s.rows * p.group, own = fold - cut.first_fold, kv_head = own / rows, row = own % rows;
    const int partials = plan.cut(p, s, index).partials(p.launch.runs);
    if (index != finished) wait_for_value(&queue.counters()->finished_items[index], plan.items_of(p, cut.entry));
    finished = index;
    __syncwarp();
    const FoldedRow<kColumns / kWarp> total(queue.pool_row(cut.first_pool_row + kv_head * partials * rows + row),
                                            rows * partial_row_floats(S::kValueDim), partials, S::kValueDim,
                                            task % kWarpsPerRow * kColumns);
    total.template store<typename S::Element>(p, RowIndex::of_folded(p, s.batch, s.first_row, kv_head, row), kv_head);
  }
}

// The first blocks' items are the queue's first, so whoever takes this one finds its keys in L2.
template <class S>
SAMEBITS_DEVICE void prefetch_item(const AttentionParams& p, const CacheMaps& maps, QueueShared<S>& shared, int side) {
  using Layout = typename S::template Loaded<kKeys>;
  Task& task = shared.tasks[side];
  prefetch_map(maps.sides[side]);
  if (p.parents || uniform(blockIdx.x >= item_count(p, shared.plan))) return;
  if (!describe_item(p, shared.plan, blockIdx.x, task)) return;
  __syncwarp();
  TileLoader<Layout>(p, maps, task.pass, side).prefetch(lesser(kQueuePrefetchBytes / (2 * Layout::kBytes), 4));
}

template <class S>
__global__ void __launch_bounds__(kQueueThreads, 1)
    queue_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<QueueShared<S>*>(memory);
  let_next_kernel_start();
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared.sources));
  shared.init();

  // The plan is made before the previous kernel has ended, and made again only if the lengths have changed since.
  int first_item = 0;
#pragma unroll 1
  for (bool early = true;; early = false) {
    if (!early) wait_for_earlier_kernels();
    if (!early && warp_id() == kConsumerWarps + kKeys) first_item = start_taking_item(p, true);
    if (has_plan(p) && shared.plan.read_lengths(p, !early)) QueuePlanner(p, shared.plan, shared.scratch()).run();
    fence_async_proxy();
    __syncthreads();
    if (!early) break;
    if (const int warp = uniform_warp_id(); warp < 2) prefetch_item(p, maps, shared, warp);
    __syncthreads();
  }

  const int producer = uniform_warp_id() - kConsumerWarps;
  if (producer >= 0) {
    lower_register_limit<kProducerRegisters>();
    if (producer == kKeys) {
      schedule_and_load_keys(p, maps, shared, first_item);
    } else if (producer == kValues) {
      load_queries_and_values(p, maps, shared);
    } else {
      clear_unowned_rows<typename S::Element>(p, 2 * blockIdx.x + producer - 2, 2 * gridDim.x);
      if constexpr (S::kFloat8) widen_tiles(p, shared, producer - 2);
    }
  } else {
    raise_register_limit<kConsumerRegisters>();
    RingCursor cursor;
    for_each_task(shared, shared.queries_loaded, [&](Task& task, bool works, RingCursor at) {
      if (works) QueueRows<S>(p, shared, task, at.stage, (producer + kConsumerWarps) / 4, cursor).run();
    });
    if (has_plan(p)) fold_cut_rows<S>(p, shared.plan);
  }
}

template <class S>
void launch_queue_instance(const Backend& backend, const AttentionParams& p) {
  static_assert(sizeof(QueueShared<S>) <= 227 * 1024 && sizeof(QueuePlanner::Scratch) <= sizeof QueueShared<S>::keys);
  // With no sequences there may be no items, yet there may be unowned rows to clear.
  const Grid grid{greater(p.launch.blocks, 1), kQueueThreads, sizeof(QueueShared<S>), Carveout::kLargest};
  launch_kernel<queue_kernel<S>>("attention", backend, grid, p,
                                 CacheMaps::of<typename S::template Loaded<kKeys>>(backend, p));
}

template <class T, class Stored>
void launch_queue(const Backend& backend, const AttentionParams& p) {
  const int columns = p.launch.queue.columns;
#ifndef SB_ONE
  if (columns == 64) return launch_queue_instance<QueueShape<T, Stored, 64, 64>>(backend, p);
  if (columns == 256) return launch_queue_instance<QueueShape<T, Stored, 256, 256>>(backend, p);
  if constexpr (sizeof(Stored) == 2) {
    if (p.cache.k.width > 128) return launch_queue_instance<QueueShape<T, Stored, 192, 128>>(backend, p);
  }
#endif
  launch_queue_instance<QueueShape<T, Stored, 128, 128>>(backend, p);
}

}  // namespace samebits::cuda
