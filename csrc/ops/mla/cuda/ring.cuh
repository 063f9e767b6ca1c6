// What MLA's two loaders share: a warp's share of the keys, and its place in the ring.
//
// A lone warp runs scalar code at about 6 cycles an instruction, and a tile lasts under 3,000. So the loops that start
// copies are unrolled, and branches are few.
#pragma once

#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// How many tiles of a guessed item are asked into L2, or looked up.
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

  // Waits for the next panel's place, and calls write(its address, its barrier).
  template <bool kWaitsForCopies = false, class Write>
  SAMEBITS_DEVICE void fill_panel(Write write) {
    shared.ring.wait_until_empty(cursor);
    write(shared.panel(p, cursor.stage), shared.ring.filled[cursor.stage]);
    hand_over_panel<kWaitsForCopies>();
  }
  // Each thread arrives twice, so that the second time can be when its asynchronous copies have landed.
  template <bool kWaitsForCopies = false>
  SAMEBITS_DEVICE void hand_over_panel() {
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
