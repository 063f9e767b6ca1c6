// MLA's order of sums on the CPU. Keys are cut into tiles of 64, by position or by their place in a list of indices.
// Tile t belongs to lane (t / run) % 32; a lane is one online-softmax chain over its tiles, ascending, the extra
// cache's last; lanes are folded left to right, and the sink comes last.
#pragma once

#include "ops/mla/geometry.h"

namespace samebits::cpu {

// A chain is a lane that holds keys. A unit's chains are numbered in lane order.
struct UnitChains {
  int run;  // in tiles
  int count = 0;
  int first_run = 0;  // the run of the first key
  int wrapped = 0;    // chains in the lanes before that run's

  SAMEBITS_INLINE UnitChains(const MlaParams& p, const MlaUnit& unit) : run(mla_cpu_run(p.sparse)) {
    const int end_tile = greater(unit.keys.end_tile(), unit.keys_of(1).end_tile());
    if (end_tile == 0) return;
    first_run = unit.keys.first_tile() / run;
    count = lesser((end_tile - 1) / run + 1 - first_run, kMlaCpuLanes);
    wrapped = greater(first_run % kMlaCpuLanes + count - kMlaCpuLanes, 0);
  }
  SAMEBITS_INLINE int first_run_of(int chain) const {
    return first_run + chain - wrapped + (chain < wrapped ? count : 0);
  }
};

// The tiles of one chain, in order.
class ChainWalk {
 public:
  int source = 0, tile;

  SAMEBITS_INLINE ChainWalk(const MlaUnit& unit, const UnitChains& chains, int chain)
      : run_(chains.run),
        first_(chains.first_run_of(chain) * run_),
        run_end_(first_ + run_),
        end_(unit.keys.end_tile()),
        extra_end_(unit.keys_of(1).end_tile()) {
    tile = greater(first_, unit.keys.first_tile());
    if (tile >= end_) next_source();
  }
  SAMEBITS_INLINE bool done() const { return source > 1; }
  SAMEBITS_INLINE void advance() {
    if (++tile == run_end_) {
      run_end_ += kMlaCpuLanes * run_;
      tile = run_end_ - run_;
    }
    if (tile >= end_) next_source();
  }

 private:
  SAMEBITS_INLINE void next_source() {
    tile = first_;
    run_end_ = first_ + run_;
    end_ = extra_end_;
    source = source == 0 && tile < end_ ? 1 : 2;
  }

  int run_, first_, run_end_, end_, extra_end_;  // tiles
};

}  // namespace samebits::cpu
