// One step of the decode kernel: a tile of keys joins a lane's online softmax.
#pragma once

#include "cuda/attention/panel_loader.cuh"
#include "cuda/attention/products_fma.cuh"
#include "cuda/attention/products_mma.cuh"
#include "cuda/common/softmax.cuh"

namespace samebits::cuda {

template <class S>
using Products = std::conditional_t<sizeof(typename S::Element) == 4, FmaProducts<S>, MmaProducts<S>>;

// A thread's part of the softmax state of the block's rows.
template <class S>
struct DecodeState {
  static constexpr int kValueFragments = S::kPanels * S::kPanelFragments;
  float fragments[kValueFragments + 1][S::kRowFragments][4];  // the last holds the sums of weights
  float max[S::kRowFragments][2];

  SAMEBITS_DEVICE float sum(int f, int odd) const { return fragments[kValueFragments][f][odd]; }

  // Calls body(f, odd) for each of the thread's rows.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_row(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * S::kRowFragments; ++i) body(i / 2, i % 2);
  }
  // Calls body(c, e) for each accumulator fragments[c][f][e] of one row, its sum included.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_accumulator(int odd, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * (kValueFragments + 1); ++i) body(i / 2, i % 2 * 2 + odd);
  }

  SAMEBITS_DEVICE void clear() {
    for_each_row([&](int f, int odd) {
      max[f][odd] = -INFINITY;
      for_each_accumulator(odd, [&](int c, int e) { fragments[c][f][e] = 0; });
    });
  }

  SAMEBITS_DEVICE void fold_in(const DecodeState& later) {
    for_each_row([&](int f, int odd) {
      const Fold fold(max[f][odd], later.max[f][odd]);
      max[f][odd] = fold.max;
      for_each_accumulator(
          odd, [&](int c, int e) { fragments[c][f][e] = fold(fragments[c][f][e], later.fragments[c][f][e]); });
    });
  }
};

template <class S>
class DecodeStep {
 public:
  SAMEBITS_DEVICE DecodeStep(const AttentionParams& p, const Pass& pass, DecodeShared<S>& shared,
                             PanelLoader<S>& loader)
      : p_(p),
        pass_(pass),
        shared_(shared),
        loader_(loader),
        score_scale_(S::kFloat8 ? p.score_scale * p.cache.k.head_scale(pass.kv_head) : p.score_scale) {}

  SAMEBITS_DEVICE void run(DecodeState<S>& state, const TileWalk& walk) {
    Scores scores = {};
    score_tile(scores);
    apply_options_and_mask(scores, walk);
    update_softmax(state, scores);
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
    int stage;
#pragma unroll 1
    for (int panel = 0; panel < S::kPanels; ++panel) {
      stage = loader_.next();
      Products<S>::score(scores, shared_, stage, panel);
    }
    const bool token_scales = S::kFloat8 && p_.cache.k.token_scales;
    for_each_score(scores, [&](float& score, int, int key) {
      score *= token_scales ? score_scale_ * shared_.token_scales[stage][key] : score_scale_;
    });
  }

  SAMEBITS_DEVICE void apply_options_and_mask(Scores& scores, const TileWalk& walk) const {
    const Sequence& sequence = pass_.unit.sequence;
    const int first_key = walk.tile * kKeyTile;
    if (p_.score_cap != 0) {
      for_each_score(scores, [&](float& score, int, int) { score = capped_score(score, p_.score_cap); });
    }
    if (p_.alibi_slopes) {
      for_each_score(scores, [&](float& score, int row, int key) {
        score =
            alibi_score(score, shared_.rows[row].slope, first_key + key - sequence.prefix() - shared_.rows[row].depth);
      });
    }
    const bool one_node = walk.for_one_node(pass_);
    if (pass_.common.holds_tile(walk.tile) && !one_node) return;
    for_each_score(scores, [&](float& score, int row, int key) {
      const int depth = shared_.rows[row].depth;
      const bool in_step = !one_node || shared_.rows[row].query == walk.node;
      if (!in_step || !visible_keys(p_, sequence, depth, depth).holds(first_key + key)) score = -INFINITY;
    });
  }

  // Finds each row's new maximum across the four warps, rescales the state, and leaves the weights in shared memory.
  SAMEBITS_DEVICE void update_softmax(State& state, Scores& scores) {
    State::for_each_row([&](int f, int odd) {
      const float top = warp_max<4, 16>(fmaxf(scores[f][odd], scores[f][odd + 2]));
      if (lane_id() < 4) shared_.tile_max[S::row_of(f, odd)][S::quarter()] = top;
    });
    __syncthreads();
    State::for_each_row([&](int f, int odd) {
      const float4 tops = *reinterpret_cast<const float4*>(shared_.tile_max[S::row_of(f, odd)]);
      const float top = fmaxf(fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)), state.max[f][odd]);
      const Weigher weigh(top);
      const float rescale = weigh(state.max[f][odd]);
      state.max[f][odd] = top;
      State::for_each_accumulator(odd, [&](int c, int e) { state.fragments[c][f][e] *= rescale; });
      scores[f][odd] = weigh(scores[f][odd]);
      scores[f][odd + 2] = weigh(scores[f][odd + 2]);
    });
#pragma unroll
    for (int i = 0; i < 2 * S::kRowFragments; ++i) {
      const int f = i / 2, second = i % 2;
      Products<S>::store_weights(&shared_.weights[S::first_fragment() + f][S::key_of(second)][lane_id() % 4 * 2],
                                 scores[f][2 * second], scores[f][2 * second + 1]);
    }
  }

  // The first panel's barrier also publishes the weights.
  SAMEBITS_DEVICE void accumulate_values(State& state) {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      Products<S>::accumulate(state.fragments + panel * S::kPanelFragments, state.fragments[State::kValueFragments],
                              shared_, loader_.next(), panel, p_.cache.v.token_scales);
    }
  }

  const AttentionParams& p_;
  const Pass& pass_;
  DecodeShared<S>& shared_;
  PanelLoader<S>& loader_;
  const float score_scale_;
};

}  // namespace samebits::cuda
