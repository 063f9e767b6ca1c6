// A producer warp's rows of a slab. Each thread finds one of the warp's keys, and four threads then move each key.
#pragma once

#include "ops/mla/cuda/ring.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {

template <class S>
struct KeyRows {
  static constexpr int kWarpKeys = RingFiller<S>::kWarpKeys, kKeys = kWarpKeys / 8;  // a thread moves parts of kKeys

  // Where one part of each of a thread's keys begins.
  struct Sources {
    const char* of[kKeys];
    bool found[kKeys];
  };

  const RingFiller<S>& ring;

  SAMEBITS_DEVICE int quarter() const { return ring.lane % 4; }

  // `own` is the place of the key that this thread found. Each of a key's four threads begins `step` bytes after the
  // last.
  SAMEBITS_DEVICE Sources sources_of(const LatentPart& part, Place own, int step = 16) const {
    const uintptr_t own_row = own.page < 0 ? 0 : reinterpret_cast<uintptr_t>(part.row(own));
    Sources sources;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const uintptr_t row = __shfl_sync(kFullMask, own_row, 8 * i + ring.lane / 4);
      sources.found[i] = row != 0;
      sources.of[i] = reinterpret_cast<const char*>(row) + quarter() * step;
    }
    return sources;
  }

  // Piece `piece ^ flip` of the thread's key `i`.
  SAMEBITS_DEVICE uint32_t target_of(uint32_t slab, int i, int piece, int flip = 0) const {
    return ((slab + swizzled<kSlabRowBytes>(ring.first_key() + ring.lane / 4, piece)) ^ 16 * flip) +
           8 * i * kSlabRowBytes;
  }

  // Starts to copy slab `index` of a part that is stored in the compute type.
  SAMEBITS_DEVICE void copy_slab(uint32_t slab, const Sources& sources, int index) const {
#pragma unroll
    for (int i = 0; i < 2 * kKeys; ++i) {
      copy_async<16>(target_of(slab, i / 2, quarter(), i % 2 * 4),
                     sources.of[i / 2] + (index * kSlabRowBytes + i % 2 * 64), !sources.found[i / 2]);
    }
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
