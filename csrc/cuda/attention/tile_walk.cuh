// The order in which a block visits key tiles.
#pragma once

#include <climits>

#include "cuda/common/reduce.cuh"
#include "params/attention_geometry.h"

namespace samebits::cuda {

// Rows that a block takes through the keys together: a whole unit, or one query row of it.
struct Pass {
  Unit unit;
  int kv_head, lane_begin, lane_end;
  KeyRange keys;    // seen by any of the rows; nothing else is loaded
  KeyRange common;  // seen by all of them, so needing no mask
  // From this tile on, a tree's nodes see different keys at the same position, and each node gets a step of its own.
  int tree_tile;
  int first_node, last_node;

  // `paths` holds path_mask() of each of a tree's nodes.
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
      for (int node = first_node; node <= last_node; ++node) {
        shallowest = lesser(shallowest, __popcll(paths[node]) - 1);
        deepest = greater(deepest, __popcll(paths[node]) - 1);
      }
    }
    keys = visible_keys(p, unit.sequence, shallowest, deepest);
    common = visible_keys(p, unit.sequence, deepest, shallowest);
  }
};

// Lane by lane, and within a lane by ascending tile. Lanes with no tiles are passed over.
struct TileWalk {
  int lane, tile, node;

  SAMEBITS_DEVICE TileWalk(const Pass& pass, int lanes)
      : lane(pass.lane_begin - 1), tile(INT_MAX), node(pass.first_node) {
    settle(pass, lanes);
  }
  SAMEBITS_DEVICE bool done(const Pass& pass) const { return lane >= pass.lane_end; }
  SAMEBITS_DEVICE bool for_one_node(const Pass& pass) const { return tile >= pass.tree_tile; }

  SAMEBITS_DEVICE void advance(const Pass& pass, int lanes) {
    if (for_one_node(pass) && node < pass.last_node) {
      ++node;
      return;
    }
    node = pass.first_node;
    tile += lanes;
    settle(pass, lanes);
  }

  // The slot of this step's key `key`, or -1 if no row of the step may see it. Past the prefix, a tree node sees its
  // ancestors at the positions that they would have in plain decoding; a mask alone would change the grouping of sums.
  SAMEBITS_DEVICE int slot_of(const Pass& pass, int key, const uint64_t* paths) const {
    const Sequence& sequence = pass.unit.sequence;
    const int position = tile * kKeyTile + key, depth = position - sequence.prefix();
    if (!pass.keys.holds(position)) return -1;
    if (!for_one_node(pass) || depth < 0) return sequence.start + position;
    return depth < __popcll(paths[node]) ? sequence.start + sequence.prefix() + nth_set_bit(paths[node], depth) : -1;
  }

 private:
  SAMEBITS_DEVICE void settle(const Pass& pass, int lanes) {
    while (tile >= pass.keys.end_tile() && ++lane < pass.lane_end) tile = pass.keys.first_tile_of(lane, lanes);
  }
};

}  // namespace samebits::cuda
