// The decode kernel's consumer warps: they take a pass's rows through its lanes, and store the result.
#pragma once

#include "ops/attention/cuda/decode_step.cuh"
#include "ops/attention/cuda/output.cuh"

namespace samebits::cuda {

template <class S>
class DecodeRows {
 public:
  SAMEBITS_DEVICE DecodeRows(const AttentionParams& p, DecodeShared<S>& shared) : p_(p), shared_(shared) {}

  // Returns whether this thread stored a NaN.
  SAMEBITS_DEVICE bool run(const Pass& pass, RingCursor& cursor, int stages) {
    TileWalk walk(pass);
    if (!walk.done(pass)) load_queries(pass);
    DecodeStep<S> step(p_, pass, shared_, cursor, stages);
    wait_for_copies<0>();
    S::sync_compute_warps();

    // The fold goes left to right, so only a block that starts at lane 0 may join its lanes before they are stored.
    const bool folds = pass.lane_begin == 0 && pass.lane_end > 1;
    FoldedLanes<S> folded;
    bool saw_nan = false;
    for (int lane = pass.lane_begin; lane < pass.lane_end; ++lane) {
      const bool last = lane + 1 == pass.lane_end;
      if (folds && walk.lane != lane && !last) continue;
      State chain = State::empty();
      for (; walk.lane == lane; walk.advance(pass)) step.run(chain, walk);
      if (folds) folded.fold_into(chain, shared_);
      if (folds && !last) continue;
      saw_nan |= shared_.pass.item.share.slot >= 0 ? store_partial(chain, lane) : store_output(chain);
    }
    return saw_nan;
  }

 private:
  using T = typename S::Element;
  using State = DecodeState<S>;

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE void load_queries(const Pass& pass) {
    constexpr int kThreadsPerRow = S::kComputeThreads / S::kRows, kPieces = S::kHeadDim * sizeof(T) / 16;
    const Sequence& sequence = pass.unit.sequence;
    const int row = threadIdx.x / kThreadsPerRow, folded = pass.unit.first + lesser(row, pass.unit.count - 1);
    const RowIndex index = RowIndex::of_folded(p_, sequence.batch, sequence.first_row, pass.kv_head, folded);
    const char* source = reinterpret_cast<const char*>(index.in<T>(p_.q));
    copy_pieces<T, ceil_div(kPieces, kThreadsPerRow)>(p_.aligned, [&](int i) {
      const int piece = i * kThreadsPerRow + threadIdx.x % kThreadsPerRow;
      return Piece{shared_address(shared_.q[row] + 16 * piece), source + 16 * piece,
                   piece < kPieces ? piece_bytes(p_.cache.k.width * sizeof(T), 16 * piece) : -1};
    });
    commit_copies();
    if (threadIdx.x % kThreadsPerRow != 0) return;
    const int query = index.row - sequence.first_row;
    const int depth = sequence.tree ? __popcll(shared_.paths[query]) - 1 : query;
    shared_.rows[row] = {visible_keys(p_, sequence, depth, depth), query, sequence.prefix() + depth};
    shared_.slopes[row] = alibi_slope(p_, sequence, index.head);
  }

  // Calls store(column, value) for the thread's values of one row, and returns whether any is NaN.
  template <class Store>
  SAMEBITS_DEVICE static bool store_values(const State& state, int f, int odd, Store store) {
    bool saw_nan = false;
#pragma unroll
    for (int c = 0; c < State::kValueFragments; ++c) {
      const float first = state.fragments[c][f][odd], second = state.fragments[c][f][odd + 2];
      const int panel_column = c / S::kPanelFragments * S::kPanelColumns;
      saw_nan |= isnan(first) | isnan(second);
      store(panel_column + Products<S>::column_of(c % S::kPanelFragments, 0), first);
      store(panel_column + Products<S>::column_of(c % S::kPanelFragments, 1), second);
    }
    return saw_nan;
  }

  SAMEBITS_DEVICE bool store_partial(const State& state, int lane) const {
    constexpr int kRowFloats = PartialPool::row_floats_for(S::kHeadDim);
    const PassRecord& pass = shared_.pass;
    const int count = pass.count;
    float* partials =
        p_.launch.pool.partial(pass.item.share.slot, pass.item.kv_head, lane, pass.first - pass.item.unit.first);
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      const bool real = S::row_of(f, odd) < count;
      const float max = State::from_keeper(state.max, f, odd);
      float* partial = partials + S::row_of(f, odd) * kRowFloats;
      saw_nan |= store_values(state, f, odd, [&](int column, float value) {
        if (real) partial[column] = value;
      });
      // Both halves of the header's sector: L2 would have to fetch the rest of one that is partly written.
      if (real && threadIdx.x < 8)
        reinterpret_cast<float4*>(partial + S::kHeadDim)[threadIdx.x / 4] = {max, state.sum(f, odd), 0, 0};
    });
    return saw_nan;
  }

  SAMEBITS_DEVICE bool store_output(const State& state) const {
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      const float max = State::from_keeper(state.max, f, odd);
      if (S::row_of(f, odd) >= shared_.pass.count) return;
      const OutputRow<T> out = output_row<T>(p_, shared_.pass, S::row_of(f, odd), max, state.sum(f, odd));
      saw_nan |= store_values(state, f, odd, [&](int column, float value) { out.store(column, value); });
      if (threadIdx.x < 4) out.store_lse();
    });
    return saw_nan;
  }

  const AttentionParams& p_;

  DecodeShared<S>& shared_;
};

}  // namespace samebits::cuda
