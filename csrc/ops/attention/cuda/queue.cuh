// attention's queue kernel, for Hopper: any mix of decode rows, verify passes and prompts, in one launch.
//
// A block stays on its SM, and takes the items of the plan kernel (queue_plan.cu) from a queue that all blocks share
// (queue_tasks.cuh). One warp group streams queries, keys and values into shared memory (queue_producers.cuh), and two
// compute with wgmma (queue_rows.cuh). At the end they fold the rows that were cut into parts (queue_fold.cuh).
//
// A tensor-core element has the same bits from wgmma as from mma.sync, whichever side each operand takes, so this and
// the decode kernel give one result. ops/attention/runs.h has the order of sums.
#pragma once

#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/queue_fold.cuh"
#include "ops/attention/cuda/queue_producers.cuh"
#include "ops/attention/cuda/queue_rows.cuh"

namespace samebits::cuda {

// A consumer holds two sets of 64 accumulators, the scores and the weights. Together these fill the SM's 65,536.
inline constexpr int kConsumerRegisters = 224, kProducerRegisters = 56;

template <class S>
__global__ void __launch_bounds__(kQueueThreads, 1)
    queue_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<QueueShared<S>*>(memory);
  const int producer = uniform_warp_id() - kConsumerWarps;
  let_next_kernel_start();
  if (maps.box_keys != 0 && threadIdx.x < 2) prefetch_map(maps.sides[threadIdx.x]);
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared.loaders));
  shared.init();

  if (producer >= 0) {
    lower_register_limit<kProducerRegisters>();
    if (producer >= 2) prefetch_tiles<S>(p, maps, producer - 2);
    __syncwarp();
    wait_for_earlier_kernels();
    if (producer == kKeys) {
      schedule_and_load_keys(p, maps, shared);
    } else if (producer == kValues) {
      load_queries_and_values(p, maps, shared);
    } else {
      const int spare = producer - 2;
      spare == 0 ? load_cuts(p, shared) : clear_unowned_rows<typename S::Element>(p, blockIdx.x, gridDim.x);
      __syncwarp();
      if constexpr (S::kFloat8) spare == 0 ? widen_tiles<S, kKeys>(p, shared) : widen_tiles<S, kValues>(p, shared);
    }
  } else {
    raise_register_limit<kConsumerRegisters>();
    wait_for_earlier_kernels();
    const int group = (producer + kConsumerWarps) / 4;
    if (group == 1) pass_turn(group);
    RingCursors cursors;
    for_each_task(shared, shared.queries_loaded, [&](Task& task, bool works, RingCursor at) {
      if (works) QueueRows<S>(p, maps, shared, task, at.stage, group, cursors).run();
    });
    fold_cut_rows(p, shared);
  }
}

template <class S>
void launch_queue_instance(const Backend& backend, const AttentionParams& p) {
  static_assert(sizeof(QueueShared<S>) <= 227 * 1024);
  const Grid grid{p.launch.blocks, kQueueThreads, sizeof(QueueShared<S>), Carveout::kLargest};
  launch_kernel<queue_kernel<S>>("attention", backend, grid, p,
                                 CacheMaps::of<typename S::template Loaded<kKeys>>(backend, p));
}

template <class T, class Stored>
void launch_queue(const Backend& backend, const AttentionParams& p) {
  const int columns = p.launch.queue.columns;
  if (columns == 64) return launch_queue_instance<QueueShape<T, Stored, 64, 64>>(backend, p);
  if (columns == 256) return launch_queue_instance<QueueShape<T, Stored, 256, 256>>(backend, p);
  if constexpr (sizeof(Stored) == 2) {
    if (p.cache.k.width > 128) return launch_queue_instance<QueueShape<T, Stored, 192, 128>>(backend, p);
  }
  launch_queue_instance<QueueShape<T, Stored, 128, 128>>(backend, p);
}

}  // namespace samebits::cuda
