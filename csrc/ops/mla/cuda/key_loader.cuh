// Loads keys one by one, from any cache: sparse, float8, unaligned or in small pages.
//
// A thread finds one of the warp's keys, two tiles ahead. A filled panel is in the compute type, and a key that no row
// of the unit may see is zeros, unread.
#pragma once

#include "ops/mla/cuda/float8_tile.cuh"

namespace samebits::cuda {

template <class S>
class KeyLoader {
 public:
  SAMEBITS_DEVICE explicit KeyLoader(RingFiller<S>& ring) : p_(ring.p), ring_(ring), rows_{ring} {}

  SAMEBITS_DEVICE void run(const MlaItem& item) {
    ItemWalk walk(p_, item);
    PendingKey ahead;
    Tile next;
    int ahead_source = kNone;
    // Each step moves the tiles one stage on: from the walk to `ahead`, to `next`, and into the ring.
    for (int step = 0; !item.guess || step <= kGuessedTiles; ++step) {
      const Tile tile = next;
      next = {ahead_source};
      if (next.source != kNone) {
        next.place = place_of_key(p_, item.unit, next.source, ahead);
        prefetch(p_.sources[next.source].cache, next.place);
      }
      ahead_source = walk.done() ? kNone : walk.source;
      if (!walk.done()) {
        ahead =
            look_up_key(p_, item.unit, walk.source, walk.tile * kKeyTile + ring_.first_key() + ring_.lane % kWarpKeys);
        walk.advance(p_, item);
      }
      if (tile.source != kNone && !item.guess) load_tile(tile, next);
      if (next.source == kNone && ahead_source == kNone) return;
    }
  }

 private:
  static constexpr int kNone = -1, kWarpKeys = KeyRows<S>::kWarpKeys;

  struct Tile {
    int source = kNone;
    Place place = {};  // of the key that this thread found
    bool fetched = false;
  };

  // Into L2, a tile ahead. For float8, whose loaders are the busiest warps, this would cost more than it saves.
  SAMEBITS_DEVICE void prefetch(const LatentView& cache, Place place) const {
    if (place.page < 0 || cache.content.is_float8()) return;
    constexpr int kLanes = kWarp / kWarpKeys;  // that found this key
    const int own = ring_.lane / kWarpKeys;
    const char* content = cache.content.row(place) + own * kSlabRowBytes;
#pragma unroll
    for (int slab = 0; slab < S::kValueSlabs; slab += kLanes) prefetch_line(content + slab * kSlabRowBytes);
    if (ring_.has_rotary())
      prefetch_line(cache.rotary.row(place) + own * (kRotaryColumns * cache.rotary.element_bytes() - 1));
  }

  SAMEBITS_DEVICE void load_tile(const Tile& tile, Tile& next) {
    const LatentView& cache = p_.sources[tile.source].cache;
    ring_.lane = kept_lane_id();
    if (p_.sparse) {
      using Bits = std::conditional_t<kWarpKeys == 16, uint16_t, uint32_t>;
      const Bits found = __ballot_sync(kFullMask, tile.place.page >= 0);
      ring_.shared.ring.wait_until_empty(ring_.cursor);
      if (ring_.lane == 0) reinterpret_cast<Bits*>(&ring_.shared.found_keys[ring_.cursor.stage])[ring_.loader] = found;
    }
    if (!cache.aligned) return convert_slowly(cache, tile.place);
    cache.content.is_float8() ? widen_float8(cache, tile, next) : copy_as_stored(cache, tile.place);
  }

  // An item's first two tiles are fetched together, and each later one when the tile before it is nearly done. In a
  // short ring, a tile's panels are not free that early.
  SAMEBITS_DEVICE void widen_float8(const LatentView& cache, const Tile& tile, Tile& next) {
    const Float8Tile<S> float8_tile(ring_, cache);
    RingCursor later = ring_.cursor;
    later.advance(p_.launch.ring_panels, S::kPanels);
    next.fetched = next.source == tile.source && p_.launch.ring_panels >= 2 * S::kPanels;
    const bool together = !tile.fetched && next.fetched && ring_.has_room_for_tile(later);
#pragma unroll 1
    for (int i = tile.fetched; i <= together; ++i)
      float8_tile.fetch(i ? next.place : tile.place, i ? later : ring_.cursor);
    together ? wait_for_copies<1>() : wait_for_copies<0>();
    float8_tile.widen(tile.place, [&] {
      if (next.fetched && !together) float8_tile.fetch(next.place, later);
    });
  }

  SAMEBITS_DEVICE void copy_as_stored(const LatentView& cache, Place place) {
    const auto content = rows_.sources_of(cache.content, place);
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      ring_.template fill_panel<true>([&](uint32_t target, MBarrier&) {
        ring_.for_each_slab(
            panel, target, [&](uint32_t slab, int index) { rows_.copy_slab(slab, content, index); },
            [&](uint32_t slab) { rows_.copy_slab(slab, rows_.sources_of(cache.rotary, place), 0); });
      });
    }
  }

  SAMEBITS_DEVICE void convert_slowly(const LatentView& cache, Place place) {
#pragma unroll 1
    for (int first = 0; first < S::kPanels * kPanelSlabs; first += kPanelSlabs) {
      ring_.fill_panel([&](uint32_t target, MBarrier&) {
#pragma unroll 1
        for (int slab = first; slab < lesser(first + kPanelSlabs, p_.key_dim / kSlabColumns); ++slab) {
          const bool rotary = slab == S::kValueSlabs;
          rows_.convert_slab(target + (slab - first) * kLatentSlabBytes, cache, rotary ? cache.rotary : cache.content,
                             place, rotary ? 0 : slab * kSlabColumns);
        }
      });
    }
  }

  const MlaParams& p_;
  RingFiller<S>& ring_;
  const KeyRows<S> rows_;
};

}  // namespace samebits::cuda
