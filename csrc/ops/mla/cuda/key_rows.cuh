// A loader warp's rows of a slab. Each thread finds one of the warp's keys, and eight threads then copy 128 consecutive
// bytes of it. They must land in one row too: an asynchronous copy to scattered places makes a request to L2 for each
// thread.
#pragma once

#include "ops/mla/cuda/ring.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {

// One key's parts, which are null if it is nowhere.
struct FoundKey {
  static constexpr int kScaleWords = kMaxContentColumns / kPackedScaleColumns;

  Place place = {};
  const char *content = nullptr, *rotary = nullptr;
  uint32_t scale_words[kScaleWords] = {};  // of an aligned cache. If it has fewer, the last repeats.

  // With no branch, since a lone warp would wait at each.
  SAMEBITS_DEVICE static FoundKey at(const LatentView& cache, Place place) {
    const bool found = place.page >= 0, scaled = found & cache.aligned & static_cast<bool>(cache.scales);
    const char *content = cache.content.row(place), *rotary = cache.rotary.row(place),
               *scales = cache.scales.row(place);
    FoundKey key{place, found ? content : nullptr, found ? rotary : nullptr};
    const int last_word = cache.scaling != LatentScales::kPerGroup ? 0 : cache.exponent_scales ? 1 : kScaleWords - 1;
#pragma unroll
    for (int i = 0; i < kScaleWords; ++i)
      key.scale_words[i] = load_global_4_or(__float_as_uint(1), scaled, scales + 4 * lesser(i, last_word));
    return key;
  }
};

template <class S>
struct KeyRows {
  static constexpr int kWarpKeys = RingFiller<S>::kWarpKeys, kKeys = kWarpKeys / 4;  // a thread copies parts of kKeys

  // Where the thread's piece of each of its keys begins.
  struct Sources {
    const char* of[kKeys];
    bool found[kKeys];
  };

  const RingFiller<S>& ring;

  SAMEBITS_DEVICE int piece() const { return ring.lane % 8; }
  SAMEBITS_DEVICE int key(int i) const { return 4 * i + ring.lane / 8; }

  // `own` is a part of the key that this thread found.
  SAMEBITS_DEVICE Sources sources_of(const char* own) const {
    Sources sources;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const uintptr_t row = __shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(own), key(i));
      sources.found[i] = row != 0;
      sources.of[i] = reinterpret_cast<const char*>(row) + 16 * piece();
    }
    return sources;
  }

  // Starts to copy slab `index` of a part that is stored in the compute type.
  SAMEBITS_DEVICE void copy_slab(uint32_t slab, const Sources& sources, int index) const {
    const uint32_t first = slab + swizzled<kSlabRowBytes>(ring.first_key() + key(0), piece());
#pragma unroll
    for (int i = 0; i < kKeys; ++i)
      copy_async<16>((first ^ i % 2 * 64) + 4 * i * kSlabRowBytes, sources.of[i] + index * kSlabRowBytes,
                     !sources.found[i]);
  }

  // The slow way, from any type and alignment.
  SAMEBITS_DEVICE void convert_slab(uint32_t slab, const LatentView& cache, const LatentPart& part, Place own,
                                    int column) const {
#pragma unroll 1
    for (int key = 0; key < kWarpKeys; ++key) {
      const Place place{__shfl_sync(kFullMask, own.page, key), __shfl_sync(kFullMask, own.offset, key)};
      const bool stored = place.page >= 0;
      copy_slab_row<typename S::Element>(slab, ring.first_key() + key,
                                         stored ? part.row(place) + column * part.element_bytes() : nullptr, part.dtype,
                                         stored ? cache.scale_of(part, place, column) : 1);
    }
  }
};

}  // namespace samebits::cuda
