// A warp's copies of one chunk of a few rows into shared memory.
#pragma once

#include "core/cuda/staging.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

// A thread copies the same piece of every fourth row. All that does not change with the chunk is worked out once.
template <int kRows>
class RowCopier {
 public:
  // `count` is at least 1.
  template <class RowAt>
  SAMEBITS_DEVICE RowCopier(int count, int inputs, RowAt row_at) {
    const int piece = lane_id() % 8, row = lane_id() / 8;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i)
      sources_[i] = kept(reinterpret_cast<const char*>(row_at(lesser(4 * i + row, count - 1))) + 16 * piece);
    target_ = kept(swizzled<kChunkBytes>(row, piece));
    rows_left_ = kept(count - row);
    bytes_left_ = kept(2 * inputs - 16 * piece);
  }

  SAMEBITS_DEVICE void copy_chunk(bool aligned, uint32_t stage, unsigned chunk) const {
    const int left = bytes_left_ - static_cast<int>(chunk * kChunkBytes);
    // Four rows further on, the swizzle differs in one bit.
    const auto target = [&](int i) { return stage + (target_ ^ i % 2 * 64) + 4 * i * kChunkBytes; };
    const auto source = [&](int i) { return sources_[i] + uint64_t{chunk} * kChunkBytes; };
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) copy_async_if(4 * i < rows_left_, target(i), source(i), left <= 0);
    } else {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        if (4 * i < rows_left_) copy_unaligned_piece<half>({target(i), source(i), left});
      }
    }
  }

  SAMEBITS_DEVICE void prefetch_chunk(unsigned chunk) const {
#pragma unroll
    for (const char* source : sources_) {
      if (static_cast<int>(chunk * kChunkBytes) < bytes_left_) prefetch_line(source + chunk * kChunkBytes);
    }
  }

 private:
  const char* sources_[kRows / 4];
  uint32_t target_;
  int rows_left_, bytes_left_;
};

}  // namespace samebits::cuda
