// One lane's online softmax, for a block of rows and a tile of keys at a time. Scores never leave the block.
//
// Order of sums: products.h has those of the scores and of the values. A row's weights go to element key % 16 of a Vec,
// which is rescaled from tile to tile and summed at the end of the chain.
#pragma once

#include <algorithm>

#include "core/cpu/products.h"
#include "ops/attention/cpu/softmax.h"
#include "ops/attention/geometry.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

static_assert(kKeyTile == kPanel && kMaxHeadDim * sizeof(float) <= sizeof(TotalsRow));

// Where a row is in q, and in the results.
struct RowPlace {
  int batch, head, row;
};

SAMEBITS_INLINE Span within_tile(KeyRange keys, int first_key) {
  return {greater(keys.begin - first_key, 0), lesser(keys.end - first_key, kKeyTile)};
}

// What a page outside the pool reads as.
alignas(64) inline constexpr WideRow kZeroRow = {};

// The addresses of a tile's keys or values. Those of unseen keys are only prefetched.
struct TileRows {
  const void* rows[kKeyTile];

  TileRows() { std::fill_n(rows, kKeyTile, kZeroRow); }

  SAMEBITS_INLINE void point(int key, int count, const char* first, int64_t step_bytes) {
    for (int i = 0; i < count; ++i) rows[key + i] = first + i * step_bytes;
  }
};

struct TileScales {
  alignas(64) PanelRow of_key = {};

  SAMEBITS_INLINE void gather(int key, int count, const float* first, int64_t stride, float factor) {
    for (int i = 0; i < count; ++i) of_key[key + i] = factor * first[i * stride];
  }
};

class RowBlock {
 public:
  RowBlock(int rows, int value_dim) : rows_(rows), value_dim_(value_dim) {
    std::memset(scores_, 0, rows * sizeof *scores_);
    std::memset(spare_, 0, rows * sizeof *spare_);
  }

  void load_query(int row, DType dtype, const HeadRows& q, RowPlace at, int width) {
    with_stored(dtype,
                [&](auto stored) { widen_row(q_[row], q.row<decltype(stored)>(at.batch, at.head, at.row), width); });
  }

  void start_chain() {
    for (int r = 0; r < rows_; ++r) {
      for (int i = 0; i < value_dim_; i += kVec) spill(values_[r] + i, splat(0));
      spill(sums_[r], splat(0));
    }
    std::fill_n(max_, kCpuRowTile, -INFINITY);
  }

  Partial chain(int row) const { return {values_[row], max_[row], sum(load(sums_[row]))}; }

  // The steps below take the `rows` of the block, in this order, once for each tile.

  // Tells which keys of the tile each row sees, as seen_by(row). Returns the keys that any row sees.
  template <class SeenBy>
  Span set_views(Span rows, SeenBy seen_by) {
    Span any{kKeyTile, 0};
    views_differ_ = false;
    for (int r = rows.begin; r < rows.end; ++r) {
      const Span seen = seen_[r] = seen_by(r);
      views_differ_ |= seen.begin != seen_[rows.begin].begin || seen.end != seen_[rows.begin].end;
      if (seen.size() > 0) any = {lesser(any.begin, seen.begin), greater(any.end, seen.end)};
    }
    return any;
  }

  void score_keys(Span rows, const Panel& keys, Span columns) {
    dot_products(scores_ + rows.begin, q_ + rows.begin, rows.size(), keys, columns);
  }

  // In place of score_keys(), for keys that come in parts: adds up each part's dot products, times its scales.
  void score_part(Span rows, const Panel& keys, Span columns, int query_shift, const TileScales& scales) {
    dot_products(spare_ + rows.begin, q_ + rows.begin, rows.size(), keys, columns, query_shift);
    const bool first = columns.begin + query_shift == 0;
    for (int r = rows.begin; r < rows.end; ++r) {
      for (int i = 0; i < kKeyTile; i += kVec) {
        spill(scores_[r] + i,
              fma(load(spare_[r] + i), load(scales.of_key + i), first ? splat(0) : load(scores_[r] + i)));
      }
    }
  }

  // Turns dot products into weights. score_of(row, first key, dots) gives 16 scores in base 2.
  template <class ScoreOf>
  void update_softmax(Span rows, ScoreOf score_of) {
    alignas(64) float tops[kCpuRowTile];
    std::memcpy(tops, max_, sizeof tops);
    for (int r = rows.begin; r < rows.end; ++r) {
      Vec top = splat(max_[r]);
      SAMEBITS_UNROLL for (int i = 0; i < kKeyTile; i += kVec) {
        const Vec scores = masked(score_of(r, i, load(scores_[r] + i)), i, seen_[r]);
        top = max(scores, top);
        spill(scores_[r] + i, scores);
      }
      tops[r] = largest_lane(top);
    }
    for (int r = rows.begin / kVec * kVec; r < rows.end; r += kVec) {
      spill(rescale_ + r, softmax_weights(load(max_ + r), load(tops + r)));
    }
    std::memcpy(max_, tops, sizeof tops);
    for (int r = rows.begin; r < rows.end; ++r) {
      const Vec top = splat(tops[r]);
      Vec total = splat(0);
      SAMEBITS_UNROLL for (int i = 0; i < kKeyTile; i += kVec) {
        const Vec weights = softmax_weights(load(scores_[r] + i), top);
        total = total + weights;
        spill(scores_[r] + i, weights);
      }
      spill(sums_[r], fma(load(sums_[r]), splat(rescale_[r]), total));
    }
  }

  // `scales`, if given, multiplies each key's values. In the result, `columns` lie `shift` further on.
  void accumulate_values(Span rows, const Panel& values, Span columns, const TileScales* scales, int shift = 0) {
    for (int r = rows.begin; scales && r < rows.end; ++r) {
      for (int i = 0; i < kKeyTile; i += kVec) spill(spare_[r] + i, load(scores_[r] + i) * load(scales->of_key + i));
    }
    const RowWeights weights{(scales ? spare_ : scores_) + rows.begin, rescale_ + rows.begin,
                             views_differ_ ? seen_ + rows.begin : nullptr};
    add_weighted_rows(values_ + rows.begin, weights, rows.size(), values, columns, shift);
  }

 private:
  SAMEBITS_INLINE static Vec masked(const Vec& scores, int first, Span seen) {
    if (seen.size() == kKeyTile) return scores;
    const Vec key = lane_numbers() + splat(static_cast<float>(first)), none = splat(-INFINITY);
    return if_less(key, splat(static_cast<float>(seen.begin)), none,
                   if_less(key, splat(static_cast<float>(seen.end)), scores, none));
  }

  alignas(64) WideRow q_[kCpuRowTile];
  alignas(64) TotalsRow values_[kCpuRowTile];  // unnormalised
  alignas(64) PanelRow scores_[kCpuRowTile], spare_[kCpuRowTile];
  alignas(64) float sums_[kCpuRowTile][kVec], max_[kCpuRowTile], rescale_[kCpuRowTile];
  Span seen_[kCpuRowTile];
  bool views_differ_ = false;
  const int rows_, value_dim_;
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
