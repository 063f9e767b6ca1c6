// What MLA's two loaders share: a warp's share of the keys, its way through an item's tiles, and its place in the ring.
//
// A lone warp runs scalar code at about 6 cycles an instruction, and a tile lasts under 3,000. So the loops over
// panels and slabs are unrolled, and whatever can be is worked out once an item.
#pragma once

#include "ops/mla/cuda/shape.cuh"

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
  SAMEBITS_DEVICE bool has_rotary() const { return p.key_dim > S::kValueSlabs * kSlabColumns; }

  // Of the tile that begins at `first`. Panels are emptied in order.
  SAMEBITS_DEVICE RingCursor last_panel(RingCursor first) const {
    first.advance(p.launch.ring_panels, S::kPanels - 1);
    return first;
  }
  SAMEBITS_DEVICE bool has_room_for_tile(RingCursor first) const {
    const RingCursor last = last_panel(first);
    return __all_sync(kFullMask, shared.ring.emptied[last.stage].has_ended(last.parity ^ 1));
  }

  // Waits for the next panel's place, and calls write(its address, its barrier).
  template <bool kWaitsForCopies = false, class Write>
  SAMEBITS_DEVICE void fill_panel(Write write) {
    shared.ring.wait_until_empty(cursor);
    write(shared.panel(p, cursor.stage), shared.ring.filled[cursor.stage]);
    finish_panel<kWaitsForCopies>();
  }
  // Each thread arrives twice, so that the second time can be when its asynchronous copies have landed.
  template <bool kWaitsForCopies = false>
  SAMEBITS_DEVICE void finish_panel() {
    MBarrier& filled = shared.ring.filled[cursor.stage];
    filled.arrive_as_warp();
    kWaitsForCopies ? filled.arrive_after_copies() : filled.arrive_if(true);
    cursor.advance(p.launch.ring_panels);
  }

  // For a tile's panel at `address`: content(slab's address, its index in the tile), and rotary(slab's address).
  template <class Content, class Rotary>
  SAMEBITS_DEVICE void for_each_slab(int panel, uint32_t address, Content content, Rotary rotary) const {
#pragma unroll
    for (int slab = panel * kPanelSlabs; slab < lesser((panel + 1) * kPanelSlabs, +S::kValueSlabs); ++slab)
      content(address + slab % kPanelSlabs * kLatentSlabBytes, slab);
    if (panel == S::kPanels - 1 && has_rotary()) rotary(address + S::kValueSlabs % kPanelSlabs * kLatentSlabBytes);
  }
};

}  // namespace samebits::cuda
