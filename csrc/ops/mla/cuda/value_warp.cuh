// A value warp: accumulates half the value columns of 16 rows, and folds or stores them at a chain's end. It knows
// nothing of units or tiles, and does what its score warp hands it, so nearly all its registers hold accumulators.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/mla/cuda/shape.cuh"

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
        place = ring_place(p_, place, S::kPanels);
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
    const float2 rescale = *reinterpret_cast<const float2*>(&handoff_.rows[lane_ / 4]);
    TileWeights weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 words = handoff_.weights[step][lane_];
      memcpy(weights[step], &words, sizeof words);
    }
    handoff_.barriers.emptied[0].arrive_as_warp();
    // Multiplying by 1 changes no bit, so it does not matter that the other rows decide.
    if (__any_sync(kFullMask, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
      for (int i = 0; i < 32 * S::kOwnSlabs; ++i) values[i / 32][i % 32] *= i / 2 % 2 ? rescale.y : rescale.x;
    }
    const auto slab_address = [&](int own) {
      const int slab = own * kValueGroups + group_, first = own * kValueGroups / kPanelSlabs;
      const int panel = first + (slab >= (first + 1) * kPanelSlabs);
      return shared_.panel(p_, ring_place(p_, place, panel)) + (slab - panel * kPanelSlabs) * kLatentSlabBytes;
    };
    Products::accumulate(values, weights, p_, warp_, slab_address, [&](int own) {
#pragma unroll
      for (int panel = 0; panel < S::kPanels; ++panel) {
        if (own == S::last_own_slab(panel)) shared_.ring.emptied[ring_place(p_, place, panel)].arrive_as_warp();
      }
    });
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

    float4 header = handoff_.rows[lane_id() / 4];
    const bool finishes = __any_sync(kFullMask, handoff_.finishes);
    const bool keeps = !finishes && p_.rows.launch.schedule != AttentionSchedule::kSplit;
    const uint64_t policy = keeps ? keep_policy() : read_policy(finishes);
    const bool folds = __any_sync(kFullMask, handoff_.folds);
    if (folds && handoff_.turn) wait_for_value(handoff_.turn + group_, handoff_.chain);
    if (finishes) return finish(values, state, header, folds, policy);
    if (folds) {
      header = fold_and_store(values, state, header, policy);
    } else {
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        store_under(policy, state.values(column_of(0)) + offset_of(f), get(values, f));
    }
    __syncwarp();
    if (lane_ % 4 == 0) __stcg(state.header(group_), header);
    if (handoff_.turn) publish_as_warp(handoff_.turn + group_, handoff_.chain + 1);
  }

  SAMEBITS_DEVICE static constexpr int offset_of(int fragment) {
    return (fragment / 8 * kValueGroups * 8 + fragment % 8) * kWarp;
  }

  // The time is round trips to L2, with as many loads in flight as there are spare registers. Each fragment that is
  // stored frees its own too.
  SAMEBITS_DEVICE float4 fold_and_store(const Values& values, const WarpState& state, float4 header,
                                        uint64_t policy) const {
    constexpr int kAhead = 4;
    float4* const stored = state.values(column_of(0));
    const float4 earlier_header = load_under(policy, state.header(group_));
    float4 earlier[kFragments];
    const auto load = [&](int f) {
      if (f < kFragments) earlier[f] = load_under(policy, stored + offset_of(f));
    };
#pragma unroll
    for (int f = 0; f < kAhead; ++f) load(f);
    const TwoRowFold fold(earlier_header, header);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      store_under(policy, stored + offset_of(f), fold.values(earlier[f], get(values, f)));
      load(kAhead + 2 * f), load(kAhead + 2 * f + 1);
    }
    return fold.header(earlier_header, header);
  }

  // The same, into the output, four fragments at a time. Without earlier chains the fold is with an empty state.
  SAMEBITS_DEVICE void finish(const Values& values, const WarpState& state, float4 header, bool folds,
                              uint64_t policy) const {
    const float4* const stored = state.values(column_of(0));
    const float4 earlier_header = folds ? load_under(policy, state.header(group_)) : empty_header();
    const TwoRowFold fold(earlier_header, header);
    header = fold.header(earlier_header, header);
    const auto output_row = [&](int r) {
      const int folded = handoff_.first + lesser(warp_row(r), handoff_.count - 1);
      const RowIndex index = RowIndex::of_folded(p_.rows, handoff_.batch, handoff_.first_row, 0, folded);
      const OutputRow<T> out(p_.rows, index, 0, r ? header.z : header.x, r ? header.w : header.y);
      if (warp_row(r) < handoff_.count && group_ == 0 && lane_ % 4 == 0) out.store_lse();
      return out;
    };
    const OutputRow<T> rows[2] = {output_row(0), output_row(1)};
    const bool real[2] = {warp_row(0) < handoff_.count, warp_row(1) < handoff_.count};
    float4 earlier[kFragments] = {};
    const auto load = [&](int first) {
#pragma unroll
      for (int f = first; f < lesser(first + 4, +kFragments); ++f) {
        if (folds) earlier[f] = load_under(policy, stored + offset_of(f));
      }
    };
    load(0);
#pragma unroll
    for (int first = 0; first < kFragments; first += 4) {
      float4 totals[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] = fold.values(earlier[first + i], get(values, first + i));
      load(first + 4);
#pragma unroll
      for (int r = 0; r < 2; ++r) rows[r].store_fragments(column_of(first), &totals[0].x + 2 * r, real[r]);
    }
  }

  const MlaParams& p_;
  MlaShared<S>& shared_;
  Handoff& handoff_;
  const int group_, warp_;
  const unsigned lane_ = kept_lane_id();
};

}  // namespace samebits::cuda
