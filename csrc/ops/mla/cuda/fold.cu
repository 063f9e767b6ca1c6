// Folds the split schedule's partials, left to right. A thread owns two columns of one row.
//
// Its time is latency, so a whole batch of partials is loaded at once. The lengths are read before the wait:
// the previous kernel lets this one start only after its own.
#include "ops/attention/cuda/output.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4, kBlockColumns = 4 * kWarps, kBatch = kDefaultMlaLanes;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 3) fold_kernel(const __grid_constant__ MlaParams p) {
  const MlaWorkspace& space = p.launch.workspace;
  const int blocks_per_warp_state = space.columns / kBlockColumns, warp_state = blockIdx.x / blocks_per_warp_state;
  const int index = warp_state / space.row_warps, row_warp = warp_state % space.row_warps;
  // Each stored float4 is two columns of an upper row, and the same of a lower one.
  const int pair = blockIdx.x % blocks_per_warp_state * blockDim.x + threadIdx.x;
  const int lower = pair % 2, writer = pair / 2 % kWarp;
  const int row = row_warp * kWarpRows + writer / 4 + 8 * lower, column = pair / (2 * kWarp) * 8 + writer % 4 * 2;
  let_next_kernel_start();
  const MlaUnit unit = read_mla_unit(p, index);
  const float2* const partial = reinterpret_cast<const float2*>(space.unit_state(index * p.launch.max_chains) +
                                                                row_warp * MlaWorkspace::warp_floats(space.columns));
  const RowIndex out_row =
      RowIndex::of_folded(p.rows, unit.sequence.batch, unit.sequence.first_row, 0, unit.first + row);
  wait_for_earlier_kernels();
  if (unit.chains == 1 || row >= unit.count) return;  // a lone chain wrote the output itself

  float2 header{-INFINITY, 0}, values{};  // the header is the maximum and the sum
  const float2* next_header = partial + space.columns * kWarpRows / 2 + writer / 4 * 2 + lower;
  const float2* next_values = partial + pair;
  const int stride = static_cast<int>(space.state_floats() / 2);
#pragma unroll 1
  for (int left = unit.chains; left > 0; left -= kBatch) {
    float2 headers[kBatch], parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next_header += stride, next_values += stride) {
      headers[i] = i < left ? __ldcg(next_header) : float2{-INFINITY, 0};
      parts[i] = i < left ? __ldcg(next_values) : float2{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 8 == 0 && i >= left) break;
      const Fold fold(header.x, headers[i].x);
      header = {fold.max, fold(header.y, headers[i].y)};
      values = {fold(values.x, parts[i].x), fold(values.y, parts[i].y)};
    }
  }
  const OutputRow<T> out(p.rows, out_row, 0, header.x, header.y);
  out.store(column, values.x), out.store(column + 1, values.y);
  if (column == 0) out.store_lse();
}

}  // namespace

void launch_mla_fold(const Backend& backend, const MlaParams& p) {
  const MlaWorkspace& space = p.launch.workspace;
  const Grid grid{int64_t{p.rows.launch.units} * space.row_warps * space.columns / kBlockColumns, kWarps * kWarp, 0,
                  Carveout::kLargest};
  if (p.rows.dtype == DType::kFloat16) {
    launch_kernel<fold_kernel<half>>("mla_attention", backend, grid, p);
  } else {
    launch_kernel<fold_kernel<bfloat16>>("mla_attention", backend, grid, p);
  }
}

}  // namespace samebits::cuda
