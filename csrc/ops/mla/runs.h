// MLA's order of sums on the GPU. As in attention (ops/attention/runs.h), tiles of 64 keys form runs, a run is one
// online softmax, and runs are folded left to right. A row's partial is 2 KB here, so the runs are longer.
//
// A dense call has runs of 4 tiles up to key 2,048, of 8 up to 16,384, and twice as long for each 4 times as many keys.
// A sparse call cuts its tiles by place in the list of indices, and all its runs have 4.
#pragma once

#include <climits>

#include "ops/attention/runs.h"

namespace samebits {

inline constexpr int kShortMlaRun = 4;

// Level j has runs of 2^j tiles. From level 3 on, it ends at tile 4^(j + 1).
struct MlaRuns {
  int short_tiles;  // that level 2 has
  int top_level;

  static MlaRuns sparse() { return {INT_MAX, 2}; }
  // Runs stop growing at a window's size, or a late window would lie within one run.
  static MlaRuns dense(int window_tiles) {
    constexpr MlaRuns kUnbounded{32, 31};
    const int top_level = kUnbounded.level_of(window_tiles - 1);
    return top_level == 2 ? sparse() : MlaRuns{kUnbounded.short_tiles, top_level};
  }

  SAMEBITS_INLINE int length_at(int tile) const { return 1 << level_of(tile); }
  // A level that has only begun does not count.
  SAMEBITS_INLINE int longest_before(int end) const { return length_at(greater(end - 1 - length_at(end - 1) / 2, 0)); }
  SAMEBITS_INLINE int start_of(int tile) const { return tile & -length_at(tile); }
  SAMEBITS_INLINE int start_from(int tile) const { return start_of(tile + length_at(tile) - 1); }
  SAMEBITS_INLINE int run_of(int tile) const {
    const int level = level_of(tile);
    return (tile >> level) + (level > 2 ? short_tiles / 8 + (2 << level) - 16 : 0);
  }
  SAMEBITS_INLINE int first_tile(int run) const {
    const int later = run - short_tiles / 8 + 16, level = bounded(floor_log2(greater(later, 0) / 3));
    return run < short_tiles / 4 ? 4 * run : (later - (2 << level)) << level;
  }

 private:
  SAMEBITS_INLINE int bounded(int level) const { return lesser(greater(level, 3), top_level); }
  SAMEBITS_INLINE int level_of(int tile) const { return tile < short_tiles ? 2 : bounded(floor_log2(tile) >> 1); }
};

}  // namespace samebits
