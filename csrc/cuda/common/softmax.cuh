// The arithmetic of online softmax. Every attention kernel goes through these, which is what makes their bits equal.
// A state is a maximum, a sum of weights and unnormalised values. Scores are in base 2.
#pragma once

#include "cuda/common/ptx.cuh"
#include "params/attention.h"

namespace samebits::cuda {

// Weights relative to a maximum. A score of -inf weighs nothing, even if the maximum is -inf too.
struct Weigher {
  float base;

  SAMEBITS_DEVICE explicit Weigher(float max) : base(max == -INFINITY ? 0.0f : max) {}
  SAMEBITS_DEVICE float operator()(float score) const { return exp2_approx(score - base); }
};

// Joins the state of later keys to that of earlier ones. With an empty state on either side, it changes nothing.
struct Fold {
  float max, earlier_weight, later_weight;

  SAMEBITS_DEVICE Fold(float earlier_max, float later_max) : max(fmaxf(earlier_max, later_max)) {
    const Weigher weigh(max);
    earlier_weight = weigh(earlier_max);
    later_weight = weigh(later_max);
  }
  // For the sum of weights and for each value.
  SAMEBITS_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_weight, later * later_weight);
  }
};

// Joins the sink to a finished state, and normalises.
struct Normalizer {
  float rescale, total, lse;
  bool empty;

  // `sink` is in natural units, and -inf for none.
  SAMEBITS_DEVICE Normalizer(float max, float sum, float sink) : empty(sum == 0) {
    const Fold fold(max, sink * kLog2e);
    rescale = fold.earlier_weight;
    total = fold(sum, 1.0f);
    lse = empty ? sink : (fold.max + __log2f(total)) * kLn2;
  }
  // Whether a zero is -0 depends on how many empty states were folded in, so adding +0 hides its sign.
  SAMEBITS_DEVICE float operator()(float value, float scale) const {
    return empty ? 0.0f : value * rescale / total * scale + 0.0f;
  }
};

SAMEBITS_DEVICE float capped_score(float score, float cap) { return tanhf(score) * cap; }

// `slope` is in base 2.
SAMEBITS_DEVICE float alibi_score(float score, float slope, int key_minus_query) {
  return fmaf(slope, static_cast<float>(key_minus_query), score);
}

}  // namespace samebits::cuda
