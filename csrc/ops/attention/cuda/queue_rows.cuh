// A consumer warp group of the queue kernel takes 64 rows through a task. Scores and weights never leave the registers.
//
// The steps overlap: while the tensor cores add one tile's weighted values, the threads run the next tile's softmax.
#pragma once

#include "ops/attention/cuda/partials.cuh"
#include "ops/attention/cuda/queue_state.cuh"

namespace samebits::cuda {

template <class S>
class QueueRows {
 public:
  SAMEBITS_DEVICE QueueRows(const AttentionParams& p, QueueShared<S>& shared, Task& task, int slot, int group,
                            RingCursor& cursor)
      : p_(p),
        shared_(shared),
        task_(task),
        pass_(task.pass),
        queries_(shared.queries(slot, group)),
        group_(group),
        cursor_(cursor) {}

  SAMEBITS_DEVICE void run() {
    const int count = uniform(pass_.unit.count);
    if (group_ * kShortRowTile >= count) return follow();
    paired_ = SB_PING && count > kShortRowTile;
    folds_ = uniform(task_.folds);
    score_scale_ = S::kFloat8 ? p_.score_scale * p_.cache.k.head_scale(pass_.kv_head) : p_.score_scale;
    fence_async_proxy();  // for the queries
#pragma unroll
    for (int i = 0; i < kHeldSteps; ++i)
      load_matrices(held_queries_[i],
                    queries_ + Keys::offset_of(warp_id() % 4 * 16 + lane_id() % 16, 2 * i + lane_id() / 16));
    if (paired_ && group_ == 1) arrive_at<2 * kWarpGroup>(1);

    Step step = wait_for_step(cursor_);
    start_scores(step, cursor_);
    pass_turn();
    wait_for_products<0>();
    weigh(step, cursor_);
    round_weights();
    RingCursor ahead = cursor_;
    Step coming = wait_for_step_after(step, ahead);
    while (!step.has(Step::kLast)) {
      start_scores(coming, ahead);
      start_values(step);
      pass_turn();
      wait_for_products<1>();
      step = coming;
      weigh(step, ahead);
      // The compiler moves the wait for the values up as far as the last branch, so this one keeps it after the
      // softmax. With one stage, it would make the keys and the values take turns at being widened.
      if (S::kStages == 1) finish_values();
      coming = wait_for_step_after(step, ahead);
      if (S::kStages > 1) finish_values();
      round_weights();
    }
    take_turn();
    start_values(step);
    if (group_ == 0) pass_turn();
    finish_values();

    RowHeaders headers{{run_.max[0], run_.max[1]}, {quad_sum(run_.sum[0]), quad_sum(run_.sum[1])}};
    if (folds_) total_.finish(p_, values_, headers, is_real(0));
    uniform(task_.cut) >= 0 ? store_partial(headers) : store_output(headers);
  }

 private:
  using T = typename S::Element;
  using Keys = typename S::template Wide<kKeys>;
  using Values = RowValues<S::kValueDim>;
  // Queries from shared memory would take as much of its bandwidth as the keys do.
  static constexpr int kHeldSteps = S::kValueDim == 64 ? 4 : SB_QREGS;

  SAMEBITS_DEVICE int row_of(int r) const { return warp_id() * 16 + warp_row(r); }
  SAMEBITS_DEVICE bool is_real(int r) const { return row_of(r) < pass_.unit.count; }
  SAMEBITS_DEVICE RowIndex index_of(int r) const {
    const Unit& unit = pass_.unit;
    const int folded = unit.first + lesser(row_of(r), unit.count - 1);
    return RowIndex::of_folded(p_, unit.sequence.batch, unit.sequence.first_row, pass_.kv_head, folded);
  }

  SAMEBITS_DEVICE void take_turn() const {
    if (paired_) sync_threads<2 * kWarpGroup>(1 + group_);
  }
  SAMEBITS_DEVICE void pass_turn() const {
    if (paired_) arrive_at<2 * kWarpGroup>(2 - group_);
  }

  SAMEBITS_DEVICE Step wait_for_step(RingCursor at) const {
    shared_.rings[kKeys].barriers.wait_until_filled(at);
    const Step step = shared_.rings[kKeys].steps[at.stage];
    return {step.tile, uniform(step.flags)};
  }
  SAMEBITS_DEVICE Step wait_for_step_after(Step step, RingCursor& at) const {
    at.advance(S::kStages);
    return step.has(Step::kLast) ? step : wait_for_step(at);
  }
  SAMEBITS_DEVICE void release(Side side, RingCursor at) const {
    __syncwarp();
    shared_.rings[side].barriers.emptied[at.stage].arrive_if(S::kFloat8 || lane_id() == 0);
  }

  // A group with no rows only frees the stages.
  SAMEBITS_DEVICE void follow() {
    for (bool more = true; more; cursor_.advance(S::kStages)) {
      more = !wait_for_step(cursor_).has(Step::kLast);
      release(kKeys, cursor_);
      shared_.rings[kValues].barriers.wait_until_filled(cursor_);
      release(kValues, cursor_);
    }
  }

  SAMEBITS_DEVICE void start_scores(Step step, RingCursor at) {
    if (step.has(Step::kByPieces)) fence_async_proxy();
    const uint64_t q = swizzled_operand(queries_), keys = swizzled_operand(shared_.template wide_tile<kKeys>(at.stage));
    take_turn();
    pin_registers(scores_);
    begin_products();
#pragma unroll
    for (int i = 0; i < S::kKeyDim / 16; ++i) {
      const int offset = i / 4 * Keys::kSlabBytes + i % 4 * 32;
      if (i < kHeldSteps) {
        wgmma_rows_by_rows<T>(scores_, held_queries_[i], moved_operand(keys, offset), i > 0);
      } else {
        wgmma_rows_by_rows<T>(scores_, moved_operand(q, offset), moved_operand(keys, offset), i > 0);
      }
    }
    commit_products();
  }

  SAMEBITS_DEVICE void scale_scores(RingCursor at) {
    if (S::kFloat8 && p_.cache.k.token_scales) {
      const float* scales = shared_.rings[kKeys].token_scales[at.stage];
      for_each_score(scores_, [&](float& score, int, int key) { score *= score_scale_ * scales[key]; });
      return release(kKeys, at);
    }
    release(kKeys, at);
    for_each_score(scores_, [&](float& score, int, int) { score *= score_scale_; });
  }

  SAMEBITS_DEVICE void apply_options_and_mask(Step step) {
    if (p_.score_cap != 0)
      for_each_score(scores_, [&](float& score, int, int) { score = capped_score(score, p_.score_cap); });
    if (!step.has(Step::kMasked) && !p_.alibi_slopes) return;
    const Sequence& sequence = pass_.unit.sequence;
    const int first = step.tile * kKeyTile + accumulator_column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowIndex index = index_of(r);
      const int query = index.row - sequence.first_row,
                depth = sequence.tree ? __popcll(task_.paths[query]) - 1 : query;
      const auto for_each_own = [&](auto body) {
#pragma unroll
        for (int i = 0; i < 16; ++i) body(scores_[i / 2 * 4 + 2 * r + i % 2], i / 2 * 8 + i % 2);
      };
      if (p_.alibi_slopes) {
        const float slope = alibi_slope(p_, sequence, index.head);
        for_each_own(
            [&](float& score, int key) { score = alibi_score(score, slope, first + key - sequence.prefix() - depth); });
      }
      const KeyRange keys = visible_keys(p_, sequence, depth, depth);
      const bool in_step = !step.has(Step::kOneNode) || query == step.node();
      const int begin = keys.begin - first, end = in_step ? keys.end - first : 0;
      for_each_own([&](float& score, int key) { score = (key >= begin) & (key < end) ? score : -INFINITY; });
    }
  }

  // Turns the scores into weights. The values are still being added to, so `before_` keeps what they will need.
  SAMEBITS_DEVICE void weigh(Step step, RingCursor at) {
    pin_registers(scores_);
    scale_scores(at);
    apply_options_and_mask(step);
    const bool opens = step.has(Step::kOpensRun);
    float tops[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto four = [&](int i) {
        return fmaxf(fmaxf(scores_[i], scores_[i + 1]), fmaxf(scores_[i + 4], scores_[i + 5]));
      };
      const float top = fmaxf(fmaxf(four(2 * r), four(2 * r + 8)), fmaxf(four(2 * r + 16), four(2 * r + 24)));
      tops[r] = fmaxf(warp_max<1, 2>(top), opens ? -INFINITY : run_.max[r]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Weigher weigher = Weigher::under(tops[r]);
      const float rescale = weigher(run_.max[r]);
      float sum;
#pragma unroll
      for (int i = 2 * r; i < 32; i += 8) {
        float &a = scores_[i], &b = scores_[i + 1], &c = scores_[i + 4], &d = scores_[i + 5];
        a = weigher(a), b = weigher(b), c = weigher(c), d = weigher(d);
        sum = i < 8 ? (a + c) + (b + d) : sum + ((a + c) + (b + d));
      }
      before_.max[r] = opens ? run_.max[r] : rescale, before_.sum[r] = run_.sum[r];
      run_.max[r] = tops[r], run_.sum[r] = opens ? sum : fmaf(run_.sum[r], rescale, sum);
    }
    pin_registers(scores_);
  }

  SAMEBITS_DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < 16; ++i) weights_[i / 4][i % 4] = pack_pair<T>(scores_[2 * i], scores_[2 * i + 1]);
  }

  // A run's first tile overwrites the accumulators, which saves clearing and rescaling them.
  SAMEBITS_DEVICE void start_values(Step step) {
    const bool opens = step.has(Step::kOpensRun);
    if (!opens) {
#pragma unroll
      for (int i = 0; i < Values::kCount; ++i) values_[i] *= before_.max[i / 2 % 2];
    } else if (!step.has(Step::kFirst)) {
      const RowHeaders ended{{before_.max[0], before_.max[1]}, {quad_sum(before_.sum[0]), quad_sum(before_.sum[1])}};
      folds_ ? total_.add(p_, values_, ended, is_real(0)) : store_partial(ended);
    }

    shared_.rings[kValues].barriers.wait_until_filled(cursor_);
    if (step.has(Step::kByPieces)) fence_async_proxy();
    const uint64_t tile = spread_operand(shared_.template wide_tile<kValues>(cursor_.stage), Keys::kSlabBytes);
    values_.pin();
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeyTile / 16; ++i) {
#pragma unroll
      for (int g = 0; g < Values::kGroups; ++g) {
        const int offset = 2 * g * Keys::kSlabBytes + 16 * i * Keys::kSlabRowBytes;
        wgmma_rows_by_columns<T>(values_.groups[g], weights_[i], moved_operand(tile, offset), i > 0 || !opens);
      }
    }
    commit_products();
  }

  SAMEBITS_DEVICE void finish_values() {
    wait_for_products<0>();
    values_.pin();
    release(kValues, cursor_);
    cursor_.advance(S::kStages);
  }

  SAMEBITS_DEVICE void report_nan(int r) {
    bool saw_nan = false;
#pragma unroll
    for (int i = 2 * r; i < Values::kCount; i += 4) saw_nan |= isnan(values_[i]) | isnan(values_[i + 1]);
    if (saw_nan && is_real(r)) atomicOr(&task_.saw_nan, 1);
  }

  SAMEBITS_DEVICE void store_partial(const RowHeaders& headers) {
    const int first_row = task_.first_partial_row + stored_partials_++ * task_.partial_rows + pass_.unit.first;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!is_real(r)) continue;
      float* const row = p_.launch.queue.pool_row(first_row + row_of(r));
#pragma unroll
      for (int i = 2 * r; i < Values::kCount; i += 4)
        *reinterpret_cast<float2*>(row + accumulator_column(i)) = {values_[i], values_[i + 1]};
      store_header(row + S::kValueDim, headers.max[r], headers.sum[r]);
      report_nan(r);
    }
    __syncwarp();
  }

  SAMEBITS_DEVICE void store_output(const RowHeaders& headers) {
    if (uniform(warp_id() * 16 >= pass_.unit.count)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const OutputRow<T> out(p_, index_of(r), pass_.kv_head, headers.max[r], headers.sum[r]);
      const bool real = is_real(r);
#pragma unroll
      for (int column = 0; column < S::kValueDim; column += 32)
        out.store_fragments(column, &values_[column / 2 + 2 * r],
                            real && column + lane_id() % 4 * 8 < p_.cache.v.width);
      if (real && lane_id() % 4 == 0) out.store_lse();
      report_nan(r);
    }
  }

  const AttentionParams& p_;
  QueueShared<S>& shared_;
  Task& task_;
  const Pass& pass_;
  const uint32_t queries_;
  const int group_;
  RingCursor& cursor_;  // at the step whose values come next
  bool paired_, folds_;
  float score_scale_;
  int stored_partials_ = 0;

  uint32_t held_queries_[greater(kHeldSteps, 1)][4];
  TileScores scores_ = {};
  TileWeights weights_;
  Values values_ = {};
  RowHeaders run_ = {};  // a thread's sums are one of the four partial sums
  RowHeaders before_;    // of the run that the last weighed step ended; or, as `max`, the factor that it rescales by
  RunningTotal<S::kValueDim> total_;
};

}  // namespace samebits::cuda
