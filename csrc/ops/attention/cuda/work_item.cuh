// Which unit, KV head and lanes a block runs. Heads vary fastest, so the blocks that read one token's heads run
// together. Units run last to first, since a causal sequence's last rows see the most keys.
#pragma once

#include "core/cuda/reduce.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

struct Share {
  int unit;  // negative: nothing to do
  int lane_begin, lane_end;
  int slot;  // in the pool; negative for a block that runs every lane and writes the output itself
};

struct WorkItem {
  Unit unit;
  int kv_head;
  Share share;
  int slots_used;
};

// Into how many parts the balanced schedule cuts a unit: as many blocks as its share of all tiles would fill, rounded
// down. So the split units together never need more than one wave.
struct Splitter {
  static constexpr int kMaxTiles = 1 << 20;  // keeps the sums below within 32 bits
  static constexpr int kFewTiles = 2;        // not worth a trip through the pool
  unsigned total_tiles, teams;
  int lanes;

  SAMEBITS_DEVICE int lanes_per_part(unsigned tiles) const {
    if (tiles <= kFewTiles || tiles * teams < 2 * total_tiles) return lanes;
    return ceil_div<unsigned>(lanes, tiles * teams / total_tiles);
  }
};

// Every warp works out the same answer. A team is one block for each KV head; split units' teams come first.
SAMEBITS_DEVICE Share balanced_share(const AttentionParams& p, const int* tiles, int team, int& slots_used) {
  static_assert(kMaxBalancedUnits <= kWarp * kWarp, "lane c keeps the mask of units 32c to 32c + 31");
  const int units = p.launch.units, lanes = p.launch.lanes, lane = lane_id();
  unsigned total = 0;
#pragma unroll 1
  for (int unit = lane; unit < units; unit += kWarp) total += tiles[unit];
  const Splitter splitter{__reduce_add_sync(kFullMask, total),
                          static_cast<unsigned>(p.launch.resident_blocks / p.cache.heads), lanes};

  Share share{};
  unsigned whole_mask = 0;
  slots_used = 0;
  for (int first = 0; first < units; first += kWarp) {
    const bool exists = first + lane < units;
    const int each = splitter.lanes_per_part(exists ? tiles[first + lane] : 0);
    const int slot = slots_used + __popc(__ballot_sync(kFullMask, each < lanes) & ((1u << lane) - 1));
    const bool split = each < lanes && slot < p.launch.pool.slots;
    const unsigned split_mask = __ballot_sync(kFullMask, split), whole = __ballot_sync(kFullMask, exists && !split);
    if (lane == first / kWarp) whole_mask = whole;
    if (split_mask == 0) continue;

    const int parts = split ? ceil_div<unsigned>(lanes, each) : 0, end = warp_running_sum(parts);
    if (const unsigned found = __ballot_sync(kFullMask, team >= end - parts && team < end)) {
      const auto from_owner = [&](int value) { return __shfl_sync(kFullMask, value, __ffs(found) - 1); };
      const int begin = (team - (end - parts)) * each;
      share = {from_owner(first + lane), from_owner(begin), from_owner(lesser(begin + each, lanes)), from_owner(slot)};
    }
    team -= __shfl_sync(kFullMask, end, kWarp - 1);
    slots_used += __popc(split_mask);
  }
  if (team < 0) return share;

  const int end = warp_running_sum(__popc(whole_mask)), rank = team - (end - __popc(whole_mask));
  const int unit = rank >= 0 && team < end ? lane * kWarp + nth_set_bit(whole_mask, rank) : -1;
  return {__reduce_max_sync(kFullMask, unit), 0, lanes, -1};
}

SAMEBITS_DEVICE int team_of_block(const AttentionParams& p) { return static_cast<int>(blockIdx.x) / p.cache.heads; }

SAMEBITS_DEVICE Unit unit_at(const AttentionParams& p, int index, int row_tile) {
  return read_unit(p, p.launch.units - 1 - index, row_tile);
}

SAMEBITS_DEVICE WorkItem work_item_of(const AttentionParams& p, const Share& share, int slots_used, int row_tile) {
  const int kv_head = static_cast<int>(blockIdx.x) % p.cache.heads;
  if (share.unit < 0 || share.unit >= p.launch.units) return {{}, kv_head, {-1, 0, 0, -1}, slots_used};
  return {unit_at(p, share.unit, row_tile), kv_head, share, slots_used};
}

SAMEBITS_DEVICE WorkItem whole_work_item(const AttentionParams& p, int row_tile) {
  return work_item_of(p, {team_of_block(p), 0, p.launch.lanes, -1}, 0, row_tile);
}

// `tiles` is shared memory for kMaxBalancedUnits ints. `earlier` is null, or what an earlier call with the same `tiles`
// found; if no unit's size has changed since, its share still holds.
SAMEBITS_DEVICE WorkItem balanced_work_item(const AttentionParams& p, int row_tile, int* tiles,
                                            const WorkItem* earlier) {
  bool changed = !earlier;
  for (int i = threadIdx.x; i < p.launch.units; i += blockDim.x) {
    const int count = lesser(unit_keys(p, unit_at(p, i, row_tile)).tiles(), Splitter::kMaxTiles);
    if (earlier && tiles[i] == count) continue;
    tiles[i] = count;
    changed = true;
  }
  fence_async_proxy();  // a TMA copy will overwrite `tiles`
  Share share;
  int slots_used;
  if (__syncthreads_or(changed)) {
    share = balanced_share(p, tiles, team_of_block(p), slots_used);
    __syncthreads();
  } else {
    share = earlier->share;
    slots_used = earlier->slots_used;
  }
  return work_item_of(p, share, slots_used, row_tile);
}

// The whole block must call this. The arguments are balanced_work_item()'s.
SAMEBITS_DEVICE WorkItem find_work_item(const AttentionParams& p, int row_tile, int* scratch, const WorkItem* earlier) {
  if (p.launch.schedule == AttentionSchedule::kBalanced) return balanced_work_item(p, row_tile, scratch, earlier);
  const bool split = p.launch.schedule == AttentionSchedule::kSplit;
  const int team = team_of_block(p), unit = team / p.launch.lanes, lane = team % p.launch.lanes;
  return work_item_of(p, split ? Share{unit, lane, lane + 1, unit} : Share{team, 0, p.launch.lanes, -1},
                      p.launch.pool.slots, row_tile);
}

// Leaves the fold kernel one entry for every slot.
SAMEBITS_DEVICE void write_directory(const AttentionParams& p, const WorkItem& item) {
  const PartialPool& pool = p.launch.pool;
  if (threadIdx.x == 0 && item.share.slot >= 0 && item.share.lane_begin == 0 && item.kv_head == 0) {
    const Unit& unit = item.unit;
    pool.directory()[item.share.slot] = {unit.sequence.batch, unit.sequence.first_row, unit.first, unit.count,
                                         item.share.lane_end - 1};
  }
  if (blockIdx.x != 0) return;
  for (int slot = item.slots_used + threadIdx.x; slot < pool.slots; slot += blockDim.x) pool.directory()[slot] = {};
}

}  // namespace samebits::cuda
