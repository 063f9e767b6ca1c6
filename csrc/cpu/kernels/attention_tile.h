// One step of the CPU's attention: up to four rows that see the same keys of one tile. Scores stay on the stack.
//
// Order of sums: a dot product sends column c to lane c % 16 of a chain of fused multiply-adds, then sums the lanes.
// Weights are summed the same way by key. Each value column is one chain over the tile's visible keys, ascending,
// which starts at zero and is then added to the rescaled state.
#pragma once

#include "cpu/kernels/softmax.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kRowsAtOnce = 4;

struct QueryRow {
  alignas(64) float q[kMaxHeadDim];
  SoftmaxRow chain;
  int position;
  float slope;  // in base 2
};

template <class Stored>
struct KeyTile {
  int position;    // of key 0
  int begin, end;  // the keys that the rows see; no other entry is used
  const Stored* k[kKeyTile];
  const Stored* v[kKeyTile];
  float score_scale[kKeyTile], value_scale[kKeyTile];
};

using TileScores = float[kKeyTile];

template <int kRows, class Stored>
SAMEBITS_INLINE void score_keys(const QueryRow* rows, const KeyTile<Stored>& tile, int head_dim, TileScores* scores) {
  constexpr int kKeys = kRowsAtOnce / kRows;  // so that there are enough chains to hide their latency
  for (int key = tile.begin; key < tile.end; key += kKeys) {
    Vec dots[kRows * kKeys];
    const Stored* k[kKeys];
#pragma GCC unroll 4
    for (Vec& dot : dots) dot = splat(0);
#pragma GCC unroll 4
    for (int j = 0; j < kKeys; ++j) k[j] = tile.k[lesser(key + j, tile.end - 1)];
    const auto step = [&](int i, int count) {
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) {
        __builtin_prefetch(tile.v[lesser(key + j, tile.end - 1)] + i);
        const Vec column = load_first(k[j] + i, count);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) dots[j * kRows + r] = fma(column, load(rows[r].q + i), dots[j * kRows + r]);
      }
    };
    int i = 0;
    for (; i + kVec <= head_dim; i += kVec) step(i, kVec);
    if (i < head_dim) step(i, head_dim - i);
    float sums[kRows * kKeys];
    sum_each(dots, sums);
    for (int j = 0; j < kKeys && key + j < tile.end; ++j) {
      for (int r = 0; r < kRows; ++r) scores[r][key + j] = sums[j * kRows + r] * tile.score_scale[key + j];
    }
  }
}

// Turns a row's scores into weights, updates its maximum and sum, and returns the factor for its earlier values.
template <class Stored>
SAMEBITS_INLINE float update_softmax(const AttentionParams& p, const KeyTile<Stored>& tile, QueryRow& row,
                                     TileScores& scores) {
  constexpr float kCount[kVec] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int first = tile.begin / kVec * kVec;
  const Vec none = splat(-INFINITY);
  Vec tops = none;
  for (int i = first; i < tile.end; i += kVec) {
    const Vec key = load(kCount) + splat(static_cast<float>(i));
    Vec score = load(scores + i);
    if (p.score_cap != 0) score = tanh(score) * splat(p.score_cap);
    if (p.alibi_slopes)
      score = fma(splat(row.slope), key + splat(static_cast<float>(tile.position - row.position)), score);
    score = if_less(key, splat(static_cast<float>(tile.begin)), none,
                    if_less(key, splat(static_cast<float>(tile.end)), score, none));
    tops = max(score, tops);
    spill(scores + i, score);
  }
  const float top = greater(row.chain.max, largest_lane(tops)), rescale = softmax_weight(row.chain.max, top);
  Vec total = splat(0);
  for (int i = first; i < tile.end; i += kVec) {
    const Vec weights = softmax_weights(load(scores + i), top);
    total = total + weights;
    spill(scores + i, weights * load(tile.value_scale + i));
  }
  row.chain.max = top;
  row.chain.sum = row.chain.sum * rescale + sum(total);
  return rescale;
}

// kChunks Vecs of columns from `column` on; the last Vec holds `count`.
template <int kRows, int kChunks, class Stored>
SAMEBITS_INLINE void accumulate_values(QueryRow* rows, const KeyTile<Stored>& tile, const TileScores* weights,
                                       const float* rescale, int column, int count) {
  Vec sums[kChunks * kRows];
#pragma GCC unroll 4
  for (Vec& each : sums) each = splat(0);
  for (int key = tile.begin; key < tile.end; ++key) {
#pragma GCC unroll 4
    for (int c = 0; c < kChunks; ++c) {
      const Vec value = load_first(tile.v[key] + column + c * kVec, count);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[c * kRows + r] = fma(value, splat(weights[r][key]), sums[c * kRows + r]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kChunks * kRows; ++i) {
    float* values = rows[i % kRows].chain.values + column + i / kRows * kVec;
    spill(values, fma(load(values), splat(rescale[i % kRows]), sums[i]));
  }
}

template <class Stored, int kRows = kRowsAtOnce>
void attend_tile(const AttentionParams& p, const KeyTile<Stored>& tile, QueryRow* rows, int count) {
  if constexpr (kRows > 1) {
    if (count < kRows) return attend_tile<Stored, kRows - 1>(p, tile, rows, count);
  }
  const int head_dim = p.cache.head_dim;
  alignas(64) TileScores scores[kRows] = {};
  float rescale[kRows];
  score_keys<kRows>(rows, tile, head_dim, scores);
  for (int r = 0; r < kRows; ++r) rescale[r] = update_softmax(p, tile, rows[r], scores[r]);
  constexpr int kChunks = kRowsAtOnce / kRows;
  int i = 0;
  for (; i + kChunks * kVec <= head_dim; i += kChunks * kVec)
    accumulate_values<kRows, kChunks>(rows, tile, scores, rescale, i, kVec);
  for (; i < head_dim; i += kVec) accumulate_values<kRows, 1>(rows, tile, scores, rescale, i, head_dim - i);
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
