// gated_silu, gated_gelu, gated_sigmoid and tanh. A thread owns 16 bytes of one row.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {
namespace {

constexpr int kThreads = 128;
constexpr const char* kNames[] = {"gated_silu", "gated_gelu", "gated_sigmoid", "tanh"};

template <class T, bool kSaturates>
__global__ void __launch_bounds__(kThreads)
    gated_kernel(const __grid_constant__ GatedParams p, unsigned blocks_per_row) {
  constexpr int kStep = 16 / sizeof(T);
  const int64_t row = blockIdx.x / blocks_per_row;
  const int64_t column = (int64_t{blockIdx.x % blocks_per_row} * kThreads + threadIdx.x) * kStep,
                left = p.width - column;
  const T *gates = p.gate.row<T>(row), *ups = p.up.row<T>(row) + column;
  T* out = p.out.row<T>(row) + column;
  take_turn();

  const bool one_gate = kSaturates && p.one_gate;
  const Chunk<T> gate = Chunk<T>::load(gates + (one_gate ? 0 : column), one_gate ? 1 : left),
                 up = Chunk<T>::load(ups, left);
  Chunk<T> result;
#pragma unroll
  for (int i = 0; i < kStep; ++i) {
    result.values[i] =
        narrow<T>(!kSaturates                    ? gated(gate[i], up[i], p.kind == GatedParams::kGelu)
                  : p.kind == GatedParams::kTanh ? tanhf(gate[i])
                                                 : up[i] / (1.0f + expf(-(one_gate ? gate[0] : gate[i]))));
  }
  result.store(out, left);
}

}  // namespace

void launch(const Backend& backend, const GatedParams& p) {
  with_element(p.dtype, [&](auto element) {
    const int64_t blocks_per_row = ceil_div<int64_t>(p.width * sizeof element, kThreads * 16);
    const Grid grid{p.rows * blocks_per_row, kThreads, 0, Carveout::kLargest};
    const char* const op = kNames[p.kind];
    const unsigned across = blocks_per_row;
    p.kind >= GatedParams::kSigmoid
        ? launch_kernel<gated_kernel<decltype(element), true>>(op, backend, grid, p, across)
        : launch_kernel<gated_kernel<decltype(element), false>>(op, backend, grid, p, across);
  });
}

}  // namespace samebits::cuda
