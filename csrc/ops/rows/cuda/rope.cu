// rope. A warp owns up to four heads of one token; a thread works out a pair's angle once and turns it in each head.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadsPerWarp = 4;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope_kernel(const __grid_constant__ RopeParams p, unsigned blocks_per_token) {
  const unsigned token = blockIdx.x / blocks_per_token, rows = static_cast<unsigned>(p.rows);
  const int64_t batch = token / rows, row = token % rows;
  const int64_t first_head = (int64_t{blockIdx.x % blocks_per_token} * kWarps + warp_id()) * kHeadsPerWarp;
  const int heads = clamp_to_int(p.heads - first_head, 0, kHeadsPerWarp);
  const T* x = p.x.row<T>(batch, first_head, row);
  T* out = p.out.row<T>(batch, first_head, row);
  take_turn();

  const int64_t position = p.positions.at(batch, row);
  for (int pair = lane_id(); pair < p.pairs; pair += kWarp) {
    const int first = p.first_column(pair), second = p.second_column(pair);
    float a[kHeadsPerWarp], b[kHeadsPerWarp];
#pragma unroll
    for (int h = 0; h < kHeadsPerWarp; ++h) {
      a[h] = h < heads ? widen(x[h * p.x.head_stride + first]) : 0;
      b[h] = h < heads ? widen(x[h * p.x.head_stride + second]) : 0;
    }
    const Rotation rotation = Rotation::of(p, position, p.inv_freq[pair]);
#pragma unroll
    for (int h = 0; h < kHeadsPerWarp; ++h) {
      if (h >= heads) break;
      out[h * p.out.head_stride + first] = narrow<T>(rotation.first(a[h], b[h]));
      out[h * p.out.head_stride + second] = narrow<T>(rotation.second(a[h], b[h]));
    }
  }
  for (int column = 2 * p.pairs + lane_id(); column < p.head_dim; column += kWarp) {
    for (int h = 0; h < heads; ++h) out[h * p.out.head_stride + column] = x[h * p.x.head_stride + column];
  }
}

}  // namespace

void launch(const Backend& backend, const RopeParams& p) {
  const int64_t blocks_per_token = ceil_div<int64_t>(p.heads, kWarps * kHeadsPerWarp);
  with_element(p.dtype, [&](auto element) {
    launch_kernel<rope_kernel<decltype(element)>>("rope", backend,
                                                  {p.batch * p.rows * blocks_per_token, kWarps * kWarp}, p,
                                                  static_cast<unsigned>(blocks_per_token));
  });
}

}  // namespace samebits::cuda
