// A compute thread's part of the softmax state of the decode kernel's rows.
//
// A thread has accumulators in kOwnRows rows, and shares those rows with 7 other threads. To spare shuffles and
// exponentials, it keeps the maximum of just one of them, and reads the others' factors from the threads that keep
// those.
#pragma once

#include "core/cuda/softmax.cuh"
#include "ops/attention/cuda/decode_shape.cuh"

namespace samebits::cuda {

template <class S>
struct DecodeState {
  static constexpr int kValueFragments = S::kValueFragments;
  static constexpr int kOwnRows = 2 * S::kRowFragments, kKeepers = 8 / kOwnRows;

  float fragments[kValueFragments + 1][S::kRowFragments][4];  // the last holds the sums of weights
  float max;                                                  // of kept_row()

  SAMEBITS_DEVICE float sum(int f, int odd) const { return fragments[kValueFragments][f][odd]; }

  SAMEBITS_DEVICE static int kept_row() {
    const int own = lane_id() / 4 / kKeepers;
    return S::row_of(own / 2, own % 2);
  }
  // `value` as the keeper of row_of(f, odd) has it.
  SAMEBITS_DEVICE static float from_keeper(float value, int f, int odd) {
    return __shfl_sync(kFullMask, value, (2 * f + odd) * kKeepers * 4 + lane_id() % 4);
  }
  // Given a value for each own row, the largest for kept_row() across the 8 threads. Each exchange halves the rows.
  SAMEBITS_DEVICE static float largest_of_kept_row(float (&values)[kOwnRows]) {
#pragma unroll
    for (int gap = 16, rows = kOwnRows / 2; gap >= 4; gap /= 2, rows /= 2) {
      const bool upper = lane_id() & gap;
#pragma unroll
      for (int i = 0; i < greater(rows, 1); ++i) {
        const float given = upper ? values[i] : values[i + rows], kept = upper ? values[i + rows] : values[i];
        values[i] = fmaxf(kept, __shfl_xor_sync(kFullMask, given, gap));
      }
    }
    return values[0];
  }

  // Calls body(f, odd) for each of the thread's rows.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_row(Body body) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) body(i / 2, i % 2);
  }
  // Calls body(c, e) for each accumulator fragments[c][f][e] of one row, its sum included.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_accumulator(int odd, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kValueFragments + 1; ++i) body(i / 2, i % 2 * 2 + odd);
  }

  SAMEBITS_DEVICE static DecodeState empty() { return {{}, -INFINITY}; }
};

// The fold of the lanes that a block has finished. It is touched once a lane, so its values wait in shared memory: in
// registers they would leave the main loop no room to load ahead.
template <class S>
class FoldedLanes {
 public:
  using State = DecodeState<S>;

  // Makes `state` the fold of all lanes so far and itself, and remembers that.
  SAMEBITS_DEVICE void fold_into(State& state, DecodeShared<S>& shared) {
    const Fold kept(max_, state.max);
    float kept_sum = 0;
    State::for_each_row([&](int f, int odd) {
      if (State::kept_row() == S::row_of(f, odd)) kept_sum = state.sum(f, odd);
    });
    state.max = max_ = kept.max;
    sum_ = kept(sum_, kept_sum);
#pragma unroll
    for (int f = 0; f < S::kRowFragments; ++f) {
      FoldWeights folds[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        folds[odd] = {State::from_keeper(kept.earlier, f, odd), State::from_keeper(kept.later, f, odd)};
        state.fragments[S::kValueFragments][f][odd] = State::from_keeper(sum_, f, odd);
      }
#pragma unroll
      for (int c = 0; c < S::kValueFragments; ++c) {
        float (&own)[4] = state.fragments[c][f];
        float4& stored = shared.folded[c][f][threadIdx.x];
        const float4 earlier = any_ ? stored : float4{};
        own[0] = folds[0](earlier.x, own[0]), own[1] = folds[1](earlier.y, own[1]);
        own[2] = folds[0](earlier.z, own[2]), own[3] = folds[1](earlier.w, own[3]);
        stored = {own[0], own[1], own[2], own[3]};
      }
    }
    any_ = true;
  }

 private:
  float max_ = -INFINITY, sum_ = 0;  // of kept_row()
  bool any_ = false;
};

}  // namespace samebits::cuda
