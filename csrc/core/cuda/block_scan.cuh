// Running sums over the threads of a block, in a fixed order.
#pragma once

#include "core/cuda/ptx.cuh"

namespace samebits::cuda {

// `Sum` has up to four words and an operator+, and is a type whose zero is Sum{}. Each call goes on from the last one's
// total. `memory` is kBytes of shared memory that nothing else uses until a barrier after the last call.
template <class Sum, int kWarps>
class BlockScan {
 public:
  static constexpr int kBytes = 2 * kWarps * 16;

  SAMEBITS_DEVICE explicit BlockScan(void* memory) : warp_sums_(static_cast<Sum*>(memory)) {}

  SAMEBITS_DEVICE Sum total() const { return total_; }

  // The sum over all earlier threads and calls.
  SAMEBITS_DEVICE Sum before(Sum own) {
#pragma unroll
    for (int gap = 1; gap < kWarp; gap *= 2) own = from_lower(own, gap) + own;
    Sum* const sums = warp_sums_ + (odd_ ? kWarps : 0);
    odd_ = !odd_;
    if (lane_id() == kWarp - 1) sums[warp_id()] = own;
    __syncthreads();
    Sum earlier{};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == warp_id()) earlier = total_;
      total_ = total_ + sums[warp];
    }
    return earlier + from_lower(own, 1);
  }

 private:
  static_assert(sizeof(Sum) <= 16);

  SAMEBITS_DEVICE static Sum from_lower(Sum sum, int gap) {
    uint32_t words[sizeof(Sum) / 4];
    memcpy(words, &sum, sizeof sum);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_up_sync(kFullMask, word, gap);
    memcpy(&sum, words, sizeof sum);
    return lane_id() >= gap ? sum : Sum{};
  }

  Sum* const warp_sums_;
  Sum total_{};
  bool odd_ = false;
};

}  // namespace samebits::cuda
