// A warp's copies of one chunk of a few rows into shared memory.
#pragma once

#include "core/cuda/staging.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

// A thread copies the same piece of every fourth row.
template <int kRows>
struct RowCopier {
  const char* sources[kRows / 4];  // null past the last row

  template <class RowAt>
  SAMEBITS_DEVICE RowCopier(int count, RowAt row_at) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = 4 * i + lane_id() / 8;
      sources[i] = row < count ? reinterpret_cast<const char*>(row_at(row)) : nullptr;
    }
  }

  SAMEBITS_DEVICE void copy_chunk(int inputs, bool aligned, uint32_t target, int chunk, uint64_t policy) const {
    const int piece = lane_id() % 8, offset = chunk * kChunkBytes + piece * 16, bytes = piece_bytes(2 * inputs, offset);
    copy_pieces<half, kRows / 4>(
        aligned,
        [&](int i) {
          return Piece{target + swizzled<kChunkBytes>(4 * i + lane_id() / 8, piece), sources[i] + offset,
                       sources[i] ? bytes : -1};
        },
        policy);
  }
};

}  // namespace samebits::cuda
