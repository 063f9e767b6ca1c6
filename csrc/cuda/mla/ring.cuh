// What MLA's two loaders share: a warp's share of the keys, its way through an item's tiles, and its place in the ring.
//
// A lone warp runs scalar code at about 6 cycles an instruction, and a tile lasts under 3,000. So the loops over
// panels and slabs are unrolled, and whatever can be is worked out once an item.
#pragma once

#include "cuda/mla/shape.cuh"

namespace samebits::cuda {

// The tiles of all an item's chains.
struct ItemWalk : ChainWalk {
  int chain;

  SAMEBITS_DEVICE ItemWalk(const MlaParams& p, const MlaItem& item)
      : ChainWalk(p, item.unit, item.first_chain), chain(item.first_chain) {}
  SAMEBITS_DEVICE void advance(const MlaParams& p, const MlaItem& item) {
    ChainWalk::advance(p, item.unit);
    if (__builtin_expect(done(), false) && ++chain < item.end_chain) ChainWalk::operator=({p, item.unit, chain});
  }
};

// How many tiles of a guessed item are asked into L2.
inline constexpr int kGuessedTiles = 2;

template <class S>
struct RingFiller {
  static constexpr int kWarpKeys = kKeyTile / S::kRowWarps;

  const MlaParams& p;
  MlaShared<S>& shared;
  const int loader;
  unsigned lane = 0;  // set afresh for each item, or all that follows from it would be held in registers throughout
  RingCursor cursor = {};

  SAMEBITS_DEVICE int first_key() const { return loader * kWarpKeys; }

  // Waits for the next panel's place, and calls write(its address, its barrier).
  template <class Write>
  SAMEBITS_DEVICE void fill_panel(Write write) {
    MBarrier& filled = shared.ring.filled[cursor.stage];
    shared.ring.wait_until_empty(cursor);
    write(shared.panel(p, cursor.stage), filled);
    filled.arrive_as_warp();
    cursor.advance(p.launch.ring_panels);
  }
};

}  // namespace samebits::cuda
