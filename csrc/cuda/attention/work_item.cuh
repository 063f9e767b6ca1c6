// Which unit, KV head and lanes a block runs. Heads vary fastest, so the blocks that read one token's heads run
// together. Units run last to first, since a causal sequence's last rows see the most keys.
#pragma once

#include "cuda/common/reduce.cuh"
#include "params/attention_geometry.h"

namespace samebits::cuda {

struct Share {
  int unit = -1;  // negative: nothing to do
  int lane_begin = 0, lane_end = 0;
  int slot = -1;  // in the pool; negative for a block that runs every lane and writes the output itself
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
  for (int unit = lane; unit < units; unit += kWarp) total += tiles[unit];
  const Splitter splitter{__reduce_add_sync(kFullMask, total),
                          static_cast<unsigned>(p.launch.resident_blocks / p.cache.heads), lanes};

  Share share;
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

    const int parts = split ? ceil_div(lanes, each) : 0, end = warp_running_sum(parts);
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

// `scratch` is shared memory for kMaxBalancedUnits ints. The whole block must call this.
SAMEBITS_DEVICE WorkItem find_work_item(const AttentionParams& p, int row_tile, int* scratch) {
  const AttentionLaunch& launch = p.launch;
  const auto unit_at = [&](int index) { return read_unit(p, launch.units - 1 - index, row_tile); };
  const int team = blockIdx.x / p.cache.heads;
  WorkItem item{
      {}, static_cast<int>(blockIdx.x) - team * p.cache.heads, {team, 0, launch.lanes, -1}, launch.pool.slots};
  if (launch.schedule == AttentionSchedule::kSplit) {
    const int unit = static_cast<unsigned>(team) / launch.lanes, lane = team - unit * launch.lanes;
    item.share = {unit, lane, lane + 1, unit};
  } else if (launch.schedule == AttentionSchedule::kBalanced) {
    for (int i = threadIdx.x; i < launch.units; i += blockDim.x) {
      scratch[i] = lesser(unit_keys(p, unit_at(i)).tiles(), Splitter::kMaxTiles);
    }
    __syncthreads();
    item.share = balanced_share(p, scratch, team, item.slots_used);
    __syncthreads();
  }
  if (item.share.unit >= 0 && item.share.unit < launch.units) item.unit = unit_at(item.share.unit);
  return item;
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
