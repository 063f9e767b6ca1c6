// One fragment of a packed matrix over one slice of the inputs, which is what the CPU's kernels take at a time.
#pragma once

#include "core/cpu/tiles.h"
#include "ops/linear/params.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kHalfChunk = kInputChunk / 2;
inline constexpr int kOwners = kFragment / 2;  // the values of g

// Chunks are counted from the slice's start. The last is whole, however short the slice.
template <WeightFormat kFormat>
class Fragment {
 public:
  SAMEBITS_INLINE Fragment(const PackedWeight& w, int first_output, Span slice)
      : w_(w),
        tile_(first_output / kPackedTile),
        index_(first_output % kPackedTile / kFragment),
        chunks_{slice.begin / kInputChunk, ceil_div(slice.end, kInputChunk)} {}

  SAMEBITS_INLINE int chunks() const { return chunks_.size(); }
  SAMEBITS_INLINE const char* codes(int chunk) const {
    return w_.block(kFormat, tile_, chunks_.begin + chunk) + index_ * kBytes;
  }
  SAMEBITS_INLINE const char* record(int chunk, int half = 0) const {
    return w_.record(tile_, 2 * (chunks_.begin + chunk) + half);
  }

  // The next slice, or the next tile, starts where this one ends. Each fragment prefetches a quarter of it, in order.
  SAMEBITS_INLINE const char* upcoming_codes() const {
    return w_.block(kFormat, tile_, chunks_.end) + index_ * chunks() * kBytes;
  }
  SAMEBITS_INLINE void prefetch_codes(int chunk, int line) const {
    prefetch(upcoming_codes(), chunk * kBytes + line * kCacheLine);
  }
  SAMEBITS_INLINE void prefetch_record(const char* record) const {
    prefetch(record, kSlice / kHalfChunk * w_.record_bytes / (1 << w_.group_shift) + index_ * kCacheLine);
  }

  // In int4. The numbers of output g go to place 2g, and those of g + 8 to the next.
  template <class T>
  SAMEBITS_INLINE void widen_record(Vec& scales, Vec& zero_points, const char* record) const {
    prefetch_record(record);
    const auto at = [&](int byte) { return load(reinterpret_cast<const T*>(record + byte)); };
    scales = at(w_.first_word(index_, 0));
    zero_points = w_.record_bytes == kLongRecord ? at(w_.second_word(index_, 0)) : splat(8);
  }

  // In float8, that of one of the fragment's outputs.
  SAMEBITS_INLINE float scale(const char* record, int output) const {
    const int g = output % kOwners;
    return *reinterpret_cast<const float*>(record +
                                           (output == g ? w_.first_word(index_, g) : w_.second_word(index_, g)));
  }

 private:
  static constexpr int kBytes = fragment_bytes(kFormat);
  const PackedWeight w_;
  const int tile_, index_;
  const Span chunks_;
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
