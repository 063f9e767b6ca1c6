// Folds the split schedule's partials, left to right. A warp owns 8 columns of 16 rows.
//
// Its time is latency, so a batch of partials is copied to shared memory at once. The lengths are read before the wait:
// the kernel in front lets this one start only after its own.
#include "cuda/attention/output.cuh"
#include "cuda/mla/kernels.cuh"
#include "cuda/mla/shape.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4, kMaxBatch = 32;

struct Partial {
  float4 values[kWarps][kWarp], header[kWarp / 4];
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) fold_kernel(const __grid_constant__ MlaParams p) {
  extern __shared__ __align__(16) char memory[];
  Partial* batch = reinterpret_cast<Partial*>(memory);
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

  float4 header{-INFINITY, 0, -INFINITY, 0}, values{};
#pragma unroll 1
  for (int first = 0; first < unit.chains; first += kMaxBatch) {
    const int count = lesser(unit.chains - first, kMaxBatch);
    if (first > 0) __syncthreads();
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const WarpState state(first_partial + (first + i) * space.state_floats(), space.columns);
      copy_async<16>(shared_address(&batch[i].values[warp_id()][lane_id()]), state.values(column));
      if (warp_id() == i % kWarps && lane_id() % 4 == 0)
        copy_async<16>(shared_address(&batch[i].header[lane_id() / 4]), state.header(0));
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const float4 later = batch[i].header[lane_id() / 4];
      const TwoRowFold fold(header, later);
      header = fold.header(header, later);
      values = fold.values(values, batch[i].values[warp_id()][lane_id()]);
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
                  lesser(p.launch.max_chains, kMaxBatch) * static_cast<int>(sizeof(Partial)), Carveout::kLargest};
  if (p.rows.dtype == DType::kFloat16) {
    launch_kernel<fold_kernel<half>>("mla_attention", backend, grid, p);
  } else {
    launch_kernel<fold_kernel<bfloat16>>("mla_attention", backend, grid, p);
  }
}

}  // namespace samebits::cuda
