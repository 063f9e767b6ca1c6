// MLA's work on the GPU. A job (ops/mla/params.h) is divided into units by rows, and may be cut into parts by runs. An
// item is one part of one unit.
#pragma once

#include "ops/attention/cuda/queue_items.cuh"
#include "ops/mla/geometry.h"

namespace samebits::cuda {

// Numbers a unit's tiles in both caches. The extra cache's follow the others, from the start of a run.
struct UnitTiles {
  int end, first_extra, extra;

  SAMEBITS_DEVICE UnitTiles(const MlaParams& p, const MlaUnit& unit)
      : end(p.sparse ? unit.keys.end_tile() : INT_MAX),
        first_extra(p.sparse ? (end + kShortMlaRun - 1) & -kShortMlaRun : INT_MAX),
        extra(unit.keys_of(1).end_tile()) {}

  SAMEBITS_DEVICE int after(int tile) const { return tile + 1 == end ? first_extra : tile + 1; }
  SAMEBITS_DEVICE int source_of(int tile) const { return extra > 0 && tile >= first_extra; }
  SAMEBITS_DEVICE int first_key(int tile) const { return (tile - (source_of(tile) ? first_extra : 0)) * kKeyTile; }
  // Those of `tiles` that lie in one cache, as that cache numbers them.
  SAMEBITS_DEVICE TileSpan within(int source, TileSpan tiles) const {
    if (extra == 0) return source ? TileSpan{0, 0} : tiles;
    return source ? TileSpan{greater(tiles.begin - first_extra, 0), tiles.end - first_extra}
                  : TileSpan{tiles.begin, lesser(tiles.end, end)};
  }

  // Never empty.
  SAMEBITS_DEVICE static TileSpan walked(const MlaParams& p, const MlaUnit& unit) {
    const UnitTiles tiles(p, unit);
    return tiles.extra > 0 ? TileSpan{0, tiles.first_extra + tiles.extra} : unit.keys.walked_tiles();
  }
};

struct MlaItem {
  enum Kind {
    kWhole,  // folds its runs into the output
    kFirst,  // folds them into the unit's first partial
    kLater,  // stores each as a partial
  };

  MlaUnit unit;  // no rows: the block has no more work
  TileSpan tiles;
  Kind kind;
  int pool_row;      // of the unit's first row, in the item's first partial
  int partial_rows;  // from there to the next partial
  bool guess;        // from lengths that may still change: only a hint for L2

  SAMEBITS_DEVICE static MlaItem whole(const MlaParams& p, const MlaUnit& unit) {
    return {unit, UnitTiles::walked(p, unit), kWhole, 0, 0};
  }
  SAMEBITS_DEVICE int run_end(const MlaParams& p, int tile) const {
    const int length = p.launch.runs.length_at(tile);
    return lesser((tile & -length) + length, tiles.end);
  }
  // The queue's slots are those of attention's items.
  SAMEBITS_DEVICE static MlaItem* queued(const MlaParams& p, int index) {
    return reinterpret_cast<MlaItem*>(QueueHead::of(p.rows).items() + index);
  }
};
static_assert(sizeof(MlaItem) <= sizeof(Item));

SAMEBITS_DEVICE bool is_same_job(const MlaUnit& a, const MlaUnit& b) {
  return a == b && a.keys.end == b.keys.end && a.extra_keys == b.extra_keys;
}

struct CutJob {
  MlaUnit rows;
  Cut cut;
  int first_pool_row;

  // A job that does not exist has no rows.
  SAMEBITS_DEVICE static CutJob read(const MlaParams& p, int index, bool exists) {
    MlaUnit rows = p.launch.jobs > 0 ? read_mla_job(p, exists ? index : 0) : MlaUnit{};
    if (!exists) rows = {};
    return {rows, Cut::whole(UnitTiles::walked(p, rows)), 0};
  }

  SAMEBITS_DEVICE int units(const MlaParams& p) const { return ceil_div<unsigned>(rows.count, p.rows.launch.row_tile); }
  // Every unit of a cut job walks all of its tiles, which the early rows of a prompt do not see.
  SAMEBITS_DEVICE bool may_be_cut(const MlaParams& p) const {
    return rows.count > 0 && (p.sparse || rows.sequence.rows <= cut.tiles.size() * (kKeyTile / 4));
  }
  SAMEBITS_DEVICE int partials(const MlaParams& p) const { return cut.partials(p.launch.runs); }
  SAMEBITS_DEVICE float pool_rows(const MlaParams& p) const { return 1.0f * partials(p) * rows.count; }
  // Keeps the job's share of the partials, if all jobs together want more rows than the pool has.
  SAMEBITS_DEVICE void fit_pool(const MlaParams& p, float wanted_rows) {
    const int room = p.rows.launch.queue.pool_rows;
    if (wanted_rows > room) cut = cut.leaving(p.launch.runs, __fdividef(0.999f * room, wanted_rows) * partials(p));
  }

  SAMEBITS_DEVICE int folds(const MlaParams& p) const {
    return cut.is_whole() ? 0 : CutSequence::folds_per_head(rows.count, partials(p));
  }
  SAMEBITS_DEVICE CutSequence for_folding(const MlaParams& p, int first_fold) const {
    const int first_row = rows.sequence.first_row + rows.first_query(p.rows.group);
    return {rows.sequence.batch, first_row, rows.count, partials(p), first_pool_row, 0, first_fold, 0};
  }

  // Units vary fastest, so those that read the same keys run side by side. The last rows see the most, and go first.
  SAMEBITS_DEVICE MlaItem item(const MlaParams& p, unsigned index) const {
    const int height = p.rows.launch.row_tile;
    const unsigned count = greater(units(p), 1), part = index / count;
    const int first = (count - 1 - (index - part * count)) * height;
    MlaUnit unit = rows;
    unit.first += first, unit.count = lesser(rows.count - first, height);
    if (!p.sparse) unit.keys = unit_keys(p.rows, unit);
    if (cut.is_whole()) return MlaItem::whole(p, unit);
    const TileSpan tiles = cut.part(p.launch.runs, part);
    const int pool_row = first_pool_row + cut.partial_at(p.launch.runs, tiles.begin) * rows.count + first;
    return {unit, tiles, part == 0 ? MlaItem::kFirst : MlaItem::kLater, pool_row, rows.count};
  }
};

}  // namespace samebits::cuda
