// Attention's order of sums on the GPU. Keys are cut into tiles of 64 by position, and consecutive tiles form runs. A
// run is one online-softmax chain (cuda/weights.cuh); runs are folded left to right, and the sink comes last. A
// schedule only decides which block takes which runs.
//
// Short runs let a few rows fill the card, and long ones leave fewer partials to store and to fold. So a run's length
// grows as the square root of its position: 2 tiles up to key 1,024, 4 up to 4,096, 8 up to 16,384, and so on.
#pragma once

#include "core/views.h"

namespace samebits {

SAMEBITS_INLINE int floor_log2(int value) {
#if defined(__CUDA_ARCH__)
  return 31 - __clz(value | 1);
#else
  return 31 - __builtin_clz(value | 1);
#endif
}

struct TileSpan {
  int begin, end;

  SAMEBITS_INLINE int size() const { return end - begin; }
};

// Level j has runs of 2^j tiles, and ends at tile 4^(j + 1).
struct Runs {
  int top_level;  // runs stop growing at a window's size, or a late window would lie within one run

  static Runs of(int window_tiles) { return {Runs{31}.level_of(window_tiles - 1)}; }

  SAMEBITS_INLINE int length_at(int tile) const { return 1 << level_of(tile); }
  SAMEBITS_INLINE int longest_before(int end) const { return length_at(end - 1); }
  SAMEBITS_INLINE int start_of(int tile) const { return tile & -length_at(tile); }
  SAMEBITS_INLINE int start_from(int tile) const { return start_of(tile + length_at(tile) - 1); }
  SAMEBITS_INLINE int run_of(int tile) const {
    const int level = level_of(tile);
    return (tile >> level) + (2 << level) - 4;
  }
  SAMEBITS_INLINE int first_tile(int run) const {
    const int level = bounded(floor_log2((run + 4) / 3));
    return (run + 4 - (2 << level)) << level;
  }

 private:
  SAMEBITS_INLINE int bounded(int level) const { return lesser(greater(level, 1), top_level); }
  SAMEBITS_INLINE int level_of(int tile) const { return bounded(floor_log2(tile) >> 1); }
};

// Divides tiles among blocks, at the starts of runs. The fold goes left to right, so the first part's block folds its
// own runs into partial 0, and every later run is a partial of its own.
struct Cut {
  TileSpan tiles;
  int first_end;  // of the first part
  int grain;      // the length of the others, give or take the start of a run

  SAMEBITS_INLINE static Cut whole(TileSpan tiles) { return {tiles, tiles.end, 1}; }

  // The first part has `first` tiles or more, and the others `later` or more.
  template <class AnyRuns>
  SAMEBITS_INLINE static Cut of(AnyRuns runs, TileSpan tiles, int first, int later) {
    const int longest = runs.longest_before(tiles.end);
    return {tiles, lesser(runs.start_from(tiles.begin + first), tiles.end), (later + longest - 1) & -longest};
  }
  template <class AnyRuns>
  SAMEBITS_INLINE static Cut into(AnyRuns runs, TileSpan tiles, int most_parts) {
    const int each = ceil_div<unsigned>(tiles.size(), most_parts), longest = runs.longest_before(tiles.end);
    return of(runs, tiles, greater(each, longest), each);
  }
  // With a first part that is long enough to leave no more partials than that.
  template <class AnyRuns>
  SAMEBITS_INLINE Cut leaving(AnyRuns runs, int most_partials) const {
    const int earliest = runs.first_tile(greater(runs.run_of(tiles.end - 1) + 2 - most_partials, 0));
    return {tiles, lesser(greater(first_end, earliest), tiles.end), grain};
  }

  SAMEBITS_INLINE bool is_whole() const { return first_end == tiles.end; }
  SAMEBITS_INLINE int parts() const { return 1 + ceil_div<unsigned>(tiles.end - first_end, grain); }
  template <class AnyRuns>
  SAMEBITS_INLINE int partials(AnyRuns runs) const {
    return is_whole() ? 0 : partial_at(runs, tiles.end - 1) + 1;
  }
  template <class AnyRuns>
  SAMEBITS_INLINE int partial_at(AnyRuns runs, int tile) const {
    return tile < first_end ? 0 : runs.run_of(tile) - runs.run_of(first_end) + 1;
  }
  // Empty from parts() on.
  template <class AnyRuns>
  SAMEBITS_INLINE TileSpan part(AnyRuns runs, int index) const {
    const auto start = [&](int tile) { return tile < tiles.end ? runs.start_of(tile) : tiles.end; };
    const int end = first_end + index * grain;
    return {index == 0 ? tiles.begin : start(end - grain), start(end)};
  }
};

}  // namespace samebits
