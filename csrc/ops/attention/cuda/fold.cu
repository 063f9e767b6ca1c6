// Finishes the rows that the decode kernel cut into parts. A warp owns 32 or 64 columns of one row.
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/partials.cuh"
#include "ops/attention/cuda/work_item.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;

template <class T, int kColumns>
__global__ void __launch_bounds__(kWarps* kWarp, kColumns == 1 ? 4 : 3)
    fold_kernel(const __grid_constant__ AttentionParams p) {
  const PartialPool& pool = p.launch.pool;
  const unsigned task = blockIdx.x * kWarps + uniform_warp_id(), warps_per_row = pool.columns / (kWarp * kColumns);
  const int first_column = task % warps_per_row * kWarp * kColumns, row = task / warps_per_row % pool.rows;
  const int job = task / warps_per_row / pool.rows, kv_head = job % p.cache.heads, slot = job / p.cache.heads;

  __shared__ uint32_t unused;
  let_next_kernel_start();
  touch_arguments(p, unused);
  // Under the split schedule, the lengths give a guess at the slot's entry, so the loads need not wait for it.
  int first = slot * pool.depth, count = 0;
  if (kStartsEarly && p.launch.schedule == AttentionSchedule::kSplit && slot < pool.slots) {
    const Unit unit = unit_at(p, slot, p.launch.row_tile);
    if (row < unit.count) count = cut_of(p, unit, p.launch.parts, pool.depth).partials(p.launch.runs);
    count = __shfl_sync(kFullMask, count, 0);
  }
  wait_for_earlier_kernels();
  if (slot >= pool.slots) return clear_unowned_rows<T>(p);

  const PoolEntry entry = pool.directory()[slot];
#pragma unroll 1
  for (;; first = entry.first_partial, count = entry.partials) {
    const FoldedRows<1, kWarp * kColumns, 2> total(pool.partial(first, kv_head, row), pool.partial_floats(), count,
                                                   pool.columns, first_column);
    if (row >= entry.count) return;
    if (count != entry.partials) continue;
    return total.template store<T>(p, RowIndex::of_folded(p, entry.batch, entry.first_row, kv_head, entry.first + row),
                                   kv_head);
  }
}

template <class T, int kColumns>
void launch_instance(const Backend& backend, const AttentionParams& p, int64_t rows) {
  const int64_t folding = ceil_div<int64_t>(rows * p.launch.pool.columns, kWarps * kWarp * kColumns);
  // Blocks of their own clear a ragged call's padding rows, so that it adds nothing to the latency.
  const Grid grid{folding + (p.row_offsets ? kClearingBlocks : 0), kWarps * kWarp, 0, Carveout::kLargest};
  launch_kernel<fold_kernel<T, kColumns>>("attention", backend, grid, p);
}

}  // namespace

void launch_fold(const Backend& backend, const AttentionParams& p) {
  const PartialPool& pool = p.launch.pool;
  const int64_t rows = int64_t{pool.slots} * pool.heads * pool.rows;
  // Narrow warps are the quicker while an SM gets no more than one block of them.
  const bool wide = rows * pool.columns > kWarps * kWarp * backend.sm_count;
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    wide ? launch_instance<T, 2>(backend, p, rows) : launch_instance<T, 1>(backend, p, rows);
  });
}

}  // namespace samebits::cuda
