// linear in float32, without tensor cores. A warp owns two outputs and up to 16 rows.
//
// Order of sums: the input axis is cut into chunks of 4, dealt round-robin to the 32 threads. A thread is one chain of
// fused multiply-adds, ascending; warp_sum() adds the threads, and the bias comes last.
#include "core/cuda/reduce.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kOutputs = 2;

template <int kRows>
__global__ void __launch_bounds__(kWarps* kWarp)
    float32_kernel(const __grid_constant__ LinearParams p, unsigned row_tiles) {
  const int first_row = blockIdx.x % row_tiles * kRows, rows = lesser(p.rows - first_row, kRows);
  const int first_output = (blockIdx.x / row_tiles * kWarps + warp_id()) * kOutputs;
  __shared__ const float* x[kRows];
  if (threadIdx.x < rows) x[threadIdx.x] = p.x.row<float>(first_row + threadIdx.x);
  __syncthreads();
  take_turn();

  float sums[kRows][kOutputs] = {};
  for (int column = 4 * lane_id(); column < p.inputs; column += 4 * kWarp) {
    Chunk<float> weights[kOutputs];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      weights[o] =
          Chunk<float>::load(p.weight_row<float>(lesser(first_output + o, p.outputs - 1)) + column, p.inputs - column);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows) break;
      const Chunk<float> inputs = Chunk<float>::load(x[r] + column, p.inputs - column);
#pragma unroll
      for (int i = 0; i < 4 * kOutputs; ++i)
        sums[r][i / 4] = fmaf(inputs[i % 4], weights[i / 4][i % 4], sums[r][i / 4]);
    }
  }

  float own = 0;  // thread kOutputs * r + o stores row r's output o
#pragma unroll
  for (int i = 0; i < kRows * kOutputs; ++i) {
    const float total = warp_sum(sums[i / kOutputs][i % kOutputs]);
    if (lane_id() == i) own += total;
  }
  const int row = lane_id() / kOutputs, output = first_output + lane_id() % kOutputs;
  if (row < rows && output < p.outputs)
    p.out.row<float>(first_row + row)[output] = finish_output<float>(p, output, own);
}

template <int kRows>
void launch_instance(const Backend& backend, const LinearParams& p) {
  const unsigned row_tiles = ceil_div(p.rows, kRows);
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, kWarps * kOutputs), kWarps * kWarp};
  launch_kernel<float32_kernel<kRows>>("linear", backend, grid, p, row_tiles);
}

}  // namespace

void launch_float32(const Backend& backend, const LinearParams& p) {
  p.rows <= 2 ? launch_instance<2>(backend, p) : launch_instance<kFewRows>(backend, p);
}

}  // namespace samebits::cuda
