// The mixed schedule's decisions: the height of the row tiles, the order of the sequences, and where they are cut.
//
// Sequences with many rows come first, since their partials are large, and then the others, each kind longest first.
// A small call is cut so that each block has one item. In a larger one, a unit is cut if it would outlast the others.
#pragma once

#include "core/cuda/block_scan.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/attention/cuda/queue_items.cuh"

namespace samebits::cuda {

inline constexpr int kPlanWarps = 12, kPlanThreads = kPlanWarps * kWarp;

SAMEBITS_DEVICE KeyRange sequence_keys(const AttentionParams& p, const Sequence& s) {
  return visible_keys(p, s, 0, s.rows - 1);
}

// How a sequence's packed rows are divided.
struct RowTiles {
  int height, units, halves;  // of the values

  SAMEBITS_DEVICE static RowTiles of(const AttentionParams& p, int rows, bool tall) {
    if (!tall || rows <= kShortRowTile) return {kShortRowTile, ceil_div(rows, kShortRowTile), 1};
    return {kTallRowTile, ceil_div(rows, kTallRowTile), p.launch.queue.value_halves()};
  }
  SAMEBITS_DEVICE int items() const { return units * halves; }
};

struct QueuePlan {
  struct alignas(16) Lengths {
    int first_row, rows, start, length;
  } lengths[WorkQueue::kMaxSequences];

  // In the queue's order.
  struct alignas(16) Entry {
    int16_t sequence, cut;  // -1 for a sequence that stays whole
    int first_item;
    int first_end, grain;  // of its Cut
  } entries[WorkQueue::kMaxSequences];

  CutSequence cuts[WorkQueue::kMaxCutSequences];
  bool tall;

  SAMEBITS_DEVICE Sequence sequence(const AttentionParams& p, int index) const {
    const Lengths l = lengths[index];
    return {index,    p.row_offsets ? 0 : index,           l.first_row, l.rows, l.start,
            l.length, p.parents && l.rows <= kMaxTreeNodes};
  }

  // By the whole block. Returns whether any length differs from what the plan held.
  SAMEBITS_DEVICE bool read_lengths(const AttentionParams& p, bool holds_some) {
    bool changed = !holds_some;
#pragma unroll 1
    for (int index = threadIdx.x; index < p.sequences; index += kPlanThreads) {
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
    alignas(16) char scans[5][BlockScan<int, kPlanWarps>::kBytes];
    uint8_t class_sizes[WorkQueue::kMaxSequences / kWarp][kWarp];  // in each 32 sequences
    int wave_items[kWarp];                                         // for each of one_wave_us()'s candidates
    struct Rank {
      uint8_t size_class, among_32;
    } ranks[WorkQueue::kMaxSequences];
  };

  SAMEBITS_DEVICE QueuePlanner(const AttentionParams& p, QueuePlan& plan, Scratch& scratch)
      : p_(p), queue_(p.launch.queue), plan_(plan), scratch_(scratch) {}

  SAMEBITS_DEVICE QueueHead::Counts run() {
    const Work all = choose_row_tile();
    sort();
    const QueueHead::Counts counts = number_items(wish_for_cuts(all, one_wave_us(all)));
    __syncthreads();
    return counts;
  }

 private:
  static constexpr float kItemUs = 1.5;  // besides its tiles
  static constexpr float kLeastPartUs = 6;
  // A block can stream about twice its share of the memory's bandwidth, so one wave may be that uneven.
  static constexpr float kUnevenWave = 1.8, kWaveSlackUs = 8;
  static constexpr float kFirstShare = 0.95;  // a part is rounded up to the end of a run
  // The tiles that a cut must take off a block, in one wave and in a longer queue, and for each row of its partials.
  static constexpr float kWaveGain = 1, kQueueGain = 6, kGainPerRow = 0.04;

  struct Load {
    int rows;                     // packed
    int first_tiles, last_tiles;  // that its first and its last row see
  };
  struct Work {
    float us, items, light_items;  // the last are those of sequences with few rows

    SAMEBITS_DEVICE Work operator+(Work b) const { return {us + b.us, items + b.items, light_items + b.light_items}; }
  };
  struct Times {
    float tile_us, longest_us, work_us, items;
  };

  SAMEBITS_DEVICE Load load_of(const Sequence& s) const {
    return {s.rows * p_.group, visible_keys(p_, s, 0, 0).tiles(), visible_keys(p_, s, s.rows - 1, s.rows - 1).tiles()};
  }
  // A sequence's items share one read of its keys from memory.
  SAMEBITS_DEVICE Times times_of(Load load, bool tall) const {
    if (load.rows == 0) return {};
    const RowTiles row_tiles = RowTiles::of(p_, load.rows, tall);
    const float computing_us = row_tiles.height == kTallRowTile ? queue_.tall_us : queue_.short_us;
    const float tile_us = fmaxf(computing_us, __fdividef(queue_.streaming_us, row_tiles.items()));
    const float items = 1.0f * p_.cache.heads * row_tiles.items(),
                mean_tiles = 0.5f * (load.first_tiles + load.last_tiles);
    return {tile_us, greater(load.first_tiles, load.last_tiles) * tile_us + kItemUs,
            items * (mean_tiles * tile_us + kItemUs), items};
  }
  SAMEBITS_DEVICE float each_block(float amount) const { return __fdividef(amount, p_.launch.blocks); }

  // Calls body(index, whether it is a sequence's) in every thread, in rounds.
  template <class Body>
  SAMEBITS_DEVICE void for_each(Body body) const {
#pragma unroll 1
    for (int first = 0; first < p_.sequences; first += kPlanThreads)
      body(first + threadIdx.x, first + threadIdx.x < p_.sequences);
  }
  SAMEBITS_DEVICE Sequence sequence_at(int entry, bool exists) const {
    return exists ? plan_.sequence(p_, plan_.entries[entry].sequence) : Sequence{};
  }

  // Ten classes for sequences with many rows, an octave each, and then twenty of half an octave.
  SAMEBITS_DEVICE static int class_of(Load load, Times times) {
    const int half_octaves = (__float_as_int(times.longest_us) - __float_as_int(4.0f)) >> 22;
    const int level = lesser(greater(half_octaves, 0), 19);
    return load.rows > kShortRowTile ? 9 - level / 2 : 29 - level;
  }

  struct Totals {
    float tall_us, short_us, tall_items, short_items;

    SAMEBITS_DEVICE Totals operator+(const Totals& b) const {
      return {tall_us + b.tall_us, short_us + b.short_us, tall_items + b.tall_items, short_items + b.short_items};
    }
  };

  // Short tiles read more and overlap less, so they are for calls that tall ones would not spread over the card.
  // Returns all the work, and leaves each sequence's rank.
  SAMEBITS_DEVICE Work choose_row_tile() {
    if (threadIdx.x < kWarp) scratch_.wave_items[threadIdx.x] = 0;
    BlockScan<Totals, kPlanWarps> scan(scratch_.scans[0]);
    for_each([&](int index, bool exists) {
      const Load load = load_of(exists ? plan_.sequence(p_, index) : Sequence{});
      const Times tall = times_of(load, true), low = times_of(load, false);
      const uint8_t own = class_of(load, tall);
      const unsigned alike = __match_any_sync(kFullMask, exists ? own : -1);
      if (index < WorkQueue::kMaxSequences) scratch_.class_sizes[index / kWarp][lane_id()] = 0;
      __syncwarp();
      const uint8_t rank = __popc(alike & ((1u << lane_id()) - 1));
      if (exists && rank == 0) scratch_.class_sizes[index / kWarp][own] = __popc(alike);
      if (exists) scratch_.ranks[index] = {own, rank};
      scan.before({tall.work_us, low.work_us, tall.items, low.items});
    });
    const Totals all = scan.total();
    tall_ = all.short_items > p_.launch.blocks || queue_.value_halves() > 1;
    if (threadIdx.x == 0) plan_.tall = tall_;
    return tall_ ? Work{all.tall_us, all.tall_items} : Work{all.short_us, all.short_items};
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
      const Scratch::Rank rank = exists ? scratch_.ranks[index] : Scratch::Rank{};
      const int first = __shfl_sync(kFullMask, warp_running_sum(size) - size + earlier, rank.size_class);
      if (exists) plan_.entries[first + rank.among_32].sequence = index;
    });
    __syncthreads();
  }

  // A sequence's cut into parts of about these times, if that is worth its partials and their fold.
  SAMEBITS_DEVICE Cut cut_of(const Sequence& s, Load load, float tile_us, float first_us, float later_us,
                             float least_gain) const {
    const TileSpan tiles = sequence_keys(p_, s).walked_tiles();
    const RowTiles row_tiles = RowTiles::of(p_, load.rows, tall_);
    const float first = __fdividef(first_us, tile_us), later = __fdividef(later_us, tile_us);
    // Every unit of a cut sequence walks all of its tiles, which a whole prompt's early rows do not see.
    const bool alike = tiles.size() <= load.first_tiles + load.first_tiles / 4 + 2;
    if (load.rows == 0 || !alike ||
        !(tiles.size() > first + least_gain + kGainPerRow * lesser(load.rows, row_tiles.height)))
      return Cut::whole(tiles);
    const float least = 1 + tiles.size() * (1.0f / WorkQueue::kItemsPerCut) * row_tiles.items();
    return Cut::of(p_.launch.runs, tiles, fmaxf(first, 1), fminf(fmaxf(later, least), tiles.size()));
  }

  // The shortest parts that leave no block a second item, or 0 if those would leave the blocks too uneven. Each thread
  // of a warp tries one length.
  SAMEBITS_DEVICE float one_wave_us(Work all) {
    if (all.items > p_.launch.blocks) return 0;
    const float share_us = each_block(all.us), most_us = kUnevenWave * share_us + kWaveSlackUs;
    const float own_us = share_us + (most_us - share_us) * lane_id() * (1.0f / kWarp);
    int items = 0;
#pragma unroll 1
    for (int index = warp_id(); index < p_.sequences; index += kPlanWarps) {
      const Sequence s = plan_.sequence(p_, index);
      if (s.rows == 0) continue;
      const Load load = load_of(s);
      const Times times = times_of(load, tall_);
      items += times.items * cut_of(s, load, times.tile_us, own_us - kItemUs, own_us - kItemUs, kWaveGain).parts();
    }
    atomicAdd(&scratch_.wave_items[lane_id()], items);
    __syncthreads();
    const unsigned fit = __ballot_sync(kFullMask, scratch_.wave_items[lane_id()] <= p_.launch.blocks);
    return fit == 0 ? 0 : __shfl_sync(kFullMask, own_us, __ffs(fit) - 1);
  }

  // Without `wave_us`, a unit's first part lasts as long as all the work from the start of its wave, and its other
  // parts are short enough for the work after it to even out the blocks. Returns the share of these partials that the
  // pool can hold.
  SAMEBITS_DEVICE float wish_for_cuts(Work all, float wave_us) {
    BlockScan<Work, kPlanWarps> work(scratch_.scans[1]);
    BlockScan<float, kPlanWarps> pool_rows(scratch_.scans[2]);
    for_each([&](int entry, bool exists) {
      const Sequence s = sequence_at(entry, exists);
      const Load load = load_of(s);
      const Times times = times_of(load, tall_);
      const Work before = work.before({times.work_us, times.items, load.rows <= kShortRowTile ? times.items : 0});
      const float left_us = all.us - before.us;
      const bool rest_alike =
          times.longest_us * (all.items - before.items) <= 1.15f * left_us && load.rows <= kShortRowTile;
      // What the other blocks still have to do of the items before: all in the first wave, and later, on average, half.
      // Equal items end together.
      const float running = rest_alike ? static_cast<int>(before.items) % p_.launch.blocks : 0.5f * p_.launch.blocks;
      const float in_wave_us =
          before.items < p_.launch.blocks ? before.us : fminf(running, before.light_items) * times.longest_us;
      float first_us = kFirstShare * each_block(left_us + in_wave_us);
      float later_us = fmaxf(each_block(left_us - 0.5f * times.work_us), kLeastPartUs);
      // Equal items that fill over half of the last wave still draw all of the memory's bandwidth.
      if (rest_alike && first_us > 0.55f * times.longest_us) first_us = fmaxf(first_us, times.longest_us);
      if (wave_us > 0) first_us = later_us = wave_us - kItemUs;
      const Cut cut = cut_of(s, load, times.tile_us, first_us, later_us, wave_us > 0 ? kWaveGain : kQueueGain);
      if (exists) plan_.entries[entry].first_end = cut.first_end, plan_.entries[entry].grain = cut.grain;
      pool_rows.before(1.0f * cut.partials(p_.launch.runs) * load.rows * p_.cache.heads);
    });
    return __fdividef(0.999f * queue_.pool_rows, fmaxf(pool_rows.total(), 1));
  }

  struct Counts {
    int items, cuts, pool_rows, folds;

    SAMEBITS_DEVICE Counts operator+(const Counts& b) const {
      return {items + b.items, cuts + b.cuts, pool_rows + b.pool_rows, folds + b.folds};
    }
  };

  SAMEBITS_DEVICE QueueHead::Counts number_items(float room) {
    BlockScan<Counts, kPlanWarps> scan(scratch_.scans[3]);
    BlockScan<int, kPlanWarps> wishers(scratch_.scans[4]);
    const Runs runs = p_.launch.runs;
    for_each([&](int index, bool exists) {
      const Sequence s = sequence_at(index, exists);
      Cut cut = Cut::whole(sequence_keys(p_, s).walked_tiles());
      if (exists) cut = {cut.tiles, plan_.entries[index].first_end, plan_.entries[index].grain};
      if (room < 1) cut = cut.leaving(runs, room * cut.partials(runs));
      if (p_.sequences > WorkQueue::kMaxCutSequences && wishers.before(!cut.is_whole()) >= WorkQueue::kMaxCutSequences)
        cut = Cut::whole(cut.tiles);
      const int rows = s.rows * p_.group, heads = p_.cache.heads, partials = cut.partials(runs), is_cut = partials > 0;
      const int items = RowTiles::of(p_, rows, tall_).items() * cut.parts();
      const Counts before = scan.before(
          {items, is_cut, heads * rows * partials, is_cut * heads * CutSequence::folds_per_head(rows, partials)});
      if (exists)
        plan_.entries[index] = {static_cast<int16_t>(s.index), static_cast<int16_t>(is_cut ? before.cuts : -1),
                                before.items, cut.first_end, cut.grain};
      if (is_cut)
        plan_.cuts[before.cuts] = {s.batch, s.first_row, rows, partials, before.pool_rows, heads * items, before.folds};
    });
    const Counts all = scan.total();
    // Sequences whose rows overlap, as only garbage offsets make them, could have more items than there is room for.
    return all.items >= 0 && all.items <= queue_.items ? QueueHead::Counts{all.items, all.cuts, all.folds}
                                                       : QueueHead::Counts{};
  }

  const AttentionParams& p_;
  const WorkQueue& queue_;
  QueuePlan& plan_;
  Scratch& scratch_;
  bool tall_;
};

}  // namespace samebits::cuda
