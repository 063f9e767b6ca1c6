// Folds the partials of split units, left to right. A thread owns four columns of one row.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/output.cuh"

namespace samebits::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanesInFlight = 16;  // the kernel's time is the latency of these loads

template <class T>
__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ AttentionParams p) {
  const PartialPool& pool = p.launch.pool;
  const unsigned task = blockIdx.x * kThreads + threadIdx.x, quads = pool.columns / 4;
  const int column = task % quads * 4, row = task / quads % pool.rows;
  const int kv_head = task / quads / pool.rows % pool.heads, slot = task / quads / pool.rows / pool.heads;
  const float* partials = pool.partial(slot, kv_head, 0, row);
  take_turn();
  if (slot >= pool.slots) return;
  const PoolEntry entry = pool.directory()[slot];
  if (row >= entry.count) return;

  float max = -INFINITY, sum = 0, values[4] = {};
  for (int first = entry.first_lane; first < pool.lanes; first += kLanesInFlight) {
    float4 lane_values[kLanesInFlight];
    float2 lane_max_and_sum[kLanesInFlight];
#pragma unroll
    for (int i = 0; i < kLanesInFlight; ++i) {
      const float* partial = partials + lesser(first + i, pool.lanes - 1) * pool.lane_floats();
      lane_max_and_sum[i] = *reinterpret_cast<const float2*>(partial + pool.columns);
      lane_values[i] = *reinterpret_cast<const float4*>(partial + column);
    }
#pragma unroll
    for (int i = 0; i < kLanesInFlight; ++i) {
      if (first + i >= pool.lanes) continue;
      const Fold fold(max, lane_max_and_sum[i].x);
      max = fold.max;
      sum = fold(sum, lane_max_and_sum[i].y);
      values[0] = fold(values[0], lane_values[i].x);
      values[1] = fold(values[1], lane_values[i].y);
      values[2] = fold(values[2], lane_values[i].z);
      values[3] = fold(values[3], lane_values[i].w);
    }
  }

  const OutputRow<T> out(p, RowIndex::of_folded(p, entry.batch, entry.first_row, kv_head, entry.first + row), kv_head,
                         max, sum);
#pragma unroll
  for (int i = 0; i < 4; ++i) out.store(column + i, values[i]);
  if (column == 0) out.store_lse();
}

}  // namespace

void launch_fold(const Backend& backend, const AttentionParams& p) {
  const PartialPool& pool = p.launch.pool;
  const int64_t tasks = int64_t{pool.slots} * pool.heads * pool.rows * (pool.columns / 4);
  with_element(p.dtype, [&](auto element) {
    launch_kernel<fold_kernel<decltype(element)>>("attention", backend, {ceil_div<int64_t>(tasks, kThreads), kThreads},
                                                  p);
  });
}

}  // namespace samebits::cuda
