// One step of the decode kernel: a tile of keys joins a run's online softmax.
#pragma once

#include "core/cuda/softmax.cuh"
#include "ops/attention/cuda/decode_state.cuh"
#include "ops/attention/cuda/products_fma.cuh"
#include "ops/attention/cuda/products_mma.cuh"
#include "ops/attention/cuda/tile_walk.cuh"

namespace samebits::cuda {

template <class S>
using Products = std::conditional_t<sizeof(typename S::Element) == 4, FmaProducts<S>, MmaProducts<S>>;

template <class S>
class DecodeStep {
 public:
  SAMEBITS_DEVICE DecodeStep(const AttentionParams& p, const Pass& pass, DecodeShared<S>& shared, RingCursor& cursor,
                             int stages)
      : p_(p),
        pass_(pass),
        shared_(shared),
        cursor_(cursor),
        stages_(stages),
        scale_(ScoreScale::of<S::kFloat8>(p, pass.kv_head)) {}

  SAMEBITS_DEVICE void run(DecodeState<S>& state, WeightSums<S>& sums, const TileWalk& walk) {
    Scores scores = {};
    score_tile(scores);
    apply_options_and_mask(scores, walk);
    update_softmax(state, sums, scores);
    S::sync_compute_warps();
    sums.add_tile(shared_);
    accumulate_values(state);
  }

 private:
  using State = DecodeState<S>;
  using Scores = float[S::kRowFragments][4];

  // Calls body(score, row, key) for each of the thread's scores.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_score(Scores& scores, Body body) {
#pragma unroll
    for (int i = 0; i < 4 * S::kRowFragments; ++i)
      body(scores[i / 4][i % 4], S::row_of(i / 4, i % 2), S::key_of(i / 2 % 2));
  }

  SAMEBITS_DEVICE void score_tile(Scores& scores) {
    const float now = scale_.fused ? 1 : scale_.scale;
    float scales[2] = {now, now};
    RingCursor cursor = cursor_;
#pragma unroll 1
    for (int panel = 0; panel < S::kPanels; ++panel, cursor.advance(stages_)) {
      shared_.barriers[kKeys].wait_until_filled(cursor);
      Products<S>::score(scores, shared_, cursor.stage, panel);
      if (S::kFloat8 && p_.cache.k.token_scales && panel == 0) {
        scales[0] *= shared_.token_scales[kKeys][cursor.stage][S::key_of(0)];
        scales[1] *= shared_.token_scales[kKeys][cursor.stage][S::key_of(1)];
      }
      shared_.barriers[kKeys].emptied[cursor.stage].arrive_as_warp();
    }
#pragma unroll
    for (int i = 0; i < 4 * S::kRowFragments; ++i) scores[i / 4][i % 4] *= scales[i / 2 % 2];
  }

  SAMEBITS_DEVICE void apply_options_and_mask(Scores& scores, const TileWalk& walk) const {
    const bool one_node = walk.for_one_node(pass_), masked = one_node || !pass_.common.holds_tile(walk.tile);
    if (__builtin_expect(!masked && p_.score_cap == 0 && !p_.alibi_slopes, true)) return;
    const int first_key = walk.tile * kKeyTile;
    if (p_.score_cap != 0) {
      for_each_score(scores, [&](float& score, int, int) { score = capped_score(score, p_.score_cap); });
    }
    if (p_.alibi_slopes) {
      for_each_score(scores, [&](float& score, int row, int key) {
        score = alibi_score(score, shared_.slopes[row], first_key + key - shared_.rows[row].position);
      });
    }
    if (!masked) return;
    for_each_score(scores, [&](float& score, int row, int key) {
      const auto seen = shared_.rows[row];
      const bool in_step = !one_node | (seen.query == walk.node);
      score = in_step & seen.keys.holds(first_key + key) ? score : -INFINITY;
    });
  }

  // Finds each row's new base across the four warps, rescales the state, and leaves the weights in shared memory.
  SAMEBITS_DEVICE void update_softmax(State& state, WeightSums<S>& sums, Scores& scores) {
    float own_tops[State::kOwnRows];
    State::for_each_row([&](int f, int odd) { own_tops[2 * f + odd] = fmaxf(scores[f][odd], scores[f][odd + 2]); });
    const float warp_top = State::largest_of_kept_row(own_tops) * scale_.rest();
    if (lane_id() / 4 % State::kKeepers == 0) shared_.tile_max[State::kept_row()][S::quarter()] = warp_top;
    S::sync_compute_warps();
    const float top = shared_.next_base(State::kept_row(), state.base);
    sums.raise_base(shared_);
    const Weigher kept = Weigher::under(top);
    const float kept_rescale = kept(state.base);
    state.base = top;
    State::for_each_row([&](int f, int odd) {
      const Weigher weigh{State::from_keeper(kept.base, f, odd)};
      const float rescale = State::from_keeper(kept_rescale, f, odd);
      State::for_each_accumulator(odd, [&](int c, int e) { state.fragments[c][f][e] *= rescale; });
      // In float32, a lone key's weight is exactly 1.
      const bool rounds = sizeof(typename S::Element) == 4 || rounds_scores(weigh);
      const float before = rounds ? scale_.rest() : 1, within = rounds ? 1 : scale_.rest();
      scores[f][odd] = exp2_approx(fused_exponent(weigh, scores[f][odd] * before, within));
      scores[f][odd + 2] = exp2_approx(fused_exponent(weigh, scores[f][odd + 2] * before, within));
    });
#pragma unroll
    for (int i = 0; i < 2 * S::kRowFragments; ++i) {
      const int f = i / 2, second = i % 2;
      Products<S>::store_weights(&shared_.weights[f][S::key_of(second)][lane_id() % 4 * 2], scores[f][2 * second],
                                 scores[f][2 * second + 1]);
      if (second) WeightSums<S>::publish(shared_, f, scores[f]);
    }
  }

  SAMEBITS_DEVICE void accumulate_values(State& state) {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel, cursor_.advance(stages_)) {
      shared_.barriers[kValues].wait_until_filled(cursor_);
      Scores* values = state.fragments + panel * S::kPanelFragments;
      if (S::kFloat8 && p_.cache.v.token_scales) {
        Products<S>::template accumulate<S::kFloat8>(values, shared_, cursor_.stage);
      } else {
        Products<S>::template accumulate<false>(values, shared_, cursor_.stage);
      }
      shared_.barriers[kValues].emptied[cursor_.stage].arrive_as_warp();
    }
  }

  const AttentionParams& p_;
  const Pass& pass_;
  DecodeShared<S>& shared_;
  RingCursor& cursor_;  // the rings have equal stages, so both stand here between steps
  const int stages_;
  const ScoreScale scale_;
};

}  // namespace samebits::cuda
