// A consumer warp group of the queue kernel takes 64 rows through a task.
//
// The tensor cores score the next tile while the threads weigh this one, and then add its weighted values while the
// threads look for the next one's largest scores. The other group's work fills the gaps.
#pragma once

#include "ops/attention/cuda/queue_softmax.cuh"
#include "ops/attention/cuda/tile_loader.cuh"

namespace samebits::cuda {

// Where a consumer stands in the two rings.
struct RingCursors {
  RingCursor keys, values;
};

// The two groups take turns at their exponentials, which would otherwise come at the same time. The first turn is 0's.
SAMEBITS_DEVICE void take_turn(int group) { sync_threads<2 * kWarpGroup>(1 + group); }
SAMEBITS_DEVICE void pass_turn(int group) { arrive_at<2 * kWarpGroup>(2 - group); }

template <class S>
class QueueRows {
 public:
  SAMEBITS_DEVICE QueueRows(const AttentionParams& p, const CacheMaps& maps, QueueShared<S>& shared, Task& task,
                            int slot, int group, RingCursors& at)
      : p_(p),
        shared_(shared),
        pass_(task.item.pass),
        at_(at),
        group_(group),
        value_panels_(task.value_panels<S>()),
        row_group_(value_panels_ > 1 ? 0 : group),
        queries_(shared.queries(slot, row_group_)),
        all_by_pieces_(!S::kFloat8 && !uniform(takes_boxes(p, maps, pass_.unit.sequence))),
        softmax_(p, task, row_group_, value_panels_ > 1 ? group : task.item.value_half) {}

  SAMEBITS_DEVICE void run() {
    const int count = uniform(pass_.unit.count);
    int steps = uniform(pass_.steps());
    if (row_group_ * kShortRowTile >= count) return follow(steps);
    paired_ = count > kShortRowTile || value_panels_ > 1;
    fence_async_proxy();  // for the queries
#pragma unroll
    for (int i = 0; i < kHeldSteps; ++i)
      load_matrices(held_queries_[i],
                    queries_ + Keys::offset_of(warp_id() % 4 * 16 + lane_id() % 16, 2 * i + lane_id() / 16));

    Steps step(p_, pass_);
    wait_for_keys();
    fence_pieces(step.masked);
    start_scores();
    finish_scores<0>();
    for (bool first = true;; first = false) {
      softmax_.settle(step, first, shared_.wide[kKeys].token_scales[S::kFloat8 ? at_.keys.stage : 0]);
      if (reads_key_scales()) release<kKeys>(at_.keys);
      // The usual steps have a loop of their own, since a jump over the other code would miss the instruction cache.
      bool usual = true;
      for (; usual & (steps > 1); --steps) usual = run_step(step) || softmax_.settle_by_folding(step);
      if (usual) break;
    }
    softmax_.find_exponents();
    softmax_.weigh();
    const int values = wait_for_values();
    fence_pieces(step.masked);
    start_values(values, step.opens_run);
    finish_values();
    // The queries are done with, and with shared rows the second group's were never used.
    softmax_.finish(value_panels_ > 1 ? queries_ + Keys::kBytes + group_ * (Keys::kBytes / 2) : queries_);
  }

 private:
  using T = typename S::Element;
  using Keys = typename S::template Wide<kKeys>;
  // Queries stay in registers where there is room: from shared memory they take as much of its bandwidth as the keys.
  static constexpr int kHeldSteps = S::kKeyDim == 64 ? 4 : 0;

  // Takes a settled step through, and scores the next. Returns whether that one is settled too.
  SAMEBITS_DEVICE bool run_step(Steps& step) {
    const Steps previous = step;
    step.advance(p_);
    softmax_.find_exponents();
    wait_for_keys();
    fence_pieces(step.masked);
    if (paired_) take_turn(group_);
    start_scores();
    // This wait also keeps the compiler from spreading the products out among the exponentials.
    const int values = wait_for_values();
    fence_pieces(previous.masked);
    softmax_.weigh();
#pragma unroll
    for (auto& words : softmax_.weights) pin_registers(words);
    if (paired_) pass_turn(group_);
    start_values(values, previous.opens_run);
    finish_scores<1>();
    const bool settled = softmax_.is_settled(step);
    finish_values();
    return settled;
  }

  SAMEBITS_DEVICE void wait_for_keys() const { shared_.wide[kKeys].barriers.wait_until_filled(at_.keys); }
  // Returns the stage of the group's own panel.
  SAMEBITS_DEVICE int wait_for_values() const {
    RingCursor at = at_.values;
    shared_.wide[kValues].barriers.wait_until_filled(at);
    if (S::kHalves == 1 || value_panels_ == 1) return at.stage;
    at.advance(S::wide_stages(kValues));
    shared_.wide[kValues].barriers.wait_until_filled(at);
    return group_ == 0 ? at_.values.stage : at.stage;
  }
  template <int kSide>
  SAMEBITS_DEVICE void release(RingCursor& at) const {
    __syncwarp();
    shared_.wide[kSide].barriers.emptied[at.stage].arrive_if(S::kFloat8 || lane_id() == 0);
    at.advance(S::wide_stages(kSide));
  }
  // A tile that came in pieces was not written through the tensor cores' proxy.
  SAMEBITS_DEVICE void fence_pieces(bool masked) const {
    if (!S::kFloat8 && __builtin_expect(masked | all_by_pieces_, false)) fence_async_proxy();
  }

  // A group with no rows only frees the stages.
  SAMEBITS_DEVICE void follow(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      wait_for_keys();
      release<kKeys>(at_.keys);
      wait_for_values();
      release<kValues>(at_.values);
    }
  }

  SAMEBITS_DEVICE void start_scores() {
    // The stage adds nothing. It keeps the compiler from holding a descriptor for each product across the loop.
    const uint64_t q = swizzled_operand(S::kKeyDim > 128 ? queries_ + (at_.keys.stage >> 4 << 10) : queries_),
                   keys = swizzled_operand(shared_.template wide_panel<kKeys>(at_.keys.stage));
    pin_registers(softmax_.scores);
    begin_products();
#pragma unroll
    for (int i = 0; i < S::kKeyDim / 16; ++i) {
      const int offset = i / 4 * Keys::kSlabBytes + i % 4 * 32;
      if (i < kHeldSteps) {
        wgmma_rows_by_rows<T>(softmax_.scores, held_queries_[i], moved_operand(keys, offset), i > 0);
      } else {
        wgmma_rows_by_rows<T>(softmax_.scores, moved_operand(q, offset), moved_operand(keys, offset), i > 0);
      }
    }
    commit_products();
  }

  SAMEBITS_DEVICE bool reads_key_scales() const { return S::kFloat8 && p_.cache.k.token_scales; }

  template <int kPending>
  SAMEBITS_DEVICE void finish_scores() {
    wait_for_products<kPending>();
    pin_registers(softmax_.scores);
    if (!reads_key_scales()) release<kKeys>(at_.keys);
  }

  // A run's first tile overwrites the accumulators, which saves clearing them.
  SAMEBITS_DEVICE void start_values(int stage, bool opens_run) {
    const uint64_t panel = spread_operand(shared_.template wide_panel<kValues>(stage), Keys::kSlabBytes);
    pin_registers(softmax_.values);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeyTile / 16; ++i) {
      wgmma_rows_by_columns<T>(softmax_.values, softmax_.weights[i], moved_operand(panel, 16 * i * Keys::kSlabRowBytes),
                               i > 0 || !opens_run);
    }
    commit_products();
  }

  SAMEBITS_DEVICE void finish_values() {
    wait_for_products<0>();
    pin_registers(softmax_.values);
    release<kValues>(at_.values);
    if (S::kHalves > 1 && value_panels_ > 1) release<kValues>(at_.values);
  }

  const AttentionParams& p_;
  QueueShared<S>& shared_;
  const Pass& pass_;
  RingCursors& at_;
  const int group_, value_panels_, row_group_;
  const uint32_t queries_;
  const bool all_by_pieces_;
  bool paired_;
  uint32_t held_queries_[greater(kHeldSteps, 1)][4];
  QueueSoftmax<S> softmax_;
};

}  // namespace samebits::cuda
