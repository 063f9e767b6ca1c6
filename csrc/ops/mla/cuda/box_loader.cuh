// Loads a dense 16-bit cache by TMA copies, a box of keys and a slab at a time.
//
// A box that holds no visible key reads as zeros. The others come whole, dead slots included, and the score warps clean
// those if need be.
#pragma once

#include "ops/mla/cuda/ring.cuh"

namespace samebits::cuda {

template <class S>
SAMEBITS_DEVICE void load_by_boxes(RingFiller<S>& ring, const LatentMaps& maps, const MlaItem& item) {
  const MlaParams& p = ring.p;
  const CacheView& cache = p.rows.cache;
  const KeyRange keys = item.unit.keys;
  const bool guess = item.guess;
  const int end = guess ? lesser(item.tiles.end, item.tiles.begin + kGuessedTiles) : item.tiles.end;
  const int sequence = item.unit.sequence.index, start = item.unit.sequence.start;
  // The units of a sequence run side by side, so unless they are many, a key is not needed again later.
  const uint64_t policy = read_policy(item.unit.sequence.rows * p.rows.group <= 8 * p.rows.launch.row_tile);

  // Warps that share a box take its slabs in turn. Calls copy(slab, its map, its first byte) in one thread.
  const int box = ring.first_key() & -maps.box_keys, turns = maps.box_keys / ring.kWarpKeys - 1;
  const auto for_own_slabs = [&](int first, int end, auto copy) {
    if (!elect_one_lane()) return;
#pragma unroll
    for (int slab = first; slab < lesser(end, S::kValueSlabs + 1); ++slab) {
      if ((slab ^ ring.loader) & turns) continue;
      if (slab < S::kValueSlabs) copy(slab, maps.content, slab * kSlabRowBytes);
      if (slab == S::kValueSlabs && p.key_dim > slab * kSlabColumns) copy(slab, maps.rotary, 0);
    }
  };

  // A box of a contiguous cache may begin before slot 0, so the lookup is of its first visible key.
  int skipped;
  const auto look_up = [&](int tile) {
    const int first = tile * kKeyTile + box;
    skipped = greater(keys.begin - first, 0);
    const bool wanted = tile < end && skipped < maps.box_keys && first + skipped < keys.end;
    return cache.look_up(sequence, wanted ? start + first + skipped : -1);
  };
  PendingPlace ahead = look_up(item.tiles.begin);
  for (int tile = item.tiles.begin; tile < end; ++tile) {
    Place place = cache.bounded(ahead);
    place.offset -= skipped;
    ahead = look_up(tile + 1);
    if (guess) {
      for_own_slabs(0, S::kValueSlabs + 1, [&](int, const CUtensorMap& map, int byte) {
        prefetch_box(map, byte, place.offset, 0, place.page);
      });
      continue;
    }
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      ring.fill_panel([&](uint32_t target, MBarrier& filled) {
        for_own_slabs(panel * kPanelSlabs, (panel + 1) * kPanelSlabs, [&](int slab, const CUtensorMap& map, int byte) {
          expect_bytes(filled, maps.box_keys * kSlabRowBytes);
          const int offset = slab % kPanelSlabs * kLatentSlabBytes + box * kSlabRowBytes;
          copy_box(target + offset, filled, policy, map, byte, place.offset, 0, place.page);
        });
      });
    }
  }
}

}  // namespace samebits::cuda
