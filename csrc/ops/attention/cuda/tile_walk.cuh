// The order in which a block visits key tiles.
#pragma once

#include <climits>

#include "core/cuda/reduce.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

// Rows that a block takes through some tiles together: a whole unit, or one query row of it.
//
// A masked key still enters the product with a weight of 0, so a NaN or an infinity in one row's values shows as NaN in
// rows that do not see it. So a unit's rows run together, and only on a NaN does each query row run again, alone.
struct Pass {
  Unit unit;
  int kv_head;
  TileSpan tiles;
  KeyRange keys;    // seen by any of the rows; nothing else is loaded
  KeyRange common;  // seen by all of them, so needing no mask
  // From this tile on, a tree's nodes see different keys at the same position, and each node gets a step of its own.
  int tree_tile;
  int first_node, last_node;

  Pass() = default;
  // `rows` must not be empty. `paths` holds path_mask() of each of a tree's nodes; if it is null, a node may lie at
  // any depth up to its row's number.
  SAMEBITS_DEVICE Pass(const AttentionParams& p, const Unit& rows, int head, TileSpan span, const uint64_t* paths)
      : unit(rows),
        kv_head(head),
        tiles(span),
        tree_tile(INT_MAX),
        first_node(rows.first_query(p.group)),
        last_node(rows.last_query(p.group)) {
    int shallowest = first_node, deepest = last_node;
    if (unit.sequence.tree) {
      tree_tile = greater(unit.sequence.prefix(), 0) / kKeyTile;
      (paths ? deepest : shallowest) = 0;
#pragma unroll 1
      for (int node = first_node; paths && node <= last_node; ++node) {
        shallowest = lesser(shallowest, __popcll(paths[node]) - 1);
        deepest = greater(deepest, __popcll(paths[node]) - 1);
      }
    }
    keys = visible_keys(p, unit.sequence, shallowest, deepest);
    common = visible_keys(p, unit.sequence, deepest, shallowest);
  }

  SAMEBITS_DEVICE bool has_several_queries() const { return first_node < last_node; }
  SAMEBITS_DEVICE int steps() const {
    return tiles.size() + (last_node - first_node) * greater(tiles.end - greater(tree_tile, tiles.begin), 0);
  }
};

// The packed rows from `first` that belong to one query row, and lie before `end`.
SAMEBITS_DEVICE Unit query_alone(const AttentionParams& p, const Unit& unit, int first, int end) {
  return {unit.sequence, first, lesser(p.group - first % p.group, end - first)};
}

// A step for each tile, or for each tile and node.
struct TileWalk {
  int tile, node;

  SAMEBITS_DEVICE explicit TileWalk(const Pass& pass) : tile(pass.tiles.begin), node(pass.first_node) {}
  SAMEBITS_DEVICE bool done(const Pass& pass) const { return tile >= pass.tiles.end; }
  SAMEBITS_DEVICE bool for_one_node(const Pass& pass) const { return tile >= pass.tree_tile; }
  SAMEBITS_DEVICE bool opens_run(const AttentionParams& p, const Pass& pass) const {
    return node == pass.first_node && p.launch.runs.start_of(tile) == tile;
  }

  SAMEBITS_DEVICE void advance(const Pass& pass) {
    const bool next_node = for_one_node(pass) && node < pass.last_node;
    node = next_node ? node + 1 : pass.first_node;
    tile += !next_node;
  }

  // The slot of this step's key `key`; -1 where no row of the step may look. Past the prefix, a tree node sees its
  // ancestors at the positions of plain decoding; a mask alone would change the grouping of sums.
  SAMEBITS_DEVICE int slot_of(const Pass& pass, int key, const uint64_t* paths) const {
    const Sequence& sequence = pass.unit.sequence;
    const int position = tile * kKeyTile + key, depth = position - sequence.prefix();
    const int slot = pass.keys.holds(position) ? sequence.start + position : -1;
    if (!for_one_node(pass) || slot < 0 || depth < 0) return slot;
    return depth < __popcll(paths[node]) ? slot - depth + nth_set_bit(paths[node], depth) : -1;
  }
};

}  // namespace samebits::cuda
