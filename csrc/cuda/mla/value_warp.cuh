// A value warp: accumulates half the value columns of 16 rows, and folds or stores them at a chain's end. It knows
// nothing of units or tiles, and does what its score warp hands it, so nearly all its registers hold accumulators.
#pragma once

#include "cuda/attention/output.cuh"
#include "cuda/mla/shape.cuh"

namespace samebits::cuda {

template <class S, class Products>
class ValueWarp {
 public:
  SAMEBITS_DEVICE ValueWarp(const MlaParams& p, MlaShared<S>& shared, int group, int warp)
      : p_(p), shared_(shared), handoff_(shared.handoffs[warp]), group_(group), warp_(warp) {}

  SAMEBITS_DEVICE void run() {
    int place = 0;
    for (RingCursor handed;; handed.parity ^= 1) {
      Values values = {};
      for (; handoff_.barriers.wait_until_filled(handed), handoff_.kind == Handoff::kTile; handed.parity ^= 1) {
        accumulate(values, place);
        place = ring_place(p_, place, p_.key_dim / kSlabColumns);
      }
      if (handoff_.kind == Handoff::kStop) return;
      if (handoff_.count > 0) end_chain(values);
      handoff_.barriers.emptied[0].arrive_as_warp();
    }
  }

 private:
  using T = typename S::Element;
  using Values = float[S::kOwnSlabs][32];
  static constexpr int kFragments = 8 * S::kOwnSlabs;  // of 8 columns

  SAMEBITS_DEVICE void accumulate(Values& values, int place) const {
    const float2 rescale = *reinterpret_cast<const float2*>(&handoff_.rows[lane_id() / 4]);
    TileWeights weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 words = handoff_.weights[step][lane_id()];
      memcpy(weights[step], &words, sizeof words);
    }
    handoff_.barriers.emptied[0].arrive_as_warp();
    // Multiplying by 1 changes no bit, so it does not matter that the other rows decide.
    if (__any_sync(kFullMask, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
      for (int i = 0; i < 32 * S::kOwnSlabs; ++i) values[i / 32][i % 32] *= i / 2 % 2 ? rescale.y : rescale.x;
    }
    const auto place_of = [&](int own) { return ring_place(p_, place, own * kValueGroups + group_); };
    Products::accumulate(
        values, weights, p_, warp_, [&](int own) { return shared_.slab(p_, place_of(own)); },
        [&](int own) { shared_.ring.emptied[place_of(own)].arrive_as_warp(); });
  }

  SAMEBITS_DEVICE int column_of(int fragment) const {
    return group_ * kSlabColumns + fragment / 8 * kValueGroups * kSlabColumns + fragment % 8 * 8;
  }
  SAMEBITS_DEVICE static float4 get(const Values& values, int fragment) {
    const float* four = values[fragment / 8] + fragment % 8 * 4;
    return {four[0], four[1], four[2], four[3]};
  }

  SAMEBITS_DEVICE void end_chain(Values& values) const {
    const WarpState state(handoff_.state, S::kValueSlabs * kSlabColumns);
    float4* const stored = state.values(column_of(0));
    float4 header = handoff_.rows[lane_id() / 4];
    const bool finishes = handoff_.finishes;
    if (handoff_.folds) {
      if (handoff_.turn) wait_for_value(handoff_.turn + group_, handoff_.chain);
      const float4 earlier = __ldcg(state.header(group_));
      const TwoRowFold fold(earlier, header);
      header = fold.header(earlier, header);
      fold_in(values, stored, fold, !finishes);
    } else if (!finishes) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) __stcg(stored + offset_of(f), get(values, f));
    }
    if (finishes) return store_output(values, header);
    __syncwarp();
    if (lane_id() % 4 == 0) __stcg(state.header(group_), header);
    if (handoff_.turn) publish_as_warp(handoff_.turn + group_, handoff_.chain + 1);
  }

  SAMEBITS_DEVICE static constexpr int offset_of(int fragment) {
    return (fragment / 8 * kValueGroups * 8 + fragment % 8) * kWarp;
  }

  // The time is round trips to L2, with as many loads in flight as there are spare registers.
  SAMEBITS_DEVICE static void fold_in(Values& values, float4* stored, const TwoRowFold& fold, bool stores) {
    constexpr int kAhead = 7;
    float4 earlier[kAhead];
#pragma unroll
    for (int f = -kAhead; f < kFragments; ++f) {
      if (f >= 0) {
        const float4 total = fold.values(earlier[f % kAhead], get(values, f));
        memcpy(values[f / 8] + f % 8 * 4, &total, sizeof total);
      }
      if (f + kAhead < kFragments) earlier[(f + kAhead) % kAhead] = __ldcg(stored + offset_of(f + kAhead));
      if (f >= 0 && stores) __stcg(stored + offset_of(f), get(values, f));
    }
  }

  SAMEBITS_DEVICE void store_output(const Values& values, float4 header) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool real = warp_row(r) < handoff_.count;
      const RowIndex index = RowIndex::of_folded(p_.rows, handoff_.batch, handoff_.first_row, 0,
                                                 handoff_.first + (real ? warp_row(r) : 0));
      const OutputRow<T> out(p_.rows, index, 0, r ? header.z : header.x, r ? header.w : header.y);
#pragma unroll
      for (int f = 0; f < kFragments; f += 4)
        out.store_fragments(column_of(f), values[f / 8] + f % 8 * 4 + 2 * r, real);
      if (real && group_ == 0 && lane_id() % 4 == 0) out.store_lse();
    }
  }

  const MlaParams& p_;
  MlaShared<S>& shared_;
  Handoff& handoff_;
  const int group_, warp_;
};

}  // namespace samebits::cuda
