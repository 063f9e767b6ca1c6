// The balanced schedule's first kernel: sorts the units by length, and chooses which to split. A thread owns a unit.
//
// Blocks take whole units longest first, and the chains of split units fill the gaps. A unit is split if it is longer
// than a block's share of all the tiles, or if it is one of the few that would be left for a last wave.
#include "core/cuda/ptx.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/geometry.h"

namespace samebits::cuda {
namespace {

constexpr int kMaxTiles = (1 << 21) - 1;  // leaves a sort key room for the unit's number
// A split unit reads its queries once for each chain, so being a little over a share is better left alone.
constexpr float kWorthSplitting = 1.12f;

__global__ void __launch_bounds__(kMaxBalancedUnits) queue_kernel(const __grid_constant__ MlaParams p) {
  __shared__ __align__(16) uint32_t keys[kMaxBalancedUnits];
  __shared__ uint32_t total_tiles;
  __shared__ int sorted_tiles[kMaxBalancedUnits];
  const int units = p.rows.launch.units, blocks = p.rows.launch.blocks, unit = threadIdx.x;
  if (unit == 0) total_tiles = 0;
  __syncthreads();
  take_turn();

  const int tiles = unit < units ? lesser(read_mla_unit(p, unit).tiles(), kMaxTiles) : 0;
  const uint32_t key = keys[unit] = unit < units ? tiles * kMaxBalancedUnits + unit : 0;
  const uint32_t warp_tiles = __reduce_add_sync(kFullMask, tiles);
  if (lane_id() == 0) atomicAdd(&total_tiles, warp_tiles);
  __syncthreads();

  int rank = 0;
  for (int i = 0; i < units; i += 4) {
    const uint4 others = *reinterpret_cast<const uint4*>(keys + i);
    rank += (others.x > key) + (others.y > key) + (others.z > key) + (others.w > key);
  }
  if (unit < units) sorted_tiles[rank] = tiles;
  const int slots = p.launch.workspace.unit_states;
  const int long_units = lesser(__syncthreads_count(1.0f * tiles * blocks > kWorthSplitting * total_tiles), slots);
  const int last_wave = units > blocks && units % blocks * kWorthSplitting < blocks ? units % blocks : 0;
  const int split = lesser(long_units + last_wave, slots);

  MlaQueue& queue = *p.launch.workspace.queue();
  // The long units go to the end of the order, after the shortest.
  if (unit < units) queue.order[rank < long_units ? units - long_units + rank : rank - long_units] = unit;
  for (int i = threadIdx.x; i < split * MlaQueue::kTurns; i += blockDim.x) queue.turns[i] = 0;
  if (unit != 0) return;
  queue.next = 0;
  queue.whole = units - split;
  queue.split_first =
      long_units > 0 && long_units < units && sorted_tiles[0] > p.launch.max_chains * sorted_tiles[long_units];
}

}  // namespace

void launch_mla_queue(const Backend& backend, const MlaParams& p) {
  launch_kernel<queue_kernel>("mla_attention", backend,
                              {1, round_up(p.rows.launch.units, kWarp), 0, Carveout::kLargest}, p);
}

}  // namespace samebits::cuda
