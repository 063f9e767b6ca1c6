// The decode kernel's consumer warps: they take a pass's rows through its runs, and store the result.
#pragma once

#include "ops/attention/cuda/decode_step.cuh"
#include "ops/attention/cuda/partials.cuh"

namespace samebits::cuda {

template <class S>
class DecodeRows {
 public:
  SAMEBITS_DEVICE DecodeRows(const AttentionParams& p, DecodeShared<S>& shared) : p_(p), shared_(shared) {}

  // Returns whether this thread stored a NaN. A `guessed` pass comes here before the previous kernel has ended.
  SAMEBITS_DEVICE bool run(const Pass& pass, RingCursor& cursor, int stages, bool guessed) {
    load_queries(pass, guessed);
    DecodeStep<S> step(p_, pass, shared_, cursor, stages);
    wait_for_copies<0>();
    S::sync_compute_warps();

    FoldedRuns<S> folded;
    WeightSums<S> sums;
    bool saw_nan = false;
    TileWalk walk(pass);
    for (int run = 0; !walk.done(pass); ++run) {
      State state = State::empty();
      sums.open_run();
      do {
        step.run(state, sums, walk);
        walk.advance(pass);
      } while (!walk.done(pass) && !walk.opens_run(p_, pass));

      const WorkItem& item = shared_.pass.item;
      const bool folds = item.share.part == 0 && (run > 0 || !walk.done(pass));
      sums.close_run(folds);
      if (folds) folded.fold_into(state, shared_);
      if (shared_.guessed_wrong || (folds && !walk.done(pass))) continue;
      saw_nan |= item.partials > 0 ? store_partial(state, sums, item.first_partial + (folds ? 0 : run))
                                   : store_output(state, sums);
    }
    return saw_nan;
  }

 private:
  using T = typename S::Element;
  using State = DecodeState<S>;

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE void load_queries(const Pass& pass, bool guessed) {
    constexpr int kThreadsPerRow = S::kComputeThreads / S::kRows, kPieces = S::kHeadDim * sizeof(T) / 16;
    const Sequence& sequence = pass.unit.sequence;
    const int row = threadIdx.x / kThreadsPerRow, folded = pass.unit.first + lesser(row, pass.unit.count - 1);
    const RowIndex index = RowIndex::of_folded(p_, sequence.batch, sequence.first_row, pass.kv_head, folded);
    const char* source = reinterpret_cast<const char*>(index.in<T>(p_.q));
    const int query = index.row - sequence.first_row;
    const int depth = sequence.tree ? __popcll(shared_.paths[query]) - 1 : query;
    const bool describes = threadIdx.x % kThreadsPerRow == 0;
    if (describes) shared_.rows[row] = {visible_keys(p_, sequence, depth, depth), query, sequence.prefix() + depth};
    // A guess rehearses the copy, which brings the queries into L2. Unaligned copies would leave them in L1 too.
#pragma unroll 1
    for (bool rehearsal = guessed && p_.aligned;; rehearsal = false) {
      if (guessed && !rehearsal) wait_for_earlier_kernels();
      copy_pieces<T, ceil_div(kPieces, kThreadsPerRow)>(p_.aligned, [&](int i) {
        const int piece = i * kThreadsPerRow + threadIdx.x % kThreadsPerRow;
        return Piece{shared_address(shared_.q[row] + 16 * piece), source + 16 * piece,
                     piece < kPieces ? piece_bytes(p_.cache.k.width * sizeof(T), 16 * piece) : -1};
      });
      commit_copies();
      if (!rehearsal) break;
      wait_for_copies<0>();
    }
    if (describes && p_.alibi_slopes) shared_.slopes[row] = alibi_slope(p_, sequence, index.head);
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

  // Through shared memory: stores of 32 bytes a row would take as long as a step.
  SAMEBITS_DEVICE bool store_partial(const State& state, const WeightSums<S>& sums, int index) const {
    constexpr int kRowFloats = partial_row_floats(S::kHeadDim), kPieces = S::kRows * kRowFloats / 4;
    S::sync_compute_warps();  // all have read the fold, which lies there too
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      saw_nan |= store_values(state, f, odd,
                              [&](int column, float value) { shared_.partial[S::row_of(f, odd)][column] = value; });
    });
    if (threadIdx.x / 4 < S::kRows) store_header(&shared_.partial[threadIdx.x / 4][S::kHeadDim], sums.base, sums.sum);
    const PassRecord& pass = shared_.pass;
    float4* const target =
        reinterpret_cast<float4*>(p_.launch.pool.partial(index, pass.item.kv_head, pass.first - pass.item.unit.first));
    const int pieces = pass.count * (kRowFloats / 4);
    S::sync_compute_warps();
#pragma unroll
    for (int first = 0; first < kPieces; first += S::kComputeThreads) {
      if (const int i = first + threadIdx.x; i < pieces)
        target[i] = reinterpret_cast<const float4*>(shared_.partial)[i];
    }
    return saw_nan;
  }

  SAMEBITS_DEVICE bool store_output(const State& state, const WeightSums<S>& sums) const {
    if (threadIdx.x % 4 == 0 && threadIdx.x / 4 < S::kRows) shared_.totals[threadIdx.x / 4] = {sums.base, sums.sum};
    S::sync_compute_warps();
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      if (S::row_of(f, odd) >= shared_.pass.count) return;
      const float2 total = shared_.totals[S::row_of(f, odd)];
      const OutputRow<T> out(p_, shared_.pass.row_index(p_, S::row_of(f, odd)), shared_.pass.item.kv_head, total.x,
                             total.y);
      saw_nan |= store_values(state, f, odd, [&](int column, float value) { out.store(column, value); });
      if (threadIdx.x < 4) out.store_lse();
    });
    return saw_nan;
  }

  const AttentionParams& p_;
  DecodeShared<S>& shared_;
};

}  // namespace samebits::cuda
