// Which rows a unit of work holds and which keys they see, for both backends. Every value read from an index tensor is
// bounded here. Keys are named by position: the distance from the sequence's start.
#pragma once

#include "ops/attention/params.h"

namespace samebits {

struct KeyRange {
  int begin, end;

  SAMEBITS_INLINE bool holds(int position) const { return (position >= begin) & (position < end); }
  SAMEBITS_INLINE bool holds_tile(int tile) const { return tile * kKeyTile >= begin && (tile + 1) * kKeyTile <= end; }
  SAMEBITS_INLINE int first_tile() const { return static_cast<unsigned>(begin) / kKeyTile; }
  SAMEBITS_INLINE int end_tile() const { return end > begin ? ceil_div<unsigned>(end, kKeyTile) : 0; }
  SAMEBITS_INLINE int tiles() const { return greater(end_tile() - first_tile(), 0); }
  // Never empty: rows that see no key go through one tile that is wholly masked.
  SAMEBITS_INLINE TileSpan walked_tiles() const {
    return end > begin ? TileSpan{first_tile(), end_tile()} : TileSpan{0, 1};
  }
};

struct Sequence {
  int index;
  int batch, first_row;  // where its rows are in q
  int rows;
  int start;   // the slot of position 0
  int length;  // the position after its last key
  bool tree;

  // Keys before the new rows. A row's position is this plus its depth; outside trees, depth is the row's number.
  SAMEBITS_INLINE int prefix() const { return length - rows; }
};

SAMEBITS_INLINE int row_offset(const AttentionParams& p, int sequence) {
  return clamp_to_int(p.row_offsets.at(sequence), 0, p.rows);
}

// Each read of an index is a trip to L2, so all four start together.
SAMEBITS_INLINE Sequence read_sequence(const AttentionParams& p, int index) {
  const IndexWords length = p.seq_lens.fetch(index), start = p.key_starts.fetch(index);
  const IndexWords first_row = p.row_offsets.fetch(index), end_row = p.row_offsets.fetch(index + 1);
  Sequence s{index, index, 0, p.rows, 0, p.cache.capacity, false};
  if (p.seq_lens) s.length = clamp_to_int(p.seq_lens.from(length), 0, p.cache.capacity);
  if (p.key_starts) s.start = clamp_to_int(p.key_starts.from(start), -kMaxPositions, p.cache.capacity);
  if (p.row_offsets) {
    s.batch = 0;
    s.first_row = clamp_to_int(p.row_offsets.from(first_row), 0, p.rows);
    s.rows = clamp_to_int(p.row_offsets.from(end_row), s.first_row, p.rows) - s.first_row;
  }
  if (p.lens_omit_rows) s.length = lesser(s.length + s.rows, p.cache.capacity);
  s.length -= s.start;
  s.tree = p.parents && s.rows <= kMaxTreeNodes;
  return s;
}

// The keys seen by any row whose depth is from `shallowest` to `deepest`. With the two swapped: by all of them.
SAMEBITS_INLINE KeyRange visible_keys(const AttentionParams& p, const Sequence& s, int shallowest, int deepest) {
  return {greater(greater(-s.start, 0), s.prefix() + shallowest - p.keys_before),
          lesser(s.length, s.prefix() + deepest + p.keys_after + 1)};
}

// In base 2; 0 without ALiBi.
SAMEBITS_INLINE float alibi_slope(const AttentionParams& p, const Sequence& s, int head) {
  return p.alibi_slopes ? *p.alibi_slopes.row<float>(s.index, head, 0) * kLog2e : 0;
}

// Query rows are packed with the heads of a group: packed row f is row f / group of the group's head f % group.
struct Unit {
  Sequence sequence;
  int first, count;  // packed rows; a ragged batch leaves some units empty

  SAMEBITS_INLINE bool operator==(const Unit& other) const {
    const Sequence &a = sequence, &b = other.sequence;
    return a.index == b.index && a.first_row == b.first_row && a.rows == b.rows && a.start == b.start &&
           a.length == b.length && first == other.first && count == other.count;
  }
  SAMEBITS_INLINE int first_query(Divisor group) const { return first / group; }
  SAMEBITS_INLINE int last_query(Divisor group) const { return (first + count - 1) / group; }
};

// The first unit of a ragged sequence. Leaves room for every earlier sequence's last, partly filled tile.
SAMEBITS_INLINE int64_t first_ragged_unit(int64_t rows_before, int64_t sequence, int64_t group, int64_t row_tile) {
  return (rows_before * group + sequence * (row_tile - 1)) / row_tile;
}

// What each sequence adds to first_ragged_unit()'s dividend, if all have as many rows.
inline Divisor even_ragged_pitch(int64_t rows, int64_t sequences, int64_t group, int64_t row_tile) {
  return Divisor::of(clamp_to_int(rows / greater<int64_t>(sequences, 1) * group + row_tile - 1, 1, INT32_MAX));
}

// Empty if the unit is not one of this sequence's.
SAMEBITS_INLINE Unit unit_within(const AttentionParams& p, const Sequence& sequence, int unit, int row_tile) {
  const int64_t tile = p.row_offsets ? unit - first_ragged_unit(sequence.first_row, sequence.index, p.group, row_tile)
                                     : unit % p.launch.units_per_sequence;
  const int folded = sequence.rows * p.group, first = clamp_to_int(tile * row_tile, 0, folded);
  return {sequence, first, tile < 0 ? 0 : lesser(folded - first, row_tile)};
}

// A ragged unit is first sought where it would be in an even batch, which spares a decode step the search.
SAMEBITS_INLINE Unit read_unit(const AttentionParams& p, int unit, int row_tile) {
  const auto start = [&](int row, int index) { return first_ragged_unit(row, index, p.group, row_tile); };
  const int last_row = clamp_to_int((unit + int64_t{1}) * row_tile - 1, 0, INT32_MAX);
  const int index =
      p.row_offsets ? lesser(last_row / p.launch.ragged_pitch, p.sequences - 1) : unit / p.launch.units_per_sequence;
  Sequence sequence = read_sequence(p, index);
  if (p.row_offsets) {
    const bool past_it = index + 1 < p.sequences && unit >= start(sequence.first_row + sequence.rows, index + 1);
    if (past_it || unit < start(sequence.first_row, index)) {
      sequence = read_sequence(
          p, last_start_at_or_before(p.sequences, unit, [&](int i) { return start(row_offset(p, i), i); }));
    }
  }
  return unit_within(p, sequence, unit, row_tile);
}

// The keys that a unit's rows see. A tree node may lie at any depth up to its row's number.
SAMEBITS_INLINE KeyRange unit_keys(const AttentionParams& p, const Unit& unit) {
  if (unit.count == 0) return {0, 0};
  return visible_keys(p, unit.sequence, unit.sequence.tree ? 0 : unit.first_query(p.group), unit.last_query(p.group));
}

// A tree node's path, as a mask with a bit for the node and for each ancestor. A parent is always an earlier row, so
// the d-th set bit is the ancestor at depth d. Any other value of `parent_of` makes a root.
template <class ParentOf>
SAMEBITS_INLINE uint64_t path_mask(int node, ParentOf parent_of) {
  uint64_t mask = 0;
  while (node >= 0) {
    mask |= uint64_t{1} << node;
    const int64_t parent = parent_of(node);
    node = parent >= 0 && parent < node ? static_cast<int>(parent) : -1;
  }
  return mask;
}

// The rows of a ragged call that lie before the first sequence or after the last. They give zeros.
struct UnownedRows {
  int before, after_from, count;

  SAMEBITS_INLINE explicit UnownedRows(const AttentionParams& p) {
    const IndexWords first = p.row_offsets.fetch(0), last = p.row_offsets.fetch(p.sequences);
    before = clamp_to_int(p.row_offsets.from(first), 0, p.rows);
    after_from = clamp_to_int(p.row_offsets.from(last), before, p.rows);
    count = before + p.rows - after_from;
  }
  SAMEBITS_INLINE int row(int i) const { return i < before ? i : after_from + i - before; }
};

}  // namespace samebits
