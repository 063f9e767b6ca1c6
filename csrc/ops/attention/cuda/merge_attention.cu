// merge_attention. A warp owns one row, and adds the parts left to right under their largest LSE.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/attention/params.h"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;
static_assert(kMaxMergeParts <= kWarp, "a lane holds one part's weight");

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    merge_attention_kernel(const __grid_constant__ MergeAttentionParams p) {
  const int64_t task = blockIdx.x * kWarps + warp_id();
  const int64_t row = task % p.rows, head = task / p.rows % p.heads, batch = task / p.rows / p.heads;
  take_turn();
  if (batch >= p.batch) return;

  const float lse = lane_id() < p.parts ? *p.lses[lane_id()].row<float>(batch, head, row) : -INFINITY;
  const float top = warp_max(lse), weight = lse == -INFINITY ? 0 : expf(lse - top), total = warp_sum(weight);
  const unsigned with_keys = __ballot_sync(kFullMask, lse != -INFINITY);  // the other parts may hold anything
  for (int first = 0; first < p.head_dim; first += kWarp) {
    const int column = first + lane_id();
    float value = 0;
    for (int part = 0; part < p.parts; ++part) {
      const float part_weight = __shfl_sync(kFullMask, weight, part);
      if (column < p.head_dim && with_keys >> part & 1) {
        value = fmaf(widen(p.outs[part].row<T>(batch, head, row)[column]), part_weight, value);
      }
    }
    if (column < p.head_dim) p.out.row<T>(batch, head, row)[column] = narrow<T>(with_keys ? value / total : 0.0f);
  }
  if (lane_id() == 0) *p.lse.row<float>(batch, head, row) = top + logf(total);
}

}  // namespace

void launch(const Backend& backend, const MergeAttentionParams& p) {
  const Grid grid{ceil_div<int64_t>(p.batch * p.heads * p.rows, kWarps), kWarps * kWarp};
  with_element(p.dtype, [&](auto element) {
    launch_kernel<merge_attention_kernel<decltype(element)>>("merge_attention", backend, grid, p);
  });
}

}  // namespace samebits::cuda
