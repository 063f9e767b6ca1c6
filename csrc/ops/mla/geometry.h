// Which rows a unit of MLA's work holds, which tiles it walks and where their keys lie, for both backends. Every value
// read from an index tensor is bounded here. A key is named by its position, or by its place in a list of indices.
#pragma once

#include "ops/attention/geometry.h"
#include "ops/mla/params.h"

namespace samebits {

struct MlaUnit : Unit {
  KeyRange keys;   // seen by any of the rows
  int extra_keys;  // from the extra cache

  SAMEBITS_INLINE KeyRange keys_of(int source) const { return source ? KeyRange{0, extra_keys} : keys; }
};

// Each query row has its own indices, so a sparse unit holds up to `heads` heads of one row.
SAMEBITS_INLINE Unit read_sparse_unit(const AttentionParams& p, int row, int first_head, int heads) {
  if (p.sequences == 0) return {};
  const int index =
      p.row_offsets ? last_start_at_or_before(p.sequences, row, [&](int i) { return row_offset(p, i); }) : row / p.rows;
  const Sequence sequence = read_sequence(p, index);
  const int query = row - (p.row_offsets ? sequence.first_row : index * p.rows);
  if (query < 0 || query >= sequence.rows) return {sequence, 0, 0};
  return {sequence, query * p.group + first_head, lesser(p.group - first_head, heads)};
}

SAMEBITS_INLINE int64_t index_count(const KeySource& source, const Sequence& s, int query) {
  return source.counts_per_row ? source.counts.at(s.batch, s.first_row + query) : source.counts.at(s.index);
}

SAMEBITS_INLINE int used_indices(const KeySource& source, const Sequence& s, int query) {
  return source.counts ? clamp_to_int(index_count(source, s, query), 0, source.topk) : source.topk;
}

SAMEBITS_INLINE MlaUnit with_keys(const MlaParams& p, const Unit& rows) {
  if (!p.sparse || rows.count == 0) return {rows, unit_keys(p.rows, rows), 0};
  const int query = rows.first_query(p.rows.group);
  return {
      rows, {0, used_indices(p.sources[0], rows.sequence, query)}, used_indices(p.sources[1], rows.sequence, query)};
}

SAMEBITS_INLINE MlaUnit read_mla_unit(const MlaParams& p, int index) {
  const AttentionLaunch& launch = p.rows.launch;
  return with_keys(p, p.sparse ? read_sparse_unit(p.rows, index / launch.units_per_sequence,
                                                  index % launch.units_per_sequence * launch.row_tile, launch.row_tile)
                               : read_unit(p.rows, index, launch.row_tile));
}

// All the rows of a job, as one unit.
SAMEBITS_INLINE MlaUnit read_mla_job(const MlaParams& p, int index) {
  if (p.sparse) return with_keys(p, read_sparse_unit(p.rows, index, 0, p.rows.group));
  const Sequence sequence = read_sequence(p.rows, index);
  return with_keys(p, {sequence, 0, sequence.rows * p.rows.group});
}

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
