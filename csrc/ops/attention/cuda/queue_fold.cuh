// The end of the queue kernel: each consumer warp folds its share of the rows that were cut into parts.
#pragma once

#include "ops/attention/cuda/partials.cuh"
#include "ops/attention/cuda/queue_shape.cuh"

namespace samebits::cuda {

// By a spare warp, at the start.
template <class S>
SAMEBITS_DEVICE void load_cuts(const AttentionParams& p, QueueShared<S>& shared) {
  const QueueHead& head = QueueHead::of(p);
  const QueueHead::Counts counts = head.counts;
  if (lane_id() == 0) shared.counts = counts;
#pragma unroll
  for (int first = 0; first < WorkQueue::kMaxCutSequences; first += kWarp) {
    if (first + lane_id() < counts.cuts) shared.cuts[first + lane_id()] = head.cuts[first + lane_id()];
  }
  shared.cuts_loaded.arrive_as_warp();
}

template <class S, int kRows>
SAMEBITS_DEVICE void fold_rows(const AttentionParams& p, const CutSequence& cut, int index, int fold, int half) {
  const unsigned rows = cut.rows, per_head = ceil_div<unsigned>(rows, kRows), kv_head = fold / per_head;
  const unsigned row = fold % per_head * kRows + lane_id() / (kWarp / kRows), partials = uniform(cut.partials);
  const float* first = QueueHead::pool_row(p, cut.first_pool_row + kv_head * partials * rows + lesser(row, rows - 1));
  const RowIndex out = RowIndex::of_folded(p, cut.batch, cut.first_row, kv_head, row);
  // Every item has been taken by a block that is running, so this ends even if not all blocks have started.
  wait_as_warp_for(&QueueHead::of(p).finished_items[index], cut.items);
  const FoldedRows<kRows, S::kGroupColumns> total(first, rows * partial_row_floats(S::kValueDim), partials,
                                                  S::kValueDim, half * S::kGroupColumns);
  if (row < rows) total.template store<typename S::Element>(p, out, kv_head);
}

template <class S>
SAMEBITS_DEVICE void fold_cut_rows(const AttentionParams& p, const QueueShared<S>& shared) {
  shared.cuts_loaded.wait(0);
  const int shares = uniform(shared.counts.folds) * S::kHalves, cuts = uniform(shared.counts.cuts);
#pragma unroll 1
  for (int share = uniform_warp_id() * gridDim.x + blockIdx.x; share < shares; share += gridDim.x * kConsumerWarps) {
    const int fold = share / S::kHalves, half = share % S::kHalves;
    const int index = cut_with_fold(shared.cuts, cuts, fold);
    const CutSequence& cut = shared.cuts[index];
    uniform(CutSequence::fold_rows(cut.rows, cut.partials)) == 1
        ? fold_rows<S, 1>(p, cut, index, fold - cut.first_fold, half)
        : fold_rows<S, 4>(p, cut, index, fold - cut.first_fold, half);
  }
}

}  // namespace samebits::cuda
