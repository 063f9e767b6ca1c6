// How MLA's runs are folded, and how a row's partial lies in the workspace.
//
// In the wide kernel the total of the earlier runs waits in L2. A run's end moves its base to the nearest multiple of
// 32. Most runs of a row then share one base, the total needs no rescaling, and the fold is an addition that L2 carries
// out while the block goes on. That addition flushes subnormals, so every fold does.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/mla/geometry.h"

namespace samebits::cuda {

SAMEBITS_DEVICE float shared_base(float base) { return rintf(base * (1.0f / 32)) * 32; }

// FoldWeights, in the steps that L2 can share.
struct FlushingWeights {
  float earlier, later;

  SAMEBITS_DEVICE float operator()(float earlier_value, float later_value) const {
    return add_flushing(multiply_flushing(earlier_value, earlier), multiply_flushing(later_value, later));
  }
};

// A thread stores four of a row's columns side by side, as it holds them. In the wide kernel they are c, c + 1, c + 8
// and c + 9, and in the narrow one c, c + 8, c + 128 and c + 136. These give c for the four at `place`.
SAMEBITS_DEVICE int wide_column_at(int place, int columns) {
  const int group = place >= columns / 2, own = place - group * (columns / 2);
  return (own / 64 * 2 + group) * 64 + (own & 48) + (own & 15) / 2;
}
SAMEBITS_DEVICE int narrow_column_at(int place) {
  return (place & 256) + (place & 128) / 2 + (place & 96) / 2 + (place & 31) / 4;
}

// Follows a row's values.
struct alignas(16) RowHeader {
  float base, sum;
  float top;  // the largest score
  float padding;
};

// What a row's values are multiplied by when a run ends.
struct RunWeights {
  float rebase;          // moves the run's to the shared base
  float earlier, later;  // of the total and of the run, in the fold
};

// Folds a run's base and sum into `total`, or, unless it `adds`, into an empty one.
SAMEBITS_DEVICE RunWeights fold_run(RowHeader& total, bool adds, float base, float sum) {
  const float shared = shared_base(base), rebase = Weigher::under(shared)(base);
  const Fold fold(adds ? total.base : -INFINITY, shared);
  total.sum = FlushingWeights{fold.earlier, fold.later}(adds ? total.sum : 0, multiply_flushing(sum, rebase));
  total.base = fold.max;
  return {rebase, fold.earlier, fold.later};
}

// What MLA reports of a finished row besides its values.
template <class T>
SAMEBITS_DEVICE void report_row(const MlaParams& p, RowIndex index, RowHeader header) {
  const float sink = p.lse_omits_sink ? -INFINITY : sink_of<T>(p.rows, index.head);
  if (p.rows.lse) *index.in<float>(p.rows.lse) = Normalizer<T>(header.base, header.sum, sink, 1).lse;
  if (p.max_logits) *index.in<float>(p.max_logits) = header.top * kLn2 + 0.0f;
}

// One of `warps` warps' share.
template <class T>
SAMEBITS_DEVICE void clear_unowned_rows(const MlaParams& p, int warp, int warps) {
  clear_unowned_rows<T>(p.rows, warp, warps, [&](const OutputRow<T>&, RowIndex index) {
    report_row<T>(p, index, {-INFINITY, 0, -INFINITY});
  });
}

}  // namespace samebits::cuda
