// Which rows a unit of MLA's work holds, which tiles it walks and where their keys lie, for both backends. Every value
// read from an index tensor is bounded here. A key is named by its position, or by its place in a list of indices.
#pragma once

#include "ops/attention/geometry.h"
#include "ops/mla/params.h"

namespace samebits {

// A chain is a lane that holds keys. A unit's chains are numbered in lane order; a unit with no keys has an empty one.
struct MlaUnit : Unit {
  KeyRange keys;   // seen by any of the rows
  int extra_keys;  // from the extra cache
  int chains;
  int first_run;  // the run of the first key
  int wrapped;    // chains in the lanes before that run's

  SAMEBITS_INLINE KeyRange keys_of(int source) const { return source ? KeyRange{0, extra_keys} : keys; }
  SAMEBITS_INLINE int tiles() const { return keys.tiles() + keys_of(1).tiles(); }
  SAMEBITS_INLINE int first_run_of(int chain) const {
    return first_run + chain - wrapped + (chain < wrapped ? chains : 0);
  }
};

// Each query row has its own indices, so a sparse unit holds heads of one row.
SAMEBITS_INLINE Unit read_sparse_unit(const AttentionParams& p, int unit) {
  const int row = unit / p.launch.units_per_sequence,
            first_head = unit % p.launch.units_per_sequence * p.launch.row_tile;
  if (p.sequences == 0) return {};
  const int index =
      p.row_offsets ? last_start_at_or_before(p.sequences, row, [&](int i) { return row_offset(p, i); }) : row / p.rows;
  const Sequence sequence = read_sequence(p, index);
  const int query = row - (p.row_offsets ? sequence.first_row : index * p.rows);
  if (query < 0 || query >= sequence.rows) return {sequence, 0, 0};
  return {sequence, query * p.group + first_head, lesser(p.group - first_head, p.launch.row_tile)};
}

SAMEBITS_INLINE int64_t index_count(const KeySource& source, const Sequence& s, int query) {
  return source.counts_per_row ? source.counts.at(s.batch, s.first_row + query) : source.counts.at(s.index);
}

SAMEBITS_INLINE int used_indices(const KeySource& source, const Sequence& s, int query) {
  return source.counts ? clamp_to_int(index_count(source, s, query), 0, source.topk) : source.topk;
}

SAMEBITS_INLINE MlaUnit read_mla_unit(const MlaParams& p, int index) {
  const AttentionParams& rows = p.rows;
  MlaUnit unit{p.sparse ? read_sparse_unit(rows, index) : read_unit(rows, index, rows.launch.row_tile), {}, 0, 1, 0, 0};
  if (unit.count == 0) return unit;
  if (p.sparse) {
    const int query = unit.first_query(rows.group);
    unit.keys = {0, used_indices(p.sources[0], unit.sequence, query)};
    unit.extra_keys = used_indices(p.sources[1], unit.sequence, query);
  } else {
    unit.keys = unit_keys(rows, unit);
  }
  const int end_tile = greater(unit.keys.end_tile(), unit.keys_of(1).end_tile()), lanes = rows.launch.lanes;
  if (end_tile == 0) return unit;
  unit.first_run = unit.keys.first_tile() / p.launch.run;
  unit.chains = lesser((end_tile - 1) / p.launch.run + 1 - unit.first_run, lanes);
  unit.wrapped = greater(unit.first_run % rows.launch.lanes + unit.chains - lanes, 0);
  return unit;
}

// The tiles of one chain, in order.
class ChainWalk {
 public:
  int source, tile;

  SAMEBITS_INLINE ChainWalk(const MlaParams& p, const MlaUnit& unit, int chain)
      : source(0), first_(unit.first_run_of(chain) * p.launch.run), end_(unit.keys.end_tile()) {
    tile = greater(first_, unit.keys.first_tile());
    run_end_ = first_ + p.launch.run;
    if (tile >= end_) next_source(p, unit);
  }
  SAMEBITS_INLINE bool done() const { return source > 1; }
  SAMEBITS_INLINE void advance(const MlaParams& p, const MlaUnit& unit) {
    const int round = ++tile == run_end_ ? p.rows.launch.lanes * p.launch.run : 0;
    run_end_ += round;
    tile = round ? run_end_ - p.launch.run : tile;
    if (__builtin_expect(tile >= end_, false)) next_source(p, unit);
  }

 private:
  SAMEBITS_INLINE void next_source(const MlaParams& p, const MlaUnit& unit) {
    tile = first_;
    run_end_ = first_ + p.launch.run;
    end_ = unit.keys_of(1).end_tile();
    source = source == 0 && tile < end_ ? 1 : 2;
  }

  int first_, end_, run_end_;  // tiles
};

// What the index tensors say of a key, unchecked. Nothing here uses it, so a kernel can look up now and wait later.
struct PendingKey {
  PendingPlace place;  // of a sparse key, `page` is the flat slot
  IndexWords position = {};
};

SAMEBITS_INLINE PendingKey look_up_key(const MlaParams& p, const MlaUnit& unit, int source, int key) {
  const Sequence& s = unit.sequence;
  const bool wanted = unit.keys_of(source).holds(key);
  if (!p.sparse) return {p.rows.cache.look_up(s.index, wanted ? s.start + key : -1)};
  if (!wanted) return {};
  const KeySource& from = p.sources[source];
  const int row = s.first_row + unit.first_query(p.rows.group);
  return {{from.indices.of_batch(s.batch).words_at(row, key), 0},
          from.positions ? from.positions.of_batch(s.batch).words_at(row, key) : IndexWords{}};
}

// A sparse key that is nowhere is skipped. A dense one reads as zeros, and its position alone decides who sees it.
SAMEBITS_INLINE Place place_of_key(const MlaParams& p, const MlaUnit& unit, int source, const PendingKey& key) {
  if (!p.sparse) return p.rows.cache.bounded(key.place);
  const KeySource& from = p.sources[source];
  const IndexWords slot = key.place.page;
  if (slot.high != 0 || slot.low >= static_cast<uint32_t>(from.cache.slots)) return {};
  if (from.positions) {
    const int query = unit.first_query(p.rows.group);
    const KeyRange seen = visible_keys(p.rows, unit.sequence, query, query);
    if (key.position.high != 0 || !seen.holds(static_cast<int>(key.position.low))) return {};
  }
  return {static_cast<int>(slot.low) / from.cache.page_size, static_cast<int>(slot.low) % from.cache.page_size};
}

SAMEBITS_INLINE Place find_key(const MlaParams& p, const MlaUnit& unit, int source, int key) {
  return place_of_key(p, unit, source, look_up_key(p, unit, source, key));
}

// What a packed row's dot products are multiplied by.
SAMEBITS_INLINE float row_score_scale(const MlaParams& p, const Sequence& s, int folded) {
  if (!p.q_scale) return p.rows.score_scale;
  return p.rows.score_scale *
         *p.q_scale.row<float>(s.batch, folded % p.rows.group, s.first_row + folded / p.rows.group);
}

}  // namespace samebits
