// The state of one row's online softmax, and the one way in which two states are joined. Scores are in base 2.
#pragma once

#include <cfloat>

#include "core/cpu/simd/math.h"
#include "ops/attention/params.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// 2^(score - top), where a score of -inf weighs nothing even if the top is -inf too.
SAMEBITS_INLINE Vec softmax_weights(const Vec& scores, const Vec& top) {
  return exp2(scores - max(splat(-FLT_MAX), top));
}
SAMEBITS_INLINE float softmax_weight(float score, float top) {
  return score == top && std::isfinite(top) ? 1 : first_lane(softmax_weights(splat(score), splat(top)));
}

// What a lane's chain leaves.
struct Partial {
  const float* values;
  float max, sum;
};

struct SoftmaxRow {
  alignas(64) float values[kMaxHeadDim];  // unnormalised
  float max, sum;

  void clear(int head_dim) {
    for (int i = 0; i < head_dim; i += kVec) spill(values + i, splat(0));
    max = -INFINITY;
    sum = 0;
  }

  // Joins the state of later keys to this one.
  void fold(const Partial& partial, int head_dim) {
    const float top = greater(max, partial.max);
    const float own = softmax_weight(max, top), later = softmax_weight(partial.max, top);
    for (int i = 0; i < head_dim; i += kVec) {
      spill(values + i, fma(load(values + i), splat(own), load_first(partial.values + i, head_dim - i) * splat(later)));
    }
    sum = sum * own + partial.sum * later;
    max = top;
  }

  // Joins the sink (in natural units; -inf for none), and writes the normalised row and any LSE.
  template <class T>
  void finish(T* out, float* lse, int head_dim, float sink, float value_scale) const {
    if (sum == 0) {
      std::memset(out, 0, head_dim * sizeof(T));
      if (lse) *lse = narrow<float>(sink);
      return;
    }
    const float top = greater(max, sink * kLog2e), own = softmax_weight(max, top);
    const float total = sum * own + softmax_weight(sink * kLog2e, top);
    for (int i = 0; i < head_dim; i += kVec) {
      const Vec value = load(values + i) * splat(own) / splat(total) * splat(value_scale);
      store_first(out + i, value + splat(0), head_dim - i);  // an empty lane turns -0 into +0, so no -0 may show
    }
    if (lse) *lse = narrow<float>((top + log2(total)) * kLn2);
  }
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
