// A warp's wgmma products of one stage: a chunk of each row of x, and then of each warp group's 64 outputs.
#pragma once

#include "core/cuda/wgmma.cuh"
#include "ops/linear/cuda/linear.cuh"
#include "ops/linear/cuda/widen.cuh"

namespace samebits::cuda {

// For Registers::kMost. Together they fit the 168 that each of a block's 384 threads starts with.
inline constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

// One warp's products of a stage of packed weights, which it widens half a chunk at a time while the half before is
// multiplied. With few rows the loop is bound by its instruction count, so its addresses are worked out once.
template <class T, WeightFormat kFormat, int kRows>
class StageProducts {
 public:
  SAMEBITS_DEVICE StageProducts(const PackedWeight& packed, int warp) {
    const int weights = kRows * kChunkBytes + warp / 4 * group_stage_bytes(kFormat), g = lane_id() / 4;
    codes_ = kept(weights + warp % 4 * fragment_bytes(kFormat) + codes_offset(kFormat, 0, lane_id()));
#pragma unroll
    for (int h = 0; h < kRecords; ++h) {
      const int record = weights + block_bytes(kFormat) + (packed.group_shift == 0 ? h * packed.record_bytes : 0);
      words_[h] = {kept(record + packed.first_word(warp % 4, g)), kept(record + packed.second_word(warp % 4, g))};
    }
    if (kFormat == WeightFormat::kInt4)
      zeros_ = {kept(ZeroPoints<T>::of(packed).factor), kept(ZeroPoints<T>::of(packed).base)};
  }

  // Leaves one group of products running. `after_last_stage` is called once the previous stage's have ended.
  template <class AfterLastStage>
  SAMEBITS_DEVICE void multiply(float (&sums)[kRows / 2], uint32_t stage, bool add,
                                AfterLastStage after_last_stage) const {
    uint4 codes[2];
    GroupScales scales[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      codes[h] =
          h > 0 && has_nibbles(kFormat) ? codes[0] : load_shared_16(stage + codes_ + codes_offset(kFormat, h, 0));
      scales[h] = h < kRecords
                      ? GroupScales{load_shared_4(stage + words_[h].first), load_shared_4(stage + words_[h].second)}
                      : scales[0];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      HalfChunk weights;
      widen_half_chunk<T, kFormat>(weights, codes[h], h, scales[h], zeros_);
      begin_products();
      wgmma_rows_by_rows<T>(sums, weights[0], moved_operand(swizzled_operand(stage), 64 * h), add || h > 0);
      wgmma_rows_by_rows<T>(sums, weights[1], moved_operand(swizzled_operand(stage), 64 * h + 32), true);
      commit_products();
      wait_for_products<1>();
      if (h == 0) after_last_stage();
    }
  }

 private:
  static constexpr int kRecords = has_nibbles(kFormat) ? 2 : 1;  // in a chunk, at most

  uint32_t codes_;  // these two are offsets in a stage
  GroupScales words_[kRecords];
  ZeroPoints<T> zeros_{};
};

template <class T, int kRows>
class StageProducts<T, WeightFormat::kDense, kRows> {
 public:
  SAMEBITS_DEVICE StageProducts(const PackedWeight&, int warp)
      : weights_((kRows + warp / 4 * kGroupOutputs) * kChunkBytes) {}

  template <class AfterLastStage>
  SAMEBITS_DEVICE void multiply(float (&sums)[kRows / 2], uint32_t stage, bool add,
                                AfterLastStage after_last_stage) const {
    const uint64_t weights = swizzled_operand(stage + weights_), x = swizzled_operand(stage);
    begin_products();
#pragma unroll
    for (int step = 0; step < kInputChunk / 16; ++step)
      wgmma_rows_by_rows<T>(sums, moved_operand(weights, 32 * step), moved_operand(x, 32 * step), add || step > 0);
    commit_products();
    wait_for_products<1>();
    after_last_stage();
  }

 private:
  int weights_;
};

}  // namespace samebits::cuda
