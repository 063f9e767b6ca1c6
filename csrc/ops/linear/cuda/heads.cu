// head_linear, on any GPU and in any layout. In 16 bits a block runs linear's loop for many rows on a tile of one head.
#include "ops/linear/cuda/float32_dot.cuh"
#include "ops/linear/cuda/many_rows.cuh"

namespace samebits::cuda {
namespace {

using namespace many_rows;
constexpr int kRows = 64;

struct HeadMatrix {
  const HeadRows& weight;
  int head, outputs, inputs;
  bool aligned;

  template <class T>
  SAMEBITS_DEVICE const T* weight_row(int output) const {
    return weight.row<T>(0, head, output);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    heads_kernel(const __grid_constant__ HeadLinearParams p, Divisor across, Divisor down) {
  const int block = blockIdx.x, head = block / across / down;
  const int first_output = block % across * kOutputs, first_row = block / across % down * kRows;
  const auto row_at = [&](int i) { return p.x.row<T>(0, head, lesser(first_row + i, p.rows - 1)); };
  Sums<kRows> totals = {};
  multiply_tile<T, WeightFormat::kDense, kRows>(totals, HeadMatrix{p.weight, head, p.outputs, p.inputs, p.aligned},
                                                first_output + warp_id() * kFragment, row_at, [] { take_turn(); });
#pragma unroll
  for (int r = 0; r < kRows / 16; ++r) {
    const int row = first_row + first_warp_row<kRows>() + 8 * r + lane_id() / 4;
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const int output = first_output + first_warp_output() + 8 * o + lane_id() % 4 * 2;
      if (row >= p.rows || output >= p.outputs) continue;
      const float* const pair = totals[r / 2][o] + r % 2 * 2;
      T* const out = p.out.row<T>(0, head, row) + output;
      if (p.out_aligned) {
        *reinterpret_cast<uint32_t*>(out) = pack_pair<T>(pair[0], pair[1]);
      } else {
        out[0] = narrow<T>(pair[0]);
        if (output + 1 < p.outputs) out[1] = narrow<T>(pair[1]);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads) heads_float32_kernel(const __grid_constant__ HeadLinearParams p) {
  const int head = blockIdx.x / p.rows, row = blockIdx.x % p.rows;
  take_turn();
  for (int output = warp_id(); output < p.outputs; output += kWarps) {
    const float result = warp_dot(p.x.row<float>(0, head, row), p.weight.row<float>(0, head, output), p.inputs);
    if (lane_id() == 0) p.out.row<float>(0, head, row)[output] = result;
  }
}

}  // namespace

void launch(const Backend& backend, const HeadLinearParams& p) {
  if (p.dtype == DType::kFloat32)
    return launch_kernel<heads_float32_kernel>("head_linear", backend, {int64_t{p.heads} * p.rows, kThreads}, p);
  const int across = ceil_div(p.outputs, kOutputs), down = ceil_div(p.rows, kRows);
  with_16_bits(p.dtype, [&](auto element) {
    launch_kernel<heads_kernel<decltype(element)>>("head_linear", backend,
                                                   {int64_t{p.heads} * across * down, kThreads, kSharedBytes}, p,
                                                   Divisor::of(across), Divisor::of(down));
  });
}

}  // namespace samebits::cuda
