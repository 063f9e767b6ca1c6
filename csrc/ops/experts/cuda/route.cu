// route. A warp owns a row, and deals the experts round-robin to its threads.
//
// Order of sums: each thread adds its own experts' exponentials, ascending, and warp_sum() adds the threads. The
// chosen scores are one chain, from the best.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/experts/params.h"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4, kRehearsingBlocks = 64;

// Bit g says whether group g is among the best.
template <class Ranked>
SAMEBITS_DEVICE uint32_t best_groups(const RouteParams& p, Ranked ranked) {
  const int size = p.experts / p.groups;
  const uint32_t own = lane_id() < p.groups ? group_key(lane_id() * size, size, ranked) : 0;
  int better = 0;
  for (int g = 0; g < p.groups; ++g) {
    const uint32_t other = __shfl_sync(kFullMask, own, g);
    better += other > own || (other == own && g < lane_id());
  }
  return __ballot_sync(kFullMask, better < p.top_groups);
}

// A thread has kOwn experts, in registers. The kernels around this one stream weights through L2, so its instructions
// come from memory. A small grid therefore runs once on zeros while it waits for its turn, and stores nothing then.
template <class T, int kOwn>
__global__ void __launch_bounds__(kWarps* kWarp) route_kernel(const __grid_constant__ RouteParams p) {
  __shared__ float all_scores[kWarps][kOwn * kWarp];
  float* const shared_scores = all_scores[warp_id()];
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_id();
  const auto for_own = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) body(i, i * kWarp + lane_id());
  };
  const T* const logits = p.logits.row<T>(row);
  int32_t* const ids = p.ids.row<int32_t>(row);
  float* const weights = p.weights.row<float>(row);
  let_next_kernel_start();
  if (row >= p.rows) return wait_for_earlier_kernels();

#pragma unroll 1
  for (int is_real = !kStartsEarly || gridDim.x > kRehearsingBlocks; is_real < 2; ++is_real) {
    if (is_real) wait_for_earlier_kernels();
    float scores[kOwn], most = -INFINITY, total = 0;
    uint32_t keys[kOwn];
    for_own([&](int i, int e) { scores[i] = e >= p.experts ? -INFINITY : is_real ? widen(logits[e]) : 0.0f; });
    for_own([&](int i, int e) { keys[i] = e < p.experts ? rank_key(scores[i]) : 0, most = fmaxf(most, scores[i]); });
    if (p.sigmoid) {
      for_own([&](int i, int) { scores[i] = 1.0f / (1.0f + expf(-scores[i])); });
    } else {
      most = warp_max(most);
      for_own([&](int i, int) { total += scores[i] = expf(scores[i] - most); });
      total = warp_sum(total);
      for_own([&](int i, int) { scores[i] /= total; });
    }
    __syncwarp();
    for_own([&](int i, int e) { shared_scores[e] = scores[i]; });
    __syncwarp();
    if (p.ranks_scores()) {
      const auto ranked = [&](int e) { return p.bias && is_real ? shared_scores[e] + p.bias[e] : shared_scores[e]; };
      const uint32_t groups = p.top_groups < p.groups ? best_groups(p, ranked) : kFullMask;
      for_own([&](int i, int e) {
        keys[i] = e < p.experts && groups >> e / (p.experts / p.groups) & 1 ? rank_key(ranked(e)) : 0;
      });
    }

    int own_id = 0;
    float chosen_total = 0;
#pragma unroll 1
    for (int j = 0; j < p.top_k; ++j) {
      uint32_t key = 0;
      int id = 0;
      for_own([&](int i, int e) {
        if (keys[i] > key) key = keys[i], id = e;
      });
      id = __reduce_min_sync(kFullMask, key == __reduce_max_sync(kFullMask, key) ? id : kMaxExperts);
      for_own([&](int i, int e) { keys[i] = e == id ? 0 : keys[i]; });
      chosen_total += shared_scores[id];
      if (j == lane_id()) own_id = id;
    }
    const float weight = p.weight(shared_scores[own_id], chosen_total);
    if (is_real && lane_id() < p.top_k) ids[lane_id()] = own_id, weights[lane_id()] = weight;
  }
}

}  // namespace

void launch(const Backend& backend, const RouteParams& p) {
  const Grid grid{ceil_div<int64_t>(p.rows, kWarps), kWarps * kWarp, 0, Carveout::kLargest};
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    p.experts <= 4 * kWarp   ? launch_kernel<route_kernel<T, 4>>("route", backend, grid, p)
    : p.experts <= 8 * kWarp ? launch_kernel<route_kernel<T, 8>>("route", backend, grid, p)
                             : launch_kernel<route_kernel<T, kMaxExperts / kWarp>>("route", backend, grid, p);
  });
}

}  // namespace samebits::cuda
