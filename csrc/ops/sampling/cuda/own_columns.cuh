// A thread's part of a row of logits. The row's 16-byte chunks are dealt round-robin to the threads of its team, and
// every walk reads them again, from the cache.
#pragma once

#include "core/views.h"
#include "ops/sampling/cuda/team.cuh"

namespace samebits::cuda {

template <class T>
class OwnColumns {
 public:
  SAMEBITS_DEVICE OwnColumns(const T* logits, int width, const Team& team)
      : logits_(logits),
        width_(width),
        first_((team.member * blockDim.x + threadIdx.x) * kStep),
        stride_(team.blocks * blockDim.x * kStep) {}

  // Of any column of the row.
  SAMEBITS_DEVICE float logit(int64_t column) const { return widen(logits_[column]); }

  // NaN if any is. This is the row's first read, so several chunks are on their way at once.
  SAMEBITS_DEVICE float max() const {
    constexpr int kTogether = 4;
    float max = -INFINITY;
#pragma unroll 1
    for (int first = first_; first < width_; first += kTogether * stride_) {
      uint4 chunks[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) chunks[i] = load(first + i * stride_);
#pragma unroll
      for (int i = 0; i < kTogether * kStep; ++i)
        max = max_or_nan(max, bit_cast<Chunk<T>>(chunks[i / kStep])[i % kStep]);
    }
    return max;
  }

  // Calls a short body(logit, column), also for the -inf that pads the last chunk.
  template <class Body>
  SAMEBITS_DEVICE void for_each(Body body) const {
    for_each_chunk([&](uint4 chunk, int first) {
#pragma unroll
      for (int i = 0; i < kStep; ++i) body(bit_cast<Chunk<T>>(chunk)[i], first + i);
    });
  }

  // Calls body(logit, column) where is_chosen(logit, column). Only the test is unrolled, so the body may be long.
  template <class Test, class Body>
  SAMEBITS_DEVICE void for_each_chosen(Test is_chosen, Body body) const {
    for_each_chunk([&](uint4 chunk, int first) {
      unsigned chosen = 0;
#pragma unroll
      for (int i = 0; i < kStep; ++i) chosen |= is_chosen(bit_cast<Chunk<T>>(chunk)[i], first + i) ? 1 << i : 0;
      chosen &= (1 << lesser(width_ - first, +kStep)) - 1;
#pragma unroll 1
      for (; chosen != 0; chosen &= chosen - 1) {
        const int i = __ffs(chosen) - 1;
        body(element(chunk, i), first + i);
      }
    });
  }

 private:
  static constexpr int kStep = 16 / sizeof(T);

  // Without an array, which an index known only at run time would move to local memory.
  SAMEBITS_DEVICE static float element(uint4 chunk, int i) {
    const int byte = i * sizeof(T);
    const uint32_t word = byte & 8 ? (byte & 4 ? chunk.w : chunk.z) : (byte & 4 ? chunk.y : chunk.x);
    return bit_cast<Chunk<T>>(uint4{word >> byte % 4 * 8, 0, 0, 0})[0];
  }

  SAMEBITS_DEVICE uint4 load(int first) const {
    if (Chunk<T>::is_whole(logits_ + first, width_ - first)) return *reinterpret_cast<const uint4*>(logits_ + first);
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < kStep; ++i) chunk.values[i] = first + i < width_ ? logits_[first + i] : narrow<T>(-INFINITY);
    return bit_cast<uint4>(chunk);
  }

  template <class Body>
  SAMEBITS_DEVICE void for_each_chunk(Body body) const {
    uint4 next = load(first_);
#pragma unroll 1
    for (int first = first_; first < width_; first += stride_) {
      const uint4 chunk = next;
      next = load(first + stride_);
      body(chunk, first);
    }
  }

  const T* logits_;
  int width_, first_, stride_;
};

}  // namespace samebits::cuda
