// A compute thread's part of the softmax state of the decode kernel's rows.
//
// A thread has accumulators in kOwnRows rows, and shares those rows with 7 other threads. To spare shuffles and
// exponentials, it keeps the base of just one of them, and reads the others' factors from the threads that keep
// those.
#pragma once

#include "core/cuda/softmax.cuh"
#include "ops/attention/cuda/decode_shape.cuh"

namespace samebits::cuda {

template <class S>
struct DecodeState {
  static constexpr int kValueFragments = S::kValueFragments;
  static constexpr int kOwnRows = 2 * S::kRowFragments, kKeepers = 8 / kOwnRows;

  float fragments[kValueFragments][S::kRowFragments][4];
  float base;  // of kept_row()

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
  // Calls body(c, e) for each accumulator fragments[c][f][e] of one row.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_accumulator(int odd, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kValueFragments; ++i) body(i / 2, i % 2 * 2 + odd);
  }

  SAMEBITS_DEVICE static DecodeState empty() { return {{}, -INFINITY}; }
};

// The fold of the runs that a block has finished. It is touched once a run, so its values wait in shared memory: in
// registers they would leave the main loop no room to load ahead.
template <class S>
class FoldedRuns {
 public:
  using State = DecodeState<S>;

  // Makes `state` the fold of all runs so far and itself, and remembers that.
  SAMEBITS_DEVICE void fold_into(State& state, DecodeShared<S>& shared) {
    const Fold kept(base_, state.base);
    state.base = base_ = kept.max;
#pragma unroll
    for (int f = 0; f < S::kRowFragments; ++f) {
      FoldWeights folds[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        folds[odd] = {State::from_keeper(kept.earlier, f, odd), State::from_keeper(kept.later, f, odd)};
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
  float base_ = -INFINITY;  // of kept_row()
  bool any_ = false;
};

// The rows' sums of weights, in the order that weights.cuh gives. Thread i keeps partial sum i % 4 of row
// i / 4, with a copy of that row's base.
template <class S>
class WeightSums {
 public:
  float base, sum;

  SAMEBITS_DEVICE void open_run() { base = -INFINITY, sum = 0; }

  // Leaves the sums of the warp's 16 keys, given the thread's weights of one row fragment.
  SAMEBITS_DEVICE static void publish(DecodeShared<S>& shared, int fragment, const float (&weights)[4]) {
    const float even = weights[0] + weights[2], odd = weights[1] + weights[3];
    const bool takes_odd = lane_id() & 4;
    const float four = (takes_odd ? odd : even) + __shfl_xor_sync(kFullMask, takes_odd ? even : odd, 4);
    shared.quarter_sums[S::row_of(fragment, takes_odd)][lane_id() / 8][S::quarter()] = four;
  }

  // A step calls these two, each after one of its barriers.
  SAMEBITS_DEVICE void raise_base(const DecodeShared<S>& shared) {
    const float next = shared.next_base(row(), base);
    sum *= Weigher::under(next)(base);
    base = next;
  }
  SAMEBITS_DEVICE void add_tile(const DecodeShared<S>& shared) {
    const float4 fours = *reinterpret_cast<const float4*>(shared.quarter_sums[row()][threadIdx.x % 4]);
    sum += fours.x + fours.y + fours.z + fours.w;
  }

  // Makes `base` and `sum` the whole row's: of this run, or of the fold of all so far.
  SAMEBITS_DEVICE void close_run(bool folds) {
    sum = quad_sum(sum);
    if (!folds) return;
    const Fold fold(folded_base_, base);
    base = folded_base_ = fold.max;
    sum = folded_sum_ = fold(folded_sum_, sum);
  }

 private:
  SAMEBITS_DEVICE static int row() { return threadIdx.x / 4 % S::kRows; }

  float folded_base_ = -INFINITY, folded_sum_ = 0;
};

}  // namespace samebits::cuda
