// Partials in the workspace: how a row's header is stored, and how a warp folds rows' partials from left to right.
#pragma once

#include "ops/attention/cuda/output.cuh"

namespace samebits::cuda {

// By four neighbouring threads, which fill the sector: L2 would have to fetch the rest of one that is partly written.
SAMEBITS_DEVICE void store_header(float* header, float base, float sum) {
  reinterpret_cast<float2*>(header)[lane_id() % 4] = {base, sum};
}

// A warp takes kColumns of each of kRows rows. The time is latency, so kBatches times as many partials as a row has
// threads are loaded at once, and only the multiply-adds run one after another: each thread works out one partial's
// pair of weights, from a running maximum across the row's threads.
template <int kRows, int kColumns, int kBatches = 1, class Weights = FoldWeights>
class FoldedRows {
 public:
  static constexpr int kThreads = kWarp / kRows;  // of a row

  // `row` is the thread's, in the first partial, and has `columns` values.
  SAMEBITS_DEVICE FoldedRows(const float* row, unsigned partial_floats, int partials, int columns, int first_column)
      : column_(first_column + lane_id() % kThreads * kWidth) {
#pragma unroll 1
    for (; partials > 0; partials -= kBatches * kThreads, row += kBatches * kThreads * partial_floats) {
      Batch batches[kBatches] = {};
#pragma unroll
      for (int b = 0; b < kBatches; ++b) {
        if (b * kThreads < partials)
          load(batches[b], row + b * kThreads * partial_floats, partial_floats, partials - b * kThreads, columns);
      }
#pragma unroll
      for (int b = 0; b < kBatches; ++b) {
        if (b * kThreads < partials) fold_in(batches[b], partials - b * kThreads);
      }
    }
  }

  template <class T>
  SAMEBITS_DEVICE void store(const AttentionParams& p, RowIndex index, int kv_head) const {
    const OutputRow<T> out(p, index, kv_head, base_, sum_);
    for_each_piece([&](int column, const auto& values) { out.store_piece(column, values); });
    if (column_ == 0) out.store_lse();
  }

  SAMEBITS_DEVICE float base() const { return base_; }
  SAMEBITS_DEVICE float sum() const { return sum_; }
  // Calls body(place in the row, values) for each of the thread's pieces.
  template <class Body>
  SAMEBITS_DEVICE void for_each_piece(Body body) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) body(column_ + piece * kThreads * kWidth, values_[piece]);
  }

 private:
  static constexpr int kWidth = lesser(kColumns / kThreads, 4), kPieces = kColumns / kThreads / kWidth;
  static constexpr int kGroup = kThreads / 4;  // partials between two tests of their count
  using Piece = std::conditional_t<kWidth == 1, float, std::conditional_t<kWidth == 2, float2, float4>>;

  struct Batch {
    float2 header;
    Piece pieces[kThreads][kPieces];
  };

  // Past `count`, a group is filled with empty partials.
  SAMEBITS_DEVICE void load(Batch& batch, const float* row, unsigned partial_floats, int count, int columns) const {
    const int own = lane_id() % kThreads;
    batch.header = own < count ? __ldcg(reinterpret_cast<const float2*>(row + (own * partial_floats + columns)))
                               : float2{-INFINITY, 0};
    const float* source = row + column_;
#pragma unroll
    for (int i = 0; i < kThreads; ++i, source += partial_floats) {
      if (i % kGroup == 0 && i >= count) break;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (i < count) batch.pieces[i][piece] = __ldcg(reinterpret_cast<const Piece*>(source) + piece * kThreads);
      }
    }
  }

  SAMEBITS_DEVICE void fold_in(const Batch& batch, int count) {
    const auto from = [](float value, int thread) { return __shfl_sync(kFullMask, value, thread, kThreads); };
    const float lower = __shfl_up_sync(kFullMask, batch.header.x, 1, kThreads);
    float before = lane_id() % kThreads == 0 ? base_ : lower;
#pragma unroll
    for (int gap = 1; gap < kThreads; gap *= 2)
      before = fmaxf(before, __shfl_up_sync(kFullMask, before, gap, kThreads));
    const Fold own(before, batch.header.x);
    base_ = from(own.max, kThreads - 1);
#pragma unroll
    for (int i = 0; i < kThreads; ++i) {
      if (i % kGroup == 0 && i >= count) break;
      const Weights fold{from(own.earlier, i), from(own.later, i)};
      sum_ = fold(sum_, from(batch.header.y, i));
      float later[kPieces][kWidth];
      memcpy(later, batch.pieces[i], sizeof later);
#pragma unroll
      for (int c = 0; c < kPieces * kWidth; ++c)
        values_[c / kWidth][c % kWidth] = fold(values_[c / kWidth][c % kWidth], later[c / kWidth][c % kWidth]);
    }
  }

  const int column_;
  float base_ = -INFINITY, sum_ = 0, values_[kPieces][kWidth] = {};
};

}  // namespace samebits::cuda
