// Loads keys one by one, from any cache: sparse, float8, unaligned or in small pages.
//
// A lane finds one of the warp's keys, two tiles ahead, and asks it into L2 one tile ahead. Four lanes then copy each
// key. What lands in the ring is in the compute type, and a key that no row of the unit may see is zeros, unread.
#pragma once

#include "cuda/mla/ring.cuh"
#include "cuda/mla/widen.cuh"

namespace samebits::cuda {

template <class S>
class KeyLoader {
 public:
  SAMEBITS_DEVICE explicit KeyLoader(RingFiller<S>& ring) : p_(ring.p), ring_(ring) {}

  SAMEBITS_DEVICE void run(const MlaItem& item) {
    ItemWalk walk(p_, item);
    PendingKey ahead;
    Place next;
    int ahead_source = kNone, next_source = kNone;
    // Each step moves the tiles one stage on: from the walk to `ahead`, to `next`, and into the ring.
    for (int step = 0; !item.guess || step <= kGuessedTiles; ++step) {
      const Place place = next;
      const int source = next_source;
      next_source = ahead_source;
      if (next_source != kNone) {
        next = place_of_key(p_, item.unit, next_source, ahead);
        prefetch(p_.sources[next_source].cache, next);
      }
      ahead_source = walk.done() ? kNone : walk.source;
      if (!walk.done()) {
        ahead =
            look_up_key(p_, item.unit, walk.source, walk.tile * kKeyTile + ring_.first_key() + ring_.lane % kWarpKeys);
        walk.advance(p_, item);
      }
      if (source != kNone && !item.guess) load_tile(p_.sources[source].cache, place);
      if (next_source == kNone && ahead_source == kNone) return;
    }
  }

 private:
  using T = typename S::Element;
  static constexpr int kNone = -1, kLine = 128;
  static constexpr int kWarpKeys = RingFiller<S>::kWarpKeys, kKeys = kWarpKeys / 8;  // a lane copies parts of kKeys

  // One part of the keys that a lane copies, from its own piece on.
  struct Rows {
    const uint4* of[kKeys];
    bool found[kKeys];
  };

  SAMEBITS_DEVICE int quarter() const { return ring_.lane % 4; }
  SAMEBITS_DEVICE bool has_rotary() const { return p_.key_dim > S::kValueSlabs * kSlabColumns; }
  template <class Value>
  SAMEBITS_DEVICE Value from_finder(Value value, int i) const {
    return __shfl_sync(kFullMask, value, 8 * i + ring_.lane / 4);
  }
  SAMEBITS_DEVICE Rows rows_of(const LatentPart& part, Place place) const {
    const uintptr_t own = place.page < 0 ? 0 : reinterpret_cast<uintptr_t>(part.row(place));
    Rows rows;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const uintptr_t row = from_finder(own, i);
      rows.found[i] = row != 0;
      rows.of[i] = reinterpret_cast<const uint4*>(row) + quarter();
    }
    return rows;
  }
  // Piece `piece ^ flip` of the lane's key `i`.
  SAMEBITS_DEVICE uint32_t target_of(uint32_t slab, int i, int piece, int flip) const {
    return ((slab + swizzled<kSlabRowBytes>(ring_.first_key() + ring_.lane / 4, piece)) ^ 16 * flip) +
           8 * i * kSlabRowBytes;
  }

  SAMEBITS_DEVICE void prefetch(const LatentView& cache, Place place) const {
    if (place.page < 0) return;
    constexpr int kLanes = kWarp / kWarpKeys,
                  kLines = S::kValueSlabs * kSlabColumns / kLine;  // lanes that found this key
    const int own = ring_.lane / kWarpKeys;
    const char* content = cache.content.row(place) + own * kLine;
#pragma unroll
    for (int line = 0; line < 2 * kLines; line += kLanes) {
      if (line < kLines || !cache.content.is_float8()) prefetch_line(content + line * kLine);
    }
    if (has_rotary())
      prefetch_line(cache.rotary.row(place) + own * (kRotaryColumns * cache.rotary.element_bytes() - 1));
  }

  SAMEBITS_DEVICE void load_tile(const LatentView& cache, Place place) {
    ring_.lane = kept_lane_id();
    if (p_.sparse) {
      using Bits = std::conditional_t<kWarpKeys == 16, uint16_t, uint32_t>;
      const Bits found = __ballot_sync(kFullMask, place.page >= 0);
      ring_.shared.ring.wait_until_empty(ring_.cursor);
      if (ring_.lane == 0) reinterpret_cast<Bits*>(&ring_.shared.found_keys[ring_.cursor.stage])[ring_.loader] = found;
    }
    if (!cache.aligned) return convert_slowly(cache, place);
    cache.content.is_float8() ? widen_float8(cache, place) : copy_as_stored(cache, place);
  }

  // Calls content(slab's address, index) for each slab of content, and rotary(slab's address) if there is one.
  template <class Content, class Rotary>
  SAMEBITS_DEVICE void fill_tile(bool copies_all, Content content, Rotary rotary) {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      ring_.fill_panel([&](uint32_t target, MBarrier& filled) {
        if (panel == S::kPanels - 1 && has_rotary()) rotary(target + S::kValueSlabs % kPanelSlabs * kLatentSlabBytes);
#pragma unroll
        for (int slab = panel * kPanelSlabs; slab < lesser((panel + 1) * kPanelSlabs, +S::kValueSlabs); ++slab)
          content(target + slab % kPanelSlabs * kLatentSlabBytes, slab);
        if (copies_all || panel == S::kPanels - 1) filled.expect_copies();
      });
    }
  }

  SAMEBITS_DEVICE void copy_slab(uint32_t slab, const Rows& rows, int index) const {
#pragma unroll
    for (int i = 0; i < 2 * kKeys; ++i) {
      copy_async<16>(target_of(slab, i / 2, quarter(), i % 2 * 4), rows.of[i / 2] + (8 * index + i % 2 * 4),
                     !rows.found[i / 2]);
    }
  }

  SAMEBITS_DEVICE void copy_as_stored(const LatentView& cache, Place place) {
    const Rows rows = rows_of(cache.content, place);
    fill_tile(
        true, [&](uint32_t slab, int index) { copy_slab(slab, rows, index); },
        [&](uint32_t slab) { copy_slab(slab, rows_of(cache.rotary, place), 0); });
  }

  using Bytes = uint4[kKeys];  // a lane's share of a float8 slab

  SAMEBITS_DEVICE void load_bytes(Bytes& bytes, const Rows& rows, int index) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (rows.found[i]) bytes[i] = __ldcg(rows.of[i] + 4 * index);
    }
  }
  SAMEBITS_DEVICE void store_bytes(uint32_t slab, const Bytes& bytes, float own_scale) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float scale = from_finder(own_scale, i);
      store_widened<T>(target_of(slab, i, 2 * quarter(), 0), bytes[i].x, bytes[i].y, scale);
      store_widened<T>(target_of(slab, i, 2 * quarter(), 1), bytes[i].z, bytes[i].w, scale);
    }
  }

  // The bytes of the next slabs wait in registers.
  SAMEBITS_DEVICE void widen_float8(const LatentView& cache, Place place) {
    constexpr int kAhead = 3, kGroups = S::kValueSlabs * kSlabColumns / kPackedScaleColumns;
    const Rows rows = rows_of(cache.content, place);
    Bytes bytes[kAhead] = {};
#pragma unroll
    for (int index = 0; index < kAhead; ++index) load_bytes(bytes[index], rows, index);
    float scales[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto* scale = reinterpret_cast<const float*>(cache.scale_address(place, group * kPackedScaleColumns));
      scales[group] = place.page >= 0 && cache.scales ? __ldcg(scale) : 1;
    }
    const auto content = [&](uint32_t slab, int index) {
      store_bytes(slab, bytes[index % kAhead], scales[index * kSlabColumns / kPackedScaleColumns]);
      if (index + kAhead < S::kValueSlabs) load_bytes(bytes[index % kAhead], rows, index + kAhead);
    };
    fill_tile(false, content, [&](uint32_t slab) {
      if (cache.rotary.dtype == p_.rows.dtype) return copy_slab(slab, rows_of(cache.rotary, place), 0);
      if (std::is_same_v<T, half> && !cache.rotary.is_float8())
        return convert_slab(slab, cache, cache.rotary, place, 0);
      Bytes& spare = bytes[S::kValueSlabs % kAhead];
      load_bytes(spare, rows_of(cache.rotary, place), 0);
      store_bytes(slab, spare, scales[kGroups - 1]);
    });
  }

  SAMEBITS_DEVICE void convert_slab(uint32_t slab, const LatentView& cache, const LatentPart& part, Place own,
                                    int column) const {
#pragma unroll 1
    for (int key = 0; key < kWarpKeys; ++key) {
      const Place place{__shfl_sync(kFullMask, own.page, key), __shfl_sync(kFullMask, own.offset, key)};
      const bool stored = place.page >= 0;
      copy_slab_row<T>(slab, ring_.first_key() + key,
                       stored ? part.row(place) + column * part.element_bytes() : nullptr, part.dtype,
                       stored ? cache.scale_of(part, place, column) : 1);
    }
  }

  SAMEBITS_DEVICE void convert_slowly(const LatentView& cache, Place place) {
#pragma unroll 1
    for (int first = 0; first < S::kPanels * kPanelSlabs; first += kPanelSlabs) {
      ring_.fill_panel([&](uint32_t target, MBarrier&) {
#pragma unroll 1
        for (int slab = first; slab < lesser(first + kPanelSlabs, p_.key_dim / kSlabColumns); ++slab) {
          const bool rotary = slab == S::kValueSlabs;
          convert_slab(target + (slab - first) * kLatentSlabBytes, cache, rotary ? cache.rotary : cache.content, place,
                       rotary ? 0 : slab * kSlabColumns);
        }
      });
    }
  }

  const MlaParams& p_;
  RingFiller<S>& ring_;
};

}  // namespace samebits::cuda
