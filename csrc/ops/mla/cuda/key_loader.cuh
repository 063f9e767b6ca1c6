// Loads keys one by one, from any cache: sparse, float8, unaligned or in small pages.
//
// A thread looks up one of the warp's keys two tiles ahead, and loads its scales one tile ahead. The keys are not
// prefetched, which costs more than it hides. A filled panel is in the compute type, and a key that no row of the unit
// may see is zeros, unread.
#pragma once

#include "ops/mla/cuda/float8_tile.cuh"

namespace samebits::cuda {

template <class S>
class KeyLoader {
 public:
  SAMEBITS_DEVICE explicit KeyLoader(RingFiller<S>& ring) : p_(ring.p), ring_(ring), rows_{ring} {}

  SAMEBITS_DEVICE void run(const MlaItem& item) {
#pragma unroll 1
    for (int source = 0; source < 2; ++source) {
      const TileSpan tiles = UnitTiles(p_, item.unit).within(source, item.tiles);
      if (__any_sync(kFullMask, tiles.end > tiles.begin)) load_source(item, source, tiles);
    }
  }

 private:
  static constexpr int kWarpKeys = KeyRows<S>::kWarpKeys;

  SAMEBITS_DEVICE void load_source(const MlaItem& item, int source, TileSpan tiles) {
    const LatentView& cache = p_.sources[source].cache;
    const bool guess = __any_sync(kFullMask, item.guess);
    const int first_loaded = guess ? INT_MAX : tiles.begin;
    const int end = guess ? lesser(tiles.end, tiles.begin + kGuessedTiles) - 1 : tiles.end;
    const bool widens = cache.aligned && cache.content.is_float8();
    PendingKey ahead;
    FoundKey next;
    for (int tile = tiles.begin - 2; __any_sync(kFullMask, tile < end); ++tile) {
      const bool loads = __any_sync(kFullMask, tile >= first_loaded);
      ring_.lane = kept_lane_id();
      Float8Tile<S> float8_tile(ring_, cache);
      if (loads) {
        report_found_keys(next.place);
        widens ? float8_tile.copy(next) : cache.aligned ? copy_as_stored(next) : convert_slowly(cache, next.place);
      }
      // While the copies are on their way.
      next = FoundKey::at(cache, place_of_key(p_, item.unit, source, ahead));
      const int key = (tile + 2) * kKeyTile + ring_.first_key() + ring_.lane % kWarpKeys;
      ahead = look_up_key(p_, item.unit, source, tile + 2 < tiles.end ? key : -1);
      if (loads && widens) float8_tile.widen();
    }
  }

  SAMEBITS_DEVICE void report_found_keys(Place place) const {
    if (!p_.sparse) return;
    using Bits = std::conditional_t<kWarpKeys == 16, uint16_t, uint32_t>;
    const Bits found = __ballot_sync(kFullMask, place.page >= 0);
    ring_.shared.ring.wait_until_empty(ring_.cursor);
    if (ring_.lane == 0) reinterpret_cast<Bits*>(&ring_.shared.found_keys[ring_.cursor.stage])[ring_.loader] = found;
  }

  SAMEBITS_DEVICE void copy_as_stored(const FoundKey& key) {
    const auto content = rows_.sources_of(key.content);
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      ring_.template fill_panel<true>([&](uint32_t target, MBarrier&) {
        ring_.for_each_slab(
            panel, target, [&](uint32_t slab, int index) { rows_.copy_slab(slab, content, index); },
            [&](uint32_t slab) { rows_.copy_slab(slab, rows_.sources_of(key.rotary), 0); });
      });
    }
  }

  SAMEBITS_DEVICE void convert_slowly(const LatentView& cache, Place place) {
#pragma unroll 1
    for (int first = 0; first < S::kPanels * kPanelSlabs; first += kPanelSlabs) {
      ring_.fill_panel([&](uint32_t target, MBarrier&) {
#pragma unroll 1
        for (int slab = first; slab < lesser(first + kPanelSlabs, p_.key_dim / kSlabColumns); ++slab) {
          const bool rotary = slab * kSlabColumns == cache.content_columns;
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
