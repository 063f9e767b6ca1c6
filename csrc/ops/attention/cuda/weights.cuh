// How scores become weights within a run, in both of attention's kernels.
//
// A run's weights are relative to a base: the largest score of its first tile. The base rises to a later tile's largest
// score only if that is more than 8 above it, so a run's values are seldom rescaled, and no weight overflows float16.
//
// The weights are added before they are rounded, in four partial sums that suit either operand order of a tensor core.
// Of each 16 keys, partial sum c takes (w[2c] + w[2c + 8]) + (w[2c + 1] + w[2c + 9]). A tile's four such terms are
// added from left to right, and then to the partial sum. quad_sum() joins the four at the end of the run.
#pragma once

#include "core/cuda/softmax.cuh"
#include "ops/attention/params.h"

namespace samebits::cuda {

inline constexpr float kBaseSlack = 8;

SAMEBITS_DEVICE float raised_base(float top, float base) { return top > base + kBaseSlack ? top : base; }

// A weight's exponent is one fused multiply-add of a dot product, unless an option needs the score itself.
struct ScoreScale {
  float scale;
  bool fused;

  template <bool kFloat8>
  SAMEBITS_DEVICE static ScoreScale of(const AttentionParams& p, int kv_head) {
    const float scale = kFloat8 ? p.score_scale * p.cache.k.head_scale(kv_head) : p.score_scale;
    return {scale, scale > 0 && p.score_cap == 0 && !p.alibi_slopes && !(kFloat8 && p.cache.k.token_scales)};
  }
  // What is still to be multiplied by, after the options.
  SAMEBITS_DEVICE float rest() const { return fused ? scale : 1; }
};

// A base is a rounded score. Where that rounding would show in the largest weight, the other scores are rounded too.
SAMEBITS_DEVICE bool rounds_scores(Weigher weigher) { return fabsf(weigher.base) > 1024; }

SAMEBITS_DEVICE float fused_exponent(Weigher weigher, float dot, float scale) {
  return fmaf(dot, scale, -weigher.base);
}

// Over four neighbouring threads.
SAMEBITS_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kFullMask, value, 1);
  return value + __shfl_xor_sync(kFullMask, value, 2);
}

}  // namespace samebits::cuda
