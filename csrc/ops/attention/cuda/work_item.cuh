// Which unit, KV head and tiles a block of the decode kernel runs. Heads vary fastest, so the blocks that read one
// token's heads run together. Units run last to first, since a causal sequence's last rows see the most keys.
#pragma once

#include "core/cuda/reduce.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

struct Share {
  int unit;  // negative: nothing to do
  int part, most_parts;
  int slot;  // in the pool; negative for a unit that is not to be cut
};

struct WorkItem {
  Unit unit;  // empty if the part is
  int kv_head;
  Share share;
  int slots_used;
  TileSpan tiles;
  int first_partial;  // of this part
  int partials;       // of the unit; 0 if one block takes it all, and writes the output itself
};

// Into how many parts the balanced schedule cuts a unit: as many blocks as its share of all tiles would fill, rounded
// down. So the cut units together never need more than one wave.
struct Splitter {
  static constexpr int kMaxTiles = 1 << 20;  // keeps the sums below within 32 bits
  static constexpr int kFewTiles = 2;        // not worth a trip through the pool
  unsigned total_tiles, teams;

  SAMEBITS_DEVICE int parts(unsigned tiles) const {
    return tiles <= kFewTiles || tiles * teams < 2 * total_tiles ? 1 : tiles * teams / total_tiles;
  }
};

// Every warp works out the same answer. A team is one block for each KV head; cut units' teams come first.
SAMEBITS_DEVICE Share balanced_share(const AttentionParams& p, const int* tiles, int team, int& slots_used) {
  static_assert(kMaxBalancedUnits <= kWarp * kWarp, "lane c keeps the mask of units 32c to 32c + 31");
  const int units = p.launch.units, lane = lane_id();
  unsigned total = 0;
#pragma unroll 1
  for (int unit = lane; unit < units; unit += kWarp) total += tiles[unit];
  const Splitter splitter{__reduce_add_sync(kFullMask, total),
                          static_cast<unsigned>(p.launch.resident_blocks / p.cache.heads)};

  Share share{};
  unsigned whole_mask = 0;
  slots_used = 0;
  for (int first = 0; first < units; first += kWarp) {
    const bool exists = first + lane < units;
    const int wanted = splitter.parts(exists ? tiles[first + lane] : 0);
    const int slot = slots_used + __popc(__ballot_sync(kFullMask, wanted > 1) & ((1u << lane) - 1));
    const bool split = wanted > 1 && slot < p.launch.pool.slots;
    const unsigned split_mask = __ballot_sync(kFullMask, split), whole = __ballot_sync(kFullMask, exists && !split);
    if (lane == first / kWarp) whole_mask = whole;
    if (split_mask == 0) continue;

    const int parts = split ? wanted : 0, end = warp_running_sum(parts);
    if (const unsigned found = __ballot_sync(kFullMask, team >= end - parts && team < end)) {
      const auto from_owner = [&](int value) { return __shfl_sync(kFullMask, value, __ffs(found) - 1); };
      share = {from_owner(first + lane), from_owner(team - (end - parts)), from_owner(parts), from_owner(slot)};
    }
    team -= __shfl_sync(kFullMask, end, kWarp - 1);
    slots_used += __popc(split_mask);
  }
  if (team < 0) return share;

  const int end = warp_running_sum(__popc(whole_mask)), rank = team - (end - __popc(whole_mask));
  const int unit = rank >= 0 && team < end ? lane * kWarp + nth_set_bit(whole_mask, rank) : -1;
  return {__reduce_max_sync(kFullMask, unit), 0, 1, -1};
}

SAMEBITS_DEVICE int team_of_block(const AttentionParams& p) { return static_cast<int>(blockIdx.x) / p.cache.heads; }

SAMEBITS_DEVICE Unit unit_at(const AttentionParams& p, int index, int row_tile) {
  return read_unit(p, p.launch.units - 1 - index, row_tile);
}

// `depth` is how many partials each slot has.
SAMEBITS_DEVICE Cut cut_of(const AttentionParams& p, const Unit& unit, int most_parts, int depth) {
  const Runs runs = p.launch.runs;
  return Cut::into(runs, unit_keys(p, unit).walked_tiles(), most_parts).leaving(runs, depth);
}

SAMEBITS_DEVICE WorkItem work_item_of(const AttentionParams& p, const Share& share, int slots_used, int row_tile) {
  WorkItem item{{}, static_cast<int>(blockIdx.x) % p.cache.heads, share, slots_used};
  if (share.unit < 0 || share.unit >= p.launch.units) return item.share.slot = -1, item;
  item.unit = unit_at(p, share.unit, row_tile);
  item.tiles = unit_keys(p, item.unit).walked_tiles();
  if (share.slot < 0) return item;

  const PartialPool& pool = p.launch.pool;
  const int depth = slots_used == pool.slots ? pool.depth : unsigned(pool.slots * pool.depth) / slots_used;
  const Cut cut = cut_of(p, item.unit, share.most_parts, depth);
  item.tiles = cut.part(p.launch.runs, share.part);
  item.first_partial = share.slot * depth + cut.partial_at(p.launch.runs, item.tiles.begin);
  item.partials = cut.partials(p.launch.runs);
  if (item.tiles.size() == 0) item.unit.count = 0;
  return item;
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
  const int team = team_of_block(p), unit = team / p.launch.parts;
  return work_item_of(p, {unit, team % p.launch.parts, p.launch.parts, split ? unit : -1}, p.launch.pool.slots,
                      row_tile);
}

// Leaves the fold kernel one entry for every slot.
SAMEBITS_DEVICE void write_directory(const AttentionParams& p, const WorkItem& item) {
  const PartialPool& pool = p.launch.pool;
  if (threadIdx.x == 0 && item.share.slot >= 0 && item.share.part == 0 && item.kv_head == 0) {
    const Unit& unit = item.unit;
    pool.directory()[item.share.slot] = {unit.sequence.batch, unit.sequence.first_row,
                                         unit.first,          item.partials > 0 ? unit.count : 0,
                                         item.first_partial,  item.partials};
  }
  if (blockIdx.x != 0) return;
  for (int slot = item.slots_used + threadIdx.x; slot < pool.slots; slot += blockDim.x) pool.directory()[slot] = {};
}

}  // namespace samebits::cuda
