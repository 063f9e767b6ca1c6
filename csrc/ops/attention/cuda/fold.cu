// Folds the partials of split units, left to right. A warp owns 32 or 128 columns of one row.
//
// Its time is latency, so all its partials are copied to shared memory at once, and only the multiply-adds run one
// after another: each thread works out one partial's pair of weights, from a running maximum across the warp.
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/output.cuh"

namespace samebits::cuda {
namespace {

constexpr int kBatch = 16;  // partials whose weights are worked out together

template <int kColumns>
struct alignas(4 * kColumns) Columns {
  float values[kColumns];
};

template <int kColumns>
struct alignas(16) Batch {
  Columns<kColumns> columns[kBatch][kWarp];
  float4 headers[kBatch];  // the maximum and the sum of weights, then padding
  PoolEntry entry;         // in a warp's first batch

  // `partials` is the warp's first column of the first partial. Past `count`, the batch is zeros.
  SAMEBITS_DEVICE void start_copy(const float* partials, const float* first_header, unsigned lane_floats, int count) {
    constexpr int kPieces = kWarp * kColumns / 4;
#pragma unroll
    for (int i = 0; i < kBatch * kPieces; i += kWarp) {
      const int partial = (i + lane_id()) / kPieces, piece = lane_id() % kPieces;
      copy_async<16>(shared_address(columns) + 16 * (i + lane_id()), partials + (partial * lane_floats + 4 * piece),
                     partial >= count);
    }
    if (lane_id() < kBatch)
      copy_async<16>(shared_address(&headers[lane_id()]), first_header + lane_id() * lane_floats, lane_id() >= count);
  }
};

template <int kColumns>
struct RowTotal {
  float max = -INFINITY, sum = 0;
  Columns<kColumns> columns{};

  SAMEBITS_DEVICE void fold_in(const Batch<kColumns>& batch, int count) {
    const auto max_of = [&](int i) { return i >= 0 && i < lesser(count, kBatch) ? batch.headers[i].x : -INFINITY; };
    float before = fmaxf(max_of(lane_id() - 1), max);
#pragma unroll
    for (int gap = 1; gap < kBatch; gap *= 2) before = fmaxf(before, __shfl_up_sync(kFullMask, before, gap));
    const Fold own(before, max_of(lane_id()));
    max = __shfl_sync(kFullMask, own.max, kBatch - 1);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const FoldWeights fold{__shfl_sync(kFullMask, own.earlier, i), __shfl_sync(kFullMask, own.later, i)};
      const Columns<kColumns> later = batch.columns[i][lane_id()];
      sum = fold(sum, batch.headers[i].y);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) columns.values[c] = fold(columns.values[c], later.values[c]);
    }
  }
};

template <class T, int kColumns>
__global__ void __launch_bounds__(4 * kWarp, 8) fold_kernel(const __grid_constant__ AttentionParams p) {
  extern __shared__ __align__(16) char memory[];
  const PartialPool& pool = p.launch.pool;
  Batch<kColumns>* batches = reinterpret_cast<Batch<kColumns>*>(memory) + warp_id() * ceil_div(pool.lanes, kBatch);
  const unsigned task = blockIdx.x * (blockDim.x / kWarp) + uniform_warp_id(),
                 warps_per_row = pool.columns / (kWarp * kColumns);
  const int first_column = task % warps_per_row * kWarp * kColumns, row = task / warps_per_row % pool.rows;
  const int chain = task / warps_per_row / pool.rows, kv_head = chain % p.cache.heads, slot = chain / p.cache.heads;
  const float* partials = pool.partial(slot, kv_head, 0, row);
  const unsigned lane_floats = pool.lane_floats();

  __shared__ uint32_t unused;
  let_next_kernel_start();
  touch_arguments(p, unused);
  wait_for_earlier_kernels();
  if (slot >= pool.slots) return clear_unowned_rows<T>(p);

  // The split schedule's partials all start at lane 0, so their copies need not wait for the directory.
  const PoolEntry* in_directory = pool.directory() + slot;
  int count = pool.lanes;
  if (p.launch.schedule != AttentionSchedule::kSplit) {
    const int rows = in_directory->count, first_lane = in_directory->first_lane;
    if (row >= rows) return;
    count -= first_lane;
    partials += first_lane * lane_floats;
  }
  if (lane_id() < sizeof(PoolEntry) / 16) {
    copy_async<16>(shared_address(&batches->entry) + 16 * lane_id(),
                   reinterpret_cast<const char*>(in_directory) + 16 * lane_id());
  }
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch, partials += kBatch * lane_floats) {
    batches[first / kBatch].start_copy(partials + first_column, partials + pool.columns, lane_floats, count - first);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();

  const PoolEntry entry = batches->entry;
  if (row >= entry.count) return;
  RowTotal<kColumns> total;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) total.fold_in(batches[first / kBatch], count - first);
  const RowIndex index = RowIndex::of_folded(p, entry.batch, entry.first_row, kv_head, entry.first + row);
  const OutputRow<T> out(p, index, kv_head, total.max, total.sum);
#pragma unroll
  for (int c = 0; c < kColumns; ++c) out.store(first_column + lane_id() * kColumns + c, total.columns.values[c]);
  if (first_column == 0 && lane_id() == 0) out.store_lse();
}

template <class T, int kColumns>
void launch_instance(const Backend& backend, const AttentionParams& p, int64_t rows) {
  const int batches = ceil_div(p.launch.pool.lanes, kBatch), warps = batches > 1 ? 1 : 4;
  const int64_t folding = ceil_div<int64_t>(rows * p.launch.pool.columns, warps * kWarp * kColumns);
  // Blocks of their own clear a ragged call's padding rows, so that it adds nothing to the latency.
  const Grid grid{folding + (p.row_offsets ? kClearingBlocks : 0), warps * kWarp,
                  warps * batches * static_cast<int>(sizeof(Batch<kColumns>)), Carveout::kLargest};
  launch_kernel<fold_kernel<T, kColumns>>("attention", backend, grid, p);
}

}  // namespace

void launch_fold(const Backend& backend, const AttentionParams& p) {
  const PartialPool& pool = p.launch.pool;
  const int64_t rows = int64_t{pool.slots} * pool.heads * pool.rows;
  // Narrow warps are the quicker while an SM gets no more than one block of them.
  const bool wide = pool.lanes <= kBatch && pool.columns >= 4 * kWarp && rows > backend.sm_count;
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    wide ? launch_instance<T, 4>(backend, p, rows) : launch_instance<T, 1>(backend, p, rows);
  });
}

}  // namespace samebits::cuda
