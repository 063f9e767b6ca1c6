// select. A block owns one row: each thread scans its share of 16-byte chunks, then the threads' picks are joined.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "ops/sampling/select.h"

namespace samebits::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLoadsInFlight = 4;  // one SM reads the whole row, so its time is latency

SAMEBITS_DEVICE Pick join_warp(Pick pick) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    const auto other = [&](auto value) { return __shfl_xor_sync(kFullMask, value, gap); };
    pick.join({other(pick.max), other(pick.second), other(pick.first), other(pick.last), other(pick.nan)});
  }
  return pick;
}

// Pick::add() for an index above all that `pick` has seen, without branches.
SAMEBITS_DEVICE void add_next(Pick& pick, float value, int index) {
  const bool best = value >= pick.max;
  pick.nan |= value != value;
  pick.second = fmaxf(pick.second, value > pick.max ? pick.max : best ? -INFINITY : value);
  if (best && (value > pick.max || pick.first < 0)) pick.first = index;
  if (best) pick.last = index;
  pick.max = fmaxf(pick.max, value);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) select_kernel(const __grid_constant__ SelectParams p) {
  constexpr int kStep = 16 / sizeof(T);
  __shared__ alignas(Pick) char storage[kWarp * sizeof(Pick)];
  Pick* warp_picks = reinterpret_cast<Pick*>(storage);
  const T* logits = p.logits.row<T>(blockIdx.x);
  const int sweep = blockDim.x * kStep;
  take_turn();

  Pick pick;
  for (int first = threadIdx.x * kStep; first < p.width; first += kLoadsInFlight * sweep) {
    Chunk<T> chunks[kLoadsInFlight];
#pragma unroll
    for (int c = 0; c < kLoadsInFlight; ++c)
      chunks[c] = Chunk<T>::load(logits + first + c * sweep, p.width - first - c * sweep);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kStep; ++i) {
      const int index = first + i / kStep * sweep + i % kStep;
      if (index < p.width) add_next(pick, chunks[i / kStep][i % kStep], index);
    }
  }
  pick = join_warp(pick);
  if (lane_id() == 0) warp_picks[warp_id()] = pick;
  __syncthreads();
  if (warp_id() != 0) return;
  pick = join_warp(lane_id() < blockDim.x / kWarp ? warp_picks[lane_id()] : Pick{});
  if (lane_id() == 0) p.store(blockIdx.x, pick);
}

}  // namespace

void launch(const Backend& backend, const SelectParams& p) {
  const int threads = round_up(lesser(ceil_div(p.width, 8), kMaxThreads), kWarp);
  with_element(p.dtype, [&](auto element) {
    launch_kernel<select_kernel<decltype(element)>>("select", backend, {p.rows, threads}, p);
  });
}

}  // namespace samebits::cuda
