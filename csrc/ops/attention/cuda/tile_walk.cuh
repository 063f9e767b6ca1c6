// The order in which a block visits key tiles.
#pragma once

#include <climits>

#include "core/cuda/reduce.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

// Rows that a block takes through the keys together: a whole unit, or one query row of it.
struct Pass {
  Unit unit;
  int kv_head, lane_begin, lane_end;
  KeyRange keys;    // seen by any of the rows; nothing else is loaded
  KeyRange common;  // seen by all of them, so needing no mask
  LaneTiles tiles;
  // From this tile on, a tree's nodes see different keys at the same position, and each node gets a step of its own.
  int tree_tile;
  int first_node, last_node;

  // `rows` must not be empty. `paths` holds path_mask() of each of a tree's nodes.
  SAMEBITS_DEVICE Pass(const AttentionParams& p, const Unit& rows, int head, int begin, int end, const uint64_t* paths)
      : unit(rows),
        kv_head(head),
        lane_begin(begin),
        lane_end(end),
        tree_tile(INT_MAX),
        first_node(rows.first_query(p.group)),
        last_node(rows.last_query(p.group)) {
    int shallowest = first_node, deepest = last_node;
    if (unit.sequence.tree) {
      tree_tile = greater(unit.sequence.prefix(), 0) / kKeyTile;
      deepest = 0;
#pragma unroll 1
      for (int node = first_node; node <= last_node; ++node) {
        shallowest = lesser(shallowest, __popcll(paths[node]) - 1);
        deepest = greater(deepest, __popcll(paths[node]) - 1);
      }
    }
    keys = visible_keys(p, unit.sequence, shallowest, deepest);
    common = visible_keys(p, unit.sequence, deepest, shallowest);
    tiles = LaneTiles::of(keys, p.launch.lanes);
  }
};

// Lane by lane, and within a lane by ascending tile. Lanes with no tiles are passed over.
struct TileWalk {
  int lane, tile, node;

  SAMEBITS_DEVICE explicit TileWalk(const Pass& pass)
      : lane(pass.lane_begin - 1), tile(INT_MAX), node(pass.first_node) {
    settle(pass);
  }
  SAMEBITS_DEVICE bool done(const Pass& pass) const { return lane >= pass.lane_end; }
  SAMEBITS_DEVICE bool for_one_node(const Pass& pass) const { return tile >= pass.tree_tile; }

  SAMEBITS_DEVICE void advance(const Pass& pass) {
    const bool next_node = for_one_node(pass) && node < pass.last_node;
    node = next_node ? node + 1 : pass.first_node;
    tile += next_node ? 0 : pass.tiles.lanes;
    settle(pass);
  }

  // The slots of this step's keys `key`, `key + step`, ...; -1 where no row of the step may look. Past the prefix, a
  // tree node sees its ancestors at the positions of plain decoding; a mask alone would change the grouping of sums.
  template <int kCount>
  SAMEBITS_DEVICE void slots_of(const Pass& pass, int key, int step, const uint64_t* paths,
                                int (&slots)[kCount]) const {
    const Sequence& sequence = pass.unit.sequence;
    const int first = tile * kKeyTile + key;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      slots[i] = pass.keys.holds(first + i * step) ? sequence.start + first + i * step : -1;
    if (!for_one_node(pass)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int depth = first + i * step - sequence.prefix();
      if (slots[i] < 0 || depth < 0) continue;
      slots[i] = depth < __popcll(paths[node]) ? slots[i] - depth + nth_set_bit(paths[node], depth) : -1;
    }
  }

 private:
  SAMEBITS_DEVICE void settle(const Pass& pass) {
#pragma unroll 1
    while (tile >= pass.tiles.end && ++lane < pass.lane_end) tile = pass.tiles.first_of(lane);
  }
};

}  // namespace samebits::cuda
