// Folds the split schedule's partials, left to right. A warp owns 8 columns of 16 rows.
//
// Its time is latency, so a whole batch of partials is loaded at once. The lengths are read before the wait:
// the kernel in front lets this one start only after its own.
#include "cuda/attention/output.cuh"
#include "cuda/mla/kernels.cuh"
#include "cuda/mla/shape.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4, kBatch = 24;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 2) fold_kernel(const __grid_constant__ MlaParams p) {
  const MlaWorkspace& space = p.launch.workspace;
  const int blocks_per_warp_state = space.columns / (8 * kWarps), warp_state = blockIdx.x / blocks_per_warp_state;
  const int column = (blockIdx.x % blocks_per_warp_state * kWarps + warp_id()) * 8;
  const int index = warp_state / space.row_warps, row_warp = warp_state % space.row_warps;
  let_next_kernel_start();
  const MlaUnit unit = read_mla_unit(p, index);
  float* const first_partial =
      space.unit_state(index * p.launch.max_chains) + row_warp * MlaWorkspace::warp_floats(space.columns);
  RowIndex rows[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int folded = unit.first + row_warp * kWarpRows + warp_row(r);
    rows[r] = RowIndex::of_folded(p.rows, unit.sequence.batch, unit.sequence.first_row, 0, folded);
  }
 wait_for_earlier_kernels();
  if (unit.chains == 1 || row_warp * kWarpRows >= unit.count) return;  // a lone chain wrote the output itself

  float4 header = empty_header(), values{};
  const WarpState state(first_partial, space.columns);
  const float4 *next_header = state.header(0), *next_values = state.values(column);
  const int stride = static_cast<int>(space.state_floats() / 4);
#pragma unroll 1
  for (int left = unit.chains; left > 0; left -= kBatch) {
    float4 headers[kBatch], parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next_header += stride, next_values += stride) {
      headers[i] = i < left ? __ldcg(next_header) : empty_header();
      parts[i] = i < left ? __ldcg(next_values) : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 8 == 0 && i >= left) break;
      const TwoRowFold fold(header, headers[i]);
      header = fold.header(header, headers[i]);
      values = fold.values(values, parts[i]);
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (row_warp * kWarpRows + warp_row(r) >= unit.count) continue;
    const OutputRow<T> out(p.rows, rows[r], 0, r ? header.z : header.x, r ? header.w : header.y);
    out.store_pair(column + accumulator_column(0), r ? values.z : values.x, r ? values.w : values.y);
    if (column == 0 && lane_id() % 4 == 0) out.store_lse();
  }
}

}  // namespace

void launch_mla_fold(const Backend& backend, const MlaParams& p) {
  const MlaWorkspace& space = p.launch.workspace;
  const Grid grid{int64_t{p.rows.launch.units} * space.row_warps * space.columns / (8 * kWarps), kWarps * kWarp,
                  0, Carveout::kLargest};
  if (p.rows.dtype == DType::kFloat16) {
    launch_kernel<fold_kernel<half>>("mla_attention", backend, grid, p);
  } else {
    launch_kernel<fold_kernel<bfloat16>>("mla_attention", backend, grid, p);
  }
}

}  // namespace samebits::cuda
