// The arithmetic of online softmax. Every attention kernel goes through these, which is what makes their bits equal.
// A state is a maximum, a sum of weights and unnormalised values. Scores are in base 2.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/views.h"

namespace samebits::cuda {

// Weights relative to a maximum. A score of -inf weighs nothing, even if the maximum is -inf too.
struct Weigher {
  float base;

  SAMEBITS_DEVICE static Weigher under(float max) { return {max == -INFINITY ? 0.0f : max}; }
  SAMEBITS_DEVICE float operator()(float score) const { return exp2_approx(score - base); }
};

struct FoldWeights {
  float earlier, later;

  // For the sum of weights and for each value.
  SAMEBITS_DEVICE float operator()(float earlier_value, float later_value) const {
    return fmaf(earlier_value, earlier, later_value * later);
  }
};

// Joins the state of later keys to that of earlier ones. With an empty state on either side, it changes nothing.
struct Fold : FoldWeights {
  float max;

  SAMEBITS_DEVICE Fold(float earlier_max, float later_max) : max(fmaxf(earlier_max, later_max)) {
    const Weigher weigh = Weigher::under(max);
    earlier = weigh(earlier_max);
    later = weigh(later_max);
  }
};

// Joins the sink to a finished state, and normalises its values for an output of type T.
template <class T>
struct Normalizer {
  float factor, total, lse;

  // `sink` is in natural units, and -inf for none. `scale` multiplies every value.
  SAMEBITS_DEVICE Normalizer(float max, float sum, float sink, float scale) {
    const Fold fold(max, sink * kLog2e);
    const bool empty = sum == 0;
    total = empty ? 1.0f : fold(sum, 1.0f);
    factor = empty ? 0.0f : fold.earlier * scale;
    lse = empty ? sink : (fold.max + __log2f(total)) * kLn2;
    if constexpr (!kDivides) factor *= __fdividef(1.0f, total);
  }
  // Whether a zero is -0 depends on how many empty states were folded in, so adding +0 hides its sign.
  SAMEBITS_DEVICE float operator()(float value) const {
    return kDivides ? value * factor / total + 0.0f : scaled(value, factor);
  }
  // The same in 16 bits, for a thread that has only the factor.
  SAMEBITS_DEVICE static float scaled(float value, float factor) { return fmaf(value, factor, 0.0f); }

 private:
  static constexpr bool kDivides = sizeof(T) == 4;  // in 16 bits, a reciprocal's extra rounding does not show
};

SAMEBITS_DEVICE float capped_score(float score, float cap) { return tanhf(score) * cap; }

// `slope` is in base 2.
SAMEBITS_DEVICE float alibi_score(float score, float slope, int key_minus_query) {
  return fmaf(slope, static_cast<float>(key_minus_query), score);
}

}  // namespace samebits::cuda
