// rmsnorm and add_rmsnorm. A block owns one row, and its size depends on the width alone.
//
// Order of sums: the row is cut into chunks of 8 columns, dealt round-robin to up to 512 threads. A thread's squares
// are one chain of fused multiply-adds, ascending; block_sum() adds the threads.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {
namespace {

constexpr int kMaxThreads = 512;

// The columns that are normalised: x, or the residual once x is added to it.
template <class T>
SAMEBITS_DEVICE Columns<T> read_and_add(const T* x, T* residual, int64_t column, int64_t width) {
  Columns<T> values = Columns<T>::load(x + column, width - column);
  if (residual) {
    const Columns<T> old = Columns<T>::load(residual + column, width - column);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values.values[i] = narrow<T>(old[i] + values[i]);
    values.store(residual + column, width - column);
  }
  return values;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) rmsnorm_kernel(const __grid_constant__ RmsnormParams p) {
  const T *x = p.x.row<T>(blockIdx.x), *weights = static_cast<const T*>(p.weight);
  T* residual = p.residual.data ? p.residual.row<T>(blockIdx.x) : nullptr;
  T* out = p.out.row<T>(blockIdx.x);
  const int first = threadIdx.x * kColumns, step = blockDim.x * kColumns;
  __shared__ uint32_t sink;
  let_next_kernel_start();
  if (first < p.width) prefetch_line(weights + first);  // in a model, all else that it reads is in L2
  touch_arguments(p, sink);
  wait_for_earlier_kernels();

  // The first chunk stays in registers, so a row of up to 4,096 makes one trip to memory.
  Columns<T> weight = Columns<T>::load(weights + first, p.width - first);
  Columns<T> values = read_and_add(x, residual, first, p.width);
  float squares = add_squares(0.0f, values);
  for (int64_t column = first + step; column < p.width; column += step) {
    squares = add_squares(squares, read_and_add(x, residual, column, p.width));
  }
  const float root = root_mean(block_sum(squares), p.width, p.eps);

  for (int64_t column = first; column < p.width; column += step) {
    if (column != first) {
      weight = Columns<T>::load(weights + column, p.width - column);
      values = Columns<T>::load((residual ? residual : x) + column, p.width - column);
    }
    normalize(values, root, weight, p.weight_offset);
    values.store(out + column, p.width - column);
  }
}

}  // namespace

void launch(const Backend& backend, const RmsnormParams& p) {
  const int threads = round_up(clamp_to_int(ceil_div<int64_t>(p.width, kColumns), 1, kMaxThreads), kWarp);
  with_element(p.dtype, [&](auto element) {
    launch_kernel<rmsnorm_kernel<decltype(element)>>("rmsnorm", backend, {p.rows, threads, 0, Carveout::kLargest}, p);
  });
}

}  // namespace samebits::cuda
