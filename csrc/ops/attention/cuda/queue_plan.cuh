// The mixed schedule's plan. Every block works out the same one from the lengths, and keeps it in shared memory.
//
// An item is one part of one unit's keys, for one KV head. Sequences with many rows come first, since their partials
// are large, and then the others, each kind longest first. A unit is cut if it would outlast the work that follows it.
#pragma once

#include "core/cuda/block_scan.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

inline constexpr int kQueueWarps = 12, kQueueThreads = kQueueWarps * kWarp;

struct QueuePlan {
  struct alignas(16) Lengths {
    int first_row, rows, start, length;
  } lengths[WorkQueue::kMaxSequences];

  // In the queue's order.
  struct alignas(8) Entry {
    int first_item;
    int16_t sequence, cut;  // -1 for a sequence that stays whole
  } entries[WorkQueue::kMaxSequences];

  // All of a sequence's units are cut alike. Its rows in the pool are [KV head][partial][packed row].
  struct CutSequence {
    int16_t sequence, entry;
    int first_end, grain;
    int first_pool_row;
    int first_fold;  // a fold is one row of one head
  } cuts[WorkQueue::kMaxCutSequences];

  int row_tile, items, cut_count, folds;

  SAMEBITS_DEVICE Sequence sequence(const AttentionParams& p, int index) const {
    const Lengths l = lengths[index];
    return {index,    p.row_offsets ? 0 : index,           l.first_row, l.rows, l.start,
            l.length, p.parents && l.rows <= kMaxTreeNodes};
  }
  SAMEBITS_DEVICE static KeyRange keys_of(const AttentionParams& p, const Sequence& s) {
    return visible_keys(p, s, 0, s.rows - 1);
  }
  SAMEBITS_DEVICE Cut cut(const AttentionParams& p, const Sequence& s, int index) const {
    return {keys_of(p, s).walked_tiles(), cuts[index].first_end, cuts[index].grain};
  }
  SAMEBITS_DEVICE int units_of(int packed_rows) const {
    return (packed_rows + row_tile - 1) >> (row_tile == kTallRowTile ? 7 : 6);
  }
  SAMEBITS_DEVICE int items_of(const AttentionParams& p, int entry) const {
    return (entry + 1 < p.sequences ? entries[entry + 1].first_item : items) - entries[entry].first_item;
  }

  // By the whole block. Returns whether any length differs from what the plan held.
  SAMEBITS_DEVICE bool read_lengths(const AttentionParams& p, bool holds_some) {
    bool changed = !holds_some;
#pragma unroll 1
    for (int first = 0; first < p.sequences; first += kQueueThreads) {
      const int index = first + threadIdx.x;
      if (index >= p.sequences) continue;
      const Sequence s = read_sequence(p, index);
      const Lengths old = holds_some ? lengths[index] : Lengths{};
      changed |= old.first_row != s.first_row || old.rows != s.rows || old.start != s.start || old.length != s.length;
      lengths[index] = {s.first_row, s.rows, s.start, s.length};
    }
    return __syncthreads_or(changed);
  }
};

// Fills in a plan that holds the lengths. The whole block takes part, a thread for each sequence.
class QueuePlanner {
 public:
  struct Scratch {
    alignas(16) char scans[4][BlockScan<int, kQueueWarps>::kBytes];
    uint8_t class_sizes[WorkQueue::kMaxSequences / kWarp][kWarp];  // in each 32 sequences
    struct Wish {
      int first_end, grain;
    } wishes[WorkQueue::kMaxSequences];
  };

  SAMEBITS_DEVICE QueuePlanner(const AttentionParams& p, QueuePlan& plan, Scratch& scratch)
      : p_(p), queue_(p.launch.queue), plan_(plan), scratch_(scratch) {}

  SAMEBITS_DEVICE void run() {
    const float work_us = choose_row_tile();
    sort();
    number_items(wish_for_cuts(work_us));
  }

 private:
  static constexpr float kItemUs = 1;  // besides its tiles

  struct Load {
    int rows;                     // packed
    int first_tiles, last_tiles;  // that its first and its last row see

    SAMEBITS_DEVICE float units(bool tall) const { return ceil_div(rows, tall ? kTallRowTile : kShortRowTile); }
  };
  struct Times {
    float tile_us, longest_us, work_us;
  };

  SAMEBITS_DEVICE Load load_of(const Sequence& s) const {
    return {s.rows * p_.group, visible_keys(p_, s, 0, 0).tiles(), visible_keys(p_, s, s.rows - 1, s.rows - 1).tiles()};
  }
  // A sequence's units share one read of its keys from memory.
  SAMEBITS_DEVICE Times times_of(Load load, bool tall) const {
    if (load.rows == 0) return {};
    const float units = tall ? load.units(true) : load.units(false);
    const float tile_us = fmaxf(tall && load.rows > kShortRowTile ? queue_.tall_us : queue_.short_us,
                                __fdividef(queue_.streaming_us, units));
    const float mean_tiles = 0.5f * (load.first_tiles + load.last_tiles);
    return {tile_us, greater(load.first_tiles, load.last_tiles) * tile_us + kItemUs,
            p_.cache.heads * units * (mean_tiles * tile_us + kItemUs)};
  }

  // Calls body(index, whether it is a sequence's) in every thread, in rounds.
  template <class Body>
  SAMEBITS_DEVICE void for_each(Body body) const {
#pragma unroll 1
    for (int first = 0; first < p_.sequences; first += kQueueThreads)
      body(first + threadIdx.x, first + threadIdx.x < p_.sequences);
  }
  SAMEBITS_DEVICE Sequence sequence_or_none(int index, bool exists) const {
    return exists ? plan_.sequence(p_, index) : Sequence{};
  }

  // Twelve classes for sequences with many rows, an octave each, and then twenty of half an octave.
  SAMEBITS_DEVICE int class_of(Load load) const {
    const int half_octaves = (__float_as_int(times_of(load, true).longest_us) - __float_as_int(4.0f)) >> 22;
    const int level = lesser(greater(half_octaves, 0), 19);
    return load.rows > kShortRowTile ? 11 - level / 2 : 31 - level;
  }

  struct Totals {
    float tall_us, short_us, short_units, longest_tall_us;

    SAMEBITS_DEVICE Totals operator+(const Totals& b) const {
      return {tall_us + b.tall_us, short_us + b.short_us, short_units + b.short_units,
              fmaxf(longest_tall_us, b.longest_tall_us)};
    }
  };

  // Short tiles read more and overlap less, so they are for calls that tall ones would not spread over the card.
  // Returns the time of all the work, and leaves each sequence's class and its rank among 32.
  SAMEBITS_DEVICE float choose_row_tile() {
    BlockScan<Totals, kQueueWarps> scan(scratch_.scans[0]);
    for_each([&](int index, bool exists) {
      const Load load = load_of(sequence_or_none(index, exists));
      const int own = class_of(load);
      const unsigned alike = __match_any_sync(kFullMask, exists ? own : -1);
      if (index < WorkQueue::kMaxSequences) scratch_.class_sizes[index / kWarp][lane_id()] = 0;
      __syncwarp();
      const int rank = __popc(alike & ((1u << lane_id()) - 1));
      if (exists && rank == 0) scratch_.class_sizes[index / kWarp][own] = __popc(alike);
      if (exists) scratch_.wishes[index] = {own, rank};
      const Times tall = times_of(load, true);
      scan.before({tall.work_us, times_of(load, false).work_us, p_.cache.heads * load.units(false),
                   load.rows > kShortRowTile ? tall.longest_us : 0});
    });
    const Totals all = scan.total();
    tall_ =
        all.short_units > gridDim.x && all.short_us * (share() + __fdividef(1, all.short_units)) > all.longest_tall_us;
    if (queue_.tune[4] != 0) tall_ = queue_.tune[4] > 0;  // TUNE
    if (threadIdx.x == 0) plan_.row_tile = tall_ ? kTallRowTile : kShortRowTile;
    return tall_ ? all.tall_us : all.short_us;
  }

  // A counting sort, in which thread c of each warp adds up class c.
  SAMEBITS_DEVICE void sort() {
    for_each([&](int index, bool exists) {
      int size = 0, earlier = 0;
#pragma unroll 4
      for (int group = 0; group < ceil_div(p_.sequences, kWarp); ++group) {
        if (group == index / kWarp) earlier = size;
        size += scratch_.class_sizes[group][lane_id()];
      }
      const Scratch::Wish place = exists ? scratch_.wishes[index] : Scratch::Wish{};
      const int first = __shfl_sync(kFullMask, warp_running_sum(size) - size + earlier, place.first_end);
      if (exists) plan_.entries[first + place.grain].sequence = index;
    });
    __syncthreads();
  }

  struct Amount {
    float value;

    SAMEBITS_DEVICE Amount operator+(Amount b) const { return {value + b.value}; }
  };

  // A unit's first part lasts as long as all the work from its sequence on, and its other parts are short enough for
  // the work after it to even out the blocks. Returns the share of these partials that the pool can hold.
  SAMEBITS_DEVICE float wish_for_cuts(float work_us) {
    BlockScan<Amount, kQueueWarps> work(scratch_.scans[1]), pool_rows(scratch_.scans[2]);
    const Runs runs = p_.launch.runs;
    for_each([&](int entry, bool exists) {
      const Sequence s = sequence_or_none(exists ? plan_.entries[entry].sequence : 0, exists);
      const Load load = load_of(s);
      const Times times = times_of(load, tall_);
      const float left_us = work_us - work.before({times.work_us}).value,
                  tiles_per_us = __fdividef(share(), times.tile_us);
      const TileSpan tiles = QueuePlan::keys_of(p_, s).walked_tiles();
      const float first = queue_.tune[0] * left_us * tiles_per_us,
                  later = (left_us - queue_.tune[3] * times.work_us) * tiles_per_us;
      const float extra = queue_.tune[2] * lesser(load.rows, tall_ ? kTallRowTile : kShortRowTile);
      // Every unit of a cut sequence walks all of its tiles, which a whole prompt's early rows do not see.
      const bool alike = tiles.size() <= load.first_tiles + load.first_tiles / 4 + 2;
      Cut cut = Cut::whole(tiles);
      if (load.rows > 0 && alike && tiles.size() > first + queue_.tune[1] + extra)
        cut = Cut::of(runs, tiles, fmaxf(first, queue_.tune[5] / 2), fmaxf(later, queue_.tune[5] + extra));
      if (exists) scratch_.wishes[entry] = {cut.first_end, cut.grain};
      pool_rows.before({1.0f * cut.partials(runs) * load.rows * p_.cache.heads});
    });
    return __fdividef(0.999f * queue_.pool_rows, fmaxf(pool_rows.total().value, 1));
  }

  struct Counts {
    int items, cuts, pool_rows, folds;

    SAMEBITS_DEVICE Counts operator+(const Counts& b) const {
      return {items + b.items, cuts + b.cuts, pool_rows + b.pool_rows, folds + b.folds};
    }
  };

  SAMEBITS_DEVICE void number_items(float room) {
    BlockScan<Counts, kQueueWarps> scan(scratch_.scans[3]);
    BlockScan<int, kQueueWarps> wishers(scratch_.scans[0]);
    const Runs runs = p_.launch.runs;
    for_each([&](int entry, bool exists) {
      const Sequence s = sequence_or_none(exists ? plan_.entries[entry].sequence : 0, exists);
      Cut cut = Cut::whole(QueuePlan::keys_of(p_, s).walked_tiles());
      if (exists) cut = {cut.tiles, scratch_.wishes[entry].first_end, scratch_.wishes[entry].grain};
      if (room < 1) cut = cut.leaving(runs, room * cut.partials(runs));
      if (p_.sequences > WorkQueue::kMaxCutSequences && wishers.before(!cut.is_whole()) >= WorkQueue::kMaxCutSequences)
        cut = Cut::whole(cut.tiles);
      const int rows = s.rows * p_.group, heads = p_.cache.heads, is_cut = !cut.is_whole();
      const int units = tall_ ? ceil_div(rows, kTallRowTile) : ceil_div(rows, kShortRowTile);
      const Counts before =
          scan.before({heads * units * cut.parts(), is_cut, heads * rows * cut.partials(runs), heads * rows * is_cut});
      const int16_t sequence = s.index;
      if (exists) plan_.entries[entry] = {before.items, sequence, static_cast<int16_t>(is_cut ? before.cuts : -1)};
      if (is_cut)
        plan_.cuts[before.cuts] = {sequence,    static_cast<int16_t>(entry), cut.first_end, cut.grain, before.pool_rows,
                                   before.folds};
    });
    const Counts all = scan.total();
    if (threadIdx.x == 0) plan_.items = all.items, plan_.cut_count = all.cuts, plan_.folds = all.folds;
  }

  SAMEBITS_DEVICE static float share() { return __fdividef(1, gridDim.x); }

  const AttentionParams& p_;
  const WorkQueue& queue_;
  QueuePlan& plan_;
  Scratch& scratch_;
  bool tall_;
};

}  // namespace samebits::cuda
