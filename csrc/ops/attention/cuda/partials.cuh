// Partials in the workspace: how a row's header is stored, and how a warp folds a row's partials from left to right.
#pragma once

#include "ops/attention/cuda/output.cuh"

namespace samebits::cuda {

// By four neighbouring threads, which fill the sector: L2 would have to fetch the rest of one that is partly written.
SAMEBITS_DEVICE void store_header(float* header, float max, float sum) {
  reinterpret_cast<float2*>(header)[lane_id() % 4] = {max, sum};
}

// A thread has kColumns of the row. The time is latency, so 32 partials are loaded at once, and only the multiply-adds
// run one after another: each thread works out one partial's pair of weights, from a running maximum across the warp.
template <int kColumns>
class FoldedRow {
 public:
  // `row` is in the first partial, and has `columns` values.
  SAMEBITS_DEVICE FoldedRow(const float* row, unsigned partial_floats, int partials, int columns, int first_column)
      : column_(first_column + lane_id() * kColumns) {
#pragma unroll 1
    for (; partials > 0; partials -= kWarp, row += kWarp * partial_floats)
      fold_in(row, partial_floats, partials, columns);
  }

  template <class T>
  SAMEBITS_DEVICE void store(const AttentionParams& p, RowIndex index, int kv_head) const {
    const OutputRow<T> out(p, index, kv_head, max_, sum_);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) out.store(column_ + c, values_[c]);
    if (column_ == 0) out.store_lse();
  }

 private:
  using Loaded = std::conditional_t<kColumns == 1, float, std::conditional_t<kColumns == 2, float2, float4>>;
  static constexpr int kGroup = 8;  // partials between two tests of their count

  SAMEBITS_DEVICE void fold_in(const float* row, unsigned partial_floats, int count, int columns) {
    float2 header{-INFINITY, 0};
    if (lane_id() < count)
      header = __ldcg(reinterpret_cast<const float2*>(row + (lane_id() * partial_floats + columns)));
    Loaded loaded[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kGroup == 0 && i >= count) break;
      loaded[i] = i < count ? __ldcg(reinterpret_cast<const Loaded*>(row + (i * partial_floats + column_))) : Loaded{};
    }

    const float lower = __shfl_up_sync(kFullMask, header.x, 1);
    float before = lane_id() == 0 ? max_ : lower;
#pragma unroll
    for (int gap = 1; gap < kWarp; gap *= 2) before = fmaxf(before, __shfl_up_sync(kFullMask, before, gap));
    const Fold own(before, header.x);
    max_ = __shfl_sync(kFullMask, own.max, kWarp - 1);
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kGroup == 0 && i >= count) break;
      const FoldWeights fold{__shfl_sync(kFullMask, own.earlier, i), __shfl_sync(kFullMask, own.later, i)};
      sum_ = fold(sum_, __shfl_sync(kFullMask, header.y, i));
      float later[kColumns];
      memcpy(later, &loaded[i], sizeof later);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) values_[c] = fold(values_[c], later[c]);
    }
  }

  const int column_;
  float max_ = -INFINITY, sum_ = 0, values_[kColumns] = {};
};

}  // namespace samebits::cuda
