// Folds the partials of the jobs that were cut, left to right. A warp takes 128 columns of one row, or of four.
//
// The plan is read before the wait: the previous kernel lets this one start only after its own.
#include "core/cuda/barriers.cuh"
#include "ops/attention/cuda/partials.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/partials.cuh"
#include "ops/mla/cuda/split_plan.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = WorkQueue::kMaxCutSequences / kWarp, kBlocksPerSm = 3, kColumns = 128;

template <class T, int kRows>
SAMEBITS_DEVICE void fold_rows(const MlaParams& p, const CutSequence& cut, int fold, int first_column) {
  constexpr int kThreads = kWarp / kRows;
  const int columns = p.value_dim(), row = fold * kRows + lane_id() / kThreads, partials = uniform(cut.partials);
  const unsigned partial_floats = cut.rows * partial_row_floats(columns);
  const float* first = QueueHead::pool_row(p.rows, cut.first_pool_row + lesser(row, cut.rows - 1));
  const RowIndex index = RowIndex::of_folded(p.rows, cut.batch, cut.first_row, 0, row);
  wait_for_earlier_kernels();
  const FoldedRows<kRows, kColumns, 1, FlushingWeights> total(first, partial_floats, partials, columns, first_column);
  float top = -INFINITY;
  if (p.max_logits && first_column == 0) {
#pragma unroll 1
    for (int i = lane_id() % kThreads; i < partials; i += kThreads)
      top = fmaxf(top, __ldcg(&reinterpret_cast<const RowHeader*>(first + i * partial_floats + columns)->top));
    top = warp_max<1, kThreads / 2>(top);
  }
  if (row >= cut.rows) return;
  const OutputRow<T> out(p.rows, index, 0, total.base(), total.sum());
  total.for_each_piece([&](int place, const float* values) {
    if (p.launch.narrow) {
#pragma unroll
      for (int i = 0; i < 4; ++i) out.store(narrow_column_at(place) + i % 2 * 8 + i / 2 * 128, values[i]);
    } else {
      out.store_pair(wide_column_at(place, columns), values),
          out.store_pair(wide_column_at(place, columns) + 8, values + 2);
    }
  });
  if (first_column == 0 && lane_id() % kThreads == 0) report_row<T>(p, index, {total.base(), total.sum(), top});
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm) fold_kernel(const __grid_constant__ MlaParams p) {
  __shared__ CutSequence cuts[WorkQueue::kMaxCutSequences];
  __shared__ int all_folds;
  __shared__ uint32_t unused;
  let_next_kernel_start();
  touch_arguments(p, unused);
  const bool split = p.rows.launch.schedule == AttentionSchedule::kSplit;
  if (!split) {
    const QueueHead& head = QueueHead::of(p.rows);
    const int4* words = reinterpret_cast<const int4*>(&head.cuts[threadIdx.x]);
    const int4 cut[2] = {__ldcg(words), __ldcg(words + 1)};
    if (threadIdx.x == 0) all_folds = __ldcg(&head.counts.folds);
    memcpy(&cuts[threadIdx.x], cut, sizeof cut);
  } else if (uniform_warp_id() == 0) {
    const CutJob job = SplitPlan(p, SplitPlan::read_job(p)).job;
    const int folds = job.folds(p), end = warp_running_sum(folds);
    cuts[lane_id()] = job.for_folding(p, end - folds);
    if (lane_id() == kWarp - 1) all_folds = end;
  }
  __syncthreads();

  const int chunks = p.value_dim() / kColumns, shares = uniform(all_folds) * chunks;
#pragma unroll 1
  for (int share = uniform_warp_id() * gridDim.x + blockIdx.x; share < shares; share += gridDim.x * kWarps) {
    const int fold = share / chunks, first_column = share % chunks * kColumns;
    const CutSequence& cut = cuts[cut_with_fold(cuts, split ? kMaxSplitJobs : WorkQueue::kMaxCutSequences, fold)];
    uniform(CutSequence::fold_rows(cut.rows, cut.partials)) == 1
        ? fold_rows<T, 1>(p, cut, fold - cut.first_fold, first_column)
        : fold_rows<T, 4>(p, cut, fold - cut.first_fold, first_column);
  }
  wait_for_earlier_kernels();
}

}  // namespace

void launch_mla_fold(const Backend& backend, const MlaParams& p) {
  const int64_t rows = int64_t{p.rows.row_offsets ? 1 : p.rows.sequences} * p.rows.rows * p.rows.group;
  const int64_t blocks = ceil_div<int64_t>(rows * p.value_dim(), kColumns * kWarps);
  const Grid grid{lesser<int64_t>(blocks, kBlocksPerSm * backend.sm_count), kWarps * kWarp, 0, Carveout::kLargest};
  with_16_bits(p.rows.dtype,
               [&](auto element) { launch_kernel<fold_kernel<decltype(element)>>("mla_attention", backend, grid, p); });
}

}  // namespace samebits::cuda
