// A tile of an aligned float8 cache is copied into the ring as it is stored, and widened in place. A key's 128 bytes of
// two slabs land in its row of the first, and four threads then widen each key.
#pragma once

#include "ops/mla/cuda/key_rows.cuh"

namespace samebits::cuda {

template <class S>
class Float8Tile {
 public:
  SAMEBITS_DEVICE Float8Tile(RingFiller<S>& ring, const LatentView& cache)
      : ring_(ring),
        rows_{ring},
        cache_(cache),
        first_place_(ring.cursor.stage),
        slabs_(static_cast<unsigned>(cache.content_columns) / kSlabColumns + cache.rotary.is_float8()) {}

  // Waits for a whole tile's room in the ring. `key` is the one that this thread found.
  SAMEBITS_DEVICE void copy(const FoundKey& key) {
    const auto content = rows_.sources_of(key.content), rotary = rows_.sources_of(key.rotary);
    share_scales(key.scale_words);
    RingCursor at = ring_.cursor;
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel, at.advance(ring_.p.launch.ring_panels))
      ring_.shared.ring.wait_until_empty(at);
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab += 2) {
      if (!is_float8(slab)) break;
      const uint32_t target = address(slab) + stored_at(rows_.key(0), rows_.piece());
#pragma unroll
      for (int i = 0; i < KeyRows<S>::kKeys; ++i) {
        copy_async<16>(target + 4 * i * kSlabRowBytes, content.of[i] + slab * kSlabColumns,
                       !content.found[i] | !(is_float8(slab + 1) | rows_.piece() < 4));
      }
    }
    if (ring_.p.key_dim > slabs_ * kSlabColumns) copy_rotary(rotary, key.place);
    commit_copies();
  }

  // A loop, which is a tenth quicker than its 1,000 instructions in a row.
  SAMEBITS_DEVICE void widen() {
    wait_for_copies<0>();
    __syncwarp();
    Pair next = read(0);
#pragma unroll 1
    for (unsigned first = 0; first < slabs_; first += 2) {
      const Pair pair = next;
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned slab = first + half;
        if (slab >= slabs_) break;
        write(slab, pair.bytes[half], scales_[half]);
        if (half == 0 && first + 2 < slabs_) next = read(first + 2);
        if (slab % kPanelSlabs == kPanelSlabs - 1 || slab == slabs_ - 1) ring_.hand_over_panel();
      }
#pragma unroll
      for (int i = 0; i < (kScales - 1) * kKeys; ++i)  // registers cannot be indexed, so the scales move up
        scales_[i / kKeys][i % kKeys] = scales_[lesser(i / kKeys + 2, kScales - 1)][i % kKeys];
    }
  }

 private:
  using T = typename S::Element;
  static constexpr int kKeys = KeyRows<S>::kWarpKeys / 8;  // a thread widens parts of that many
  static constexpr int kSlabs = S::kValueSlabs + 1;
  static constexpr int kScales = kV4ContentColumns / kV4ScaleColumns;  // in every format, later slabs share the last

  struct Pair {
    uint4 bytes[2][kKeys];
  };

  SAMEBITS_DEVICE int key(int i) const { return 8 * i + ring_.lane / 4; }
  // Rotary columns in float8 follow the content in its row.
  SAMEBITS_DEVICE bool is_float8(int slab) const {
    return slab < S::kValueSlabs - 1 || (slab < kSlabs && slab < slabs_);
  }
  SAMEBITS_DEVICE uint32_t address(unsigned slab) const {
    return ring_.shared.panel(ring_.p, ring_place(ring_.p, first_place_, slab / kPanelSlabs)) +
           slab % kPanelSlabs * kLatentSlabBytes;
  }
  // Odd keys have their two slabs' bytes swapped, so that neighbours are read from other banks.
  SAMEBITS_DEVICE int stored_at(int key, int piece) const {
    return (ring_.first_key() + key) * kSlabRowBytes + 16 * (piece ^ key % 2 * 4);
  }

  SAMEBITS_DEVICE Pair read(int first) const {
    const uint32_t source = address(first) + stored_at(key(0), ring_.lane % 4);
    Pair pair;
#pragma unroll
    for (int i = 0; i < 2 * kKeys; ++i)
      pair.bytes[i / kKeys][i % kKeys] = load_shared_16((source ^ i / kKeys * 64) + i % kKeys * 8 * kSlabRowBytes);
    return pair;
  }

  SAMEBITS_DEVICE void write(int slab, const uint4 (&bytes)[kKeys], const float (&scales)[kKeys]) const {
    const uint32_t target = address(slab) + swizzled<kSlabRowBytes>(ring_.first_key() + key(0), ring_.lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      store_widened<T>(target + 8 * i * kSlabRowBytes, bytes[i].x, bytes[i].y, scales[i]);
      store_widened<T>((target ^ 16) + 8 * i * kSlabRowBytes, bytes[i].z, bytes[i].w, scales[i]);
    }
  }

  // Rotary columns in 16 bits.
  SAMEBITS_DEVICE void copy_rotary(const typename KeyRows<S>::Sources& rotary, Place place) const {
    if (std::is_same_v<T, half> && cache_.rotary.dtype != ring_.p.rows.dtype) {
      rows_.convert_slab(address(slabs_), cache_, cache_.rotary, place, 0);
    } else {
      rows_.copy_slab(address(slabs_), rotary, 0);
    }
  }

  SAMEBITS_DEVICE void share_scales(const uint32_t (&own)[FoundKey::kScaleWords]) {
    uint32_t words[FoundKey::kScaleWords][kKeys];
#pragma unroll
    for (int i = 0; i < FoundKey::kScaleWords * kKeys; ++i)
      words[i / kKeys][i % kKeys] = __shfl_sync(kFullMask, own[i / kKeys], key(i % kKeys));
    const auto set_scales = [&](auto scale_of) {
#pragma unroll
      for (int i = 0; i < kScales * kKeys; ++i) scales_[i / kKeys][i % kKeys] = scale_of(i / kKeys, i % kKeys);
    };
    if (S::kValueSlabs * kSlabColumns == kMaxContentColumns && cache_.exponent_scales) {
      set_scales([&](int slab, int i) { return scale_of_exponent(words[slab / 4][i] >> slab % 4 * 8); });
    } else {
      set_scales([&](int slab, int i) { return __uint_as_float(words[slab / 2][i]); });
    }
  }

  RingFiller<S>& ring_;
  const KeyRows<S> rows_;
  const LatentView& cache_;
  const int first_place_, slabs_;  // of the tile's first panel in the ring; in float8
  float scales_[kScales][kKeys];
};

}  // namespace samebits::cuda
