// attention's decode kernel, for any device from SM80 on and any options.
//
// A block owns one work item: up to 32 packed rows of one KV head, and a part of their keys. Two producer warps stream
// keys and values into shared memory (tile_loader.cuh). Four consumer warps share the rows (decode_rows.cuh): in a step
// (decode_step.cuh) each scores 16 of the tile's 64 keys, they agree on the maxima, and each then accumulates a quarter
// of the value columns. ops/attention/runs.h has the order of sums.
#pragma once

#include "ops/attention/cuda/decode_rows.cuh"
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/tile_loader.cuh"

namespace samebits::cuda {

template <class S>
SAMEBITS_DEVICE void load_tiles(const AttentionParams& p, const CacheMaps& maps, const Pass& pass,
                                DecodeShared<S>& shared, int side, RingCursor& cursor, int stages) {
  RingBarriers<S::kMaxStages>& barriers = shared.barriers[side];
  const PanelRing ring{barriers.filled,
                       barriers.emptied,
                       shared_address(shared.panel(side, 0)),
                       2 * S::Layout::kBytes,
                       stages,
                       0,
                       shared.token_scales[side][0]};
  TileLoader<typename S::Layout>(p, maps, pass, side, shared.loaders[side])
      .run(ring, cursor, 0, S::kPanels, shared.paths);
}

// Lengths that are being written may look different to each warp.
SAMEBITS_DEVICE WorkItem as_thread_0_saw(const WorkItem& own, WorkItem& in_shared_memory) {
  if (threadIdx.x == 0) in_shared_memory = own;
  __syncthreads();
  return in_shared_memory;
}

template <class S>
SAMEBITS_DEVICE void load_paths(const AttentionParams& p, const Sequence& sequence, DecodeShared<S>& shared) {
  const int node = threadIdx.x;
  int* parents = shared.scratch();
  if (node < sequence.rows)
    parents[node] = clamp_to_int(p.parents.at(sequence.batch, sequence.first_row + node), -1, kMaxTreeNodes);
  __syncthreads();
  if (node < sequence.rows) shared.paths[node] = path_mask(node, [&](int child) { return parents[child]; });
  fence_async_proxy();  // a TMA copy will overwrite the scratch memory
  __syncthreads();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 2)
    decode_kernel(const __grid_constant__ AttentionParams p, int stages, const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<DecodeShared<S>*>(memory);
  const int side = uniform_warp_id() - S::kComputeWarps;
  let_next_kernel_start();
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared.slopes));
  shared.init();

  // The first wave finds its work before the previous kernel has ended, from lengths that may still change, and gives
  // L2 a hint while the memory bus is idle. Under the split schedule it then runs that guess, and the values' loader
  // reads the lengths again before its first tile. If they differ, nothing is stored and all is redone.
  const bool first_wave = kStartsEarly && blockIdx.x < p.launch.resident_blocks;
  RingCursor cursor;
#pragma unroll 1
  for (bool early = first_wave;; early = false) {
    if (!early) wait_for_earlier_kernels();
    WorkItem item = find_work_item(p, S::kRows, shared.scratch(), first_wave && !early ? &shared.guess : nullptr);
    if (early) item = as_thread_0_saw(item, shared.guess);
    if (early && (item.unit.count == 0 || item.unit.sequence.tree)) continue;
    if (item.unit.count == 0) {
      write_directory(p, item);
      break;
    }
    if (item.unit.sequence.tree) load_paths(p, item.unit.sequence, shared);
    const Pass first_pass(p, item.unit, item.kv_head, item.tiles, shared.paths);
    if (early) {
      constexpr int kTiles = kBytesInFlight / (S::kPanels * S::Layout::kBytes);
      if (side >= 0) TileLoader<typename S::Layout>(p, maps, first_pass, side, shared.loaders[side]).prefetch(kTiles);
      if (p.launch.schedule != AttentionSchedule::kSplit) continue;
      if (side >= 0) wait_for_earlier_kernels();
    }

    for_each_pass(p, item, first_pass, shared.pass, shared.paths, [&](const Pass& pass) {
      if (side < 0) return DecodeRows<S>(p, shared).run(pass, cursor, stages, early);
      if (side == kValues) {
        const bool wrong = early && !(unit_at(p, shared.guess.share.unit, S::kRows) == shared.guess.unit);
        // By the thread that will arrive for the warp.
        if (kHasTensorCopies ? elect_one_lane() : lane_id() == 0) shared.guessed_wrong = wrong;
      }
      load_tiles<S>(p, maps, pass, shared, side, cursor, stages);
      return false;
    });
    write_directory(p, shared.pass.item);
    if (!early || !__syncthreads_or(shared.guessed_wrong)) break;
  }
  if (p.launch.pool.slots == 0) clear_unowned_rows<typename S::Element>(p);  // or else the fold kernel does
}

// Steps the template arguments up to the plan's head bucket and row tile.
template <class T, class Stored, int kHeadBucket = 64, int kRowTile = 8>
void launch_decode_instance(const Backend& backend, const AttentionParams& p) {
  if constexpr (kRowTile == 8 && kHeadBucket < kMaxHeadDim) {
    if (p.cache.widest() > kHeadBucket) return launch_decode_instance<T, Stored, 2 * kHeadBucket, 8>(backend, p);
  }
  if constexpr (kRowTile < max_row_tile(kHeadBucket, sizeof(T) == 4)) {
    if (p.launch.row_tile > kRowTile) return launch_decode_instance<T, Stored, kHeadBucket, 2 * kRowTile>(backend, p);
  }
  using S = DecodeShape<T, Stored, kHeadBucket, kRowTile>;
  using Shared = DecodeShared<S>;
  static_assert(Shared::bytes(1) <= kAttentionSharedBytes && S::Layout::kBytes >= kMaxBalancedUnits * sizeof(int));
  int stages = S::kMaxStages;
  while (Shared::bytes(stages) > p.launch.max_shared_bytes) --stages;
  const int shared_bytes = greater(Shared::bytes(stages), p.launch.min_shared_bytes);
  // With no sequences there are no blocks, yet there may be unowned rows to clear.
  launch_kernel<decode_kernel<S>>("attention", backend,
                                  {greater(p.launch.blocks, 1), S::kThreads, shared_bytes, Carveout::kLargest}, p,
                                  stages, CacheMaps::of<typename S::Layout>(backend, p));
}

template <class T, class Stored>
void launch_decode(const Backend& backend, const AttentionParams& p) {
  launch_decode_instance<T, Stored>(backend, p);
}

}  // namespace samebits::cuda
