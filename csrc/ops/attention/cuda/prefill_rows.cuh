// The prefill kernel's consumer warp groups. Each takes 64 rows through every lane of a pass. A thread holds part of
// two rows, which it shares with three neighbours, so scores and weights never leave the registers.
#pragma once

#include "core/cuda/row_softmax.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/passes.cuh"

namespace samebits::cuda {

inline constexpr int kGroupRows = 64, kComputeGroups = kPrefillRowTile / kGroupRows;

template <class S>
struct alignas(1024) PrefillShared : PanelMemory<S, PrefillShared<S>> {
  alignas(128) uint32_t ones[64];
  PassRecord pass;
  Ballot ballot;
  alignas(1024) char q[kComputeGroups][S::kPanelBytes];  // laid out like a panel of keys
};

template <class S>
struct PrefillState {
  float values[S::kSlabs][32], sums[4], max[2];

  // Calls body(accumulator, the same of `other`, which of the two rows).
  template <class Body>
  SAMEBITS_DEVICE void for_each_accumulator(const PrefillState& other, Body body) {
#pragma unroll
    for (int i = 0; i < 32 * S::kSlabs; ++i) body(values[i / 32][i % 32], other.values[i / 32][i % 32], i / 2 % 2);
    body(sums[0], other.sums[0], 0);
    body(sums[2], other.sums[2], 1);
  }

  SAMEBITS_DEVICE void fold_in(const PrefillState& later) {
    const Fold folds[2] = {{max[0], later.max[0]}, {max[1], later.max[1]}};
    for_each_accumulator(later, [&](float& own, float other, int r) { own = folds[r](own, other); });
    max[0] = folds[0].max, max[1] = folds[1].max;
  }

  SAMEBITS_DEVICE void pin() {
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) pin_registers(values[slab]);
    pin_registers(sums);
  }
};

template <class S>
class PrefillRows {
  static_assert(S::kPanels == 1 && kGroupRows == kKeyTile);

 public:
  SAMEBITS_DEVICE PrefillRows(const AttentionParams& p, PrefillShared<S>& shared, int group)
      : p_(p), shared_(shared), group_(group) {}

  // Returns whether this thread stored a NaN.
  SAMEBITS_DEVICE bool run(const Pass& pass, RingCursor& cursor) {
    load_queries(pass);
    State total{{}, {}, {-INFINITY, -INFINITY}}, chain{};
    for (TileWalk walk(pass); !walk.done(pass);) {
      chain.max[0] = chain.max[1] = -INFINITY;
      const int lane = walk.lane;
      for (bool first = true; walk.lane == lane; first = false, walk.advance(pass), cursor.advance(S::kMaxStages)) {
        TileScores scores;
        TileWeights weights;
        score_tile(scores, cursor);
        apply_options_and_mask(scores, pass, walk.tile);
        update_softmax(chain, scores, weights, first);
        accumulate_values(chain, weights, cursor, first);
      }
      total.fold_in(chain);
    }
    return store_output(total);
  }

 private:
  using T = typename S::Element;
  using State = PrefillState<S>;

  SAMEBITS_DEVICE int row_of(int r) const { return group_ * kGroupRows + warp_id() % 4 * 16 + warp_row(r); }

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE void load_queries(const Pass& pass) {
    const Sequence& sequence = pass.unit.sequence;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int folded = pass.unit.first + lesser(row_of(r), pass.unit.count - 1);
      const RowIndex index = RowIndex::of_folded(p_, sequence.batch, sequence.first_row, pass.kv_head, folded);
#pragma unroll
      for (int piece = lane_id() % 4, i = 0; i < S::kHeadDim / 32; ++i, piece += 4) {
        copy_async<16>(shared_address(shared_.q[group_]) + S::offset_of(row_of(r) % kGroupRows, piece),
                       index.in<T>(p_.q) + 8 * piece, 8 * piece >= p_.cache.k.width);
      }
      const int query = index.row - sequence.first_row;
      keys_[r] = visible_keys(p_, sequence, query, query);
      position_[r] = sequence.prefix() + query;
      slope_[r] = alibi_slope(p_, sequence, index.head);
    }
    commit_copies();
    wait_for_copies<0>();
    fence_async_proxy();
    sync_threads<kComputeGroups * kWarpGroup>(1);
  }

  SAMEBITS_DEVICE uint64_t wait_for_panel(Side side, RingCursor cursor) const {
    shared_.barriers[side].wait_until_filled(cursor);
    fence_async_proxy();  // for a panel that came in pieces
    return swizzled_operand(shared_address(shared_.panel(side, cursor.stage)));
  }

  SAMEBITS_DEVICE void score_tile(TileScores& scores, RingCursor cursor) const {
    const uint64_t q = swizzled_operand(shared_address(shared_.q[group_])), keys = wait_for_panel(kKeys, cursor);
    begin_products();
#pragma unroll
    for (int step = 0; step < S::kHeadDim / 16; ++step) {
      const int offset = (step / 4 * S::kSlabBytes + step % 4 * 32) / 16;
      wgmma_rows_by_rows<T>(scores, q + offset, keys + offset, step > 0);
    }
    finish_products();
    pin_registers(scores);
    shared_.barriers[kKeys].emptied[cursor.stage].arrive_as_warp();
  }

  SAMEBITS_DEVICE void apply_options_and_mask(TileScores& scores, const Pass& pass, int tile) const {
    const int first = tile * kKeyTile;
    for_each_score(scores, [&](float& score, int, int) { score *= p_.score_scale; });
    if (p_.score_cap != 0)
      for_each_score(scores, [&](float& score, int, int) { score = capped_score(score, p_.score_cap); });
    if (p_.alibi_slopes)
      for_each_score(scores, [&](float& score, int r, int key) {
        score = alibi_score(score, slope_[r], first + key - position_[r]);
      });
    if (pass.common.holds_tile(tile)) return;
    for_each_score(scores,
                   [&](float& score, int r, int key) { score = keys_[r].holds(first + key) ? score : -INFINITY; });
  }

  // A lane's first tile overwrites the accumulators, which saves clearing and rescaling them.
  SAMEBITS_DEVICE static void update_softmax(State& chain, const TileScores& scores, TileWeights& weights, bool first) {
    const float2 rescale = weigh_tile<T>(chain.max, scores, weights);
    if (!first)
      chain.for_each_accumulator(chain, [&](float& value, float, int r) { value *= r ? rescale.y : rescale.x; });
  }

  SAMEBITS_DEVICE void accumulate_values(State& chain, const TileWeights& weights, RingCursor cursor,
                                         bool first) const {
    const uint64_t values = wait_for_panel(kValues, cursor), ones = plain_operand(shared_address(shared_.ones));
    chain.pin();
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
      const bool add = step > 0 || !first;
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        wgmma_rows_by_columns<T>(chain.values[slab], weights[step],
                                 values + (slab * S::kSlabBytes + 16 * step * S::kSlabRowBytes) / 16, add);
      }
      wgmma_rows_by_rows<T>(chain.sums, weights[step], ones, add);
    }
    finish_products();
    chain.pin();
    shared_.barriers[kValues].emptied[cursor.stage].arrive_as_warp();
  }

  SAMEBITS_DEVICE bool store_output(const State& total) const {
    bool saw_nan = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row_of(r) >= shared_.pass.count) continue;
      const OutputRow<T> out = output_row<T>(p_, shared_.pass, row_of(r), total.max[r], total.sums[2 * r]);
#pragma unroll
      for (int i = 2 * r; i < 32 * S::kSlabs; i += 4) {
        const float even = total.values[i / 32][i % 32], odd = total.values[i / 32][i % 32 + 1];
        saw_nan |= isnan(even) | isnan(odd);
        out.store_pair(accumulator_column(i), even, odd);
      }
      if (lane_id() % 4 == 0) out.store_lse();
    }
    return saw_nan;
  }

  const AttentionParams& p_;
  PrefillShared<S>& shared_;
  const int group_;
  KeyRange keys_[2];
  int position_[2];
  float slope_[2];
};

}  // namespace samebits::cuda
