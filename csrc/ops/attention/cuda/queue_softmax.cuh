// The softmax of a consumer thread of the queue kernel. It holds part of two rows, which it shares with three
// neighbours, so scores and weights never leave the registers.
//
// While the tensor cores run, every other instruction takes twice its usual time. So the usual step does no more than
// it must, and all else is behind a branch.
#pragma once

#include "core/cuda/row_softmax.cuh"
#include "ops/attention/cuda/partials.cuh"
#include "ops/attention/cuda/queue_output.cuh"
#include "ops/attention/cuda/weights.cuh"

namespace samebits::cuda {

// TileWalk, with all that it needs in uniform registers.
class Steps {
 public:
  int tile, node;  // counted from the pass's first
  bool opens_run = true, masked;

  SAMEBITS_DEVICE Steps(const AttentionParams& p, const Pass& pass)
      : tile(uniform(pass.tiles.begin)),
        node(0),
        run_end_(p.launch.runs.start_of(tile) + p.launch.runs.length_at(tile)),
        plain_{uniform(ceil_div<unsigned>(pass.common.begin, kKeyTile)),
               uniform(lesser(pass.common.end / kKeyTile, pass.tree_tile))},
        tree_tile_(uniform(pass.tree_tile)),
        last_node_(uniform(pass.last_node - pass.first_node)) {
    masked = (tile < plain_.begin) | (tile >= plain_.end);
  }

  SAMEBITS_DEVICE bool for_one_node() const { return tile >= tree_tile_; }

  SAMEBITS_DEVICE void advance(const AttentionParams& p) {
    const bool next_node = for_one_node() & (node < last_node_);
    node = next_node ? node + 1 : 0;
    tile += !next_node;
    opens_run = tile == run_end_;
    run_end_ += opens_run ? p.launch.runs.length_at(tile) : 0;
    masked = (tile < plain_.begin) | (tile >= plain_.end);
  }

 private:
  int run_end_;
  TileSpan plain_;
  int tree_tile_, last_node_;
};

template <class S>
class QueueSoftmax {
  static constexpr int kValues = S::kGroupColumns / 2;

 public:
  // Accumulator i is of row i / 2 % 2 and of column accumulator_column(i).
  TileScores scores = {};
  TileWeights weights;
  float values[kValues] = {};

  SAMEBITS_DEVICE QueueSoftmax(const AttentionParams& p, Task& task, int row_group, int value_half)
      : p_(p),
        task_(task),
        pass_(task.item.pass),
        first_row_(row_group * kShortRowTile + uniform_warp_id() % 4 * 16),
        first_column_(S::kHalves > 1 ? uniform(value_half) * S::kGroupColumns : 0),
        folds_(uniform(task.item.folds)),
        scale_(ScoreScale::of<S::kFloat8>(p, pass_.kv_head)) {
    if (S::kFloat8) scale_.fused = uniform(scale_.fused);
  }

  // Whether the step's scores can be weighed as they are.
  SAMEBITS_DEVICE bool is_settled(const Steps& step) {
    find_tops();
    const bool moves = (tops_[0] > limits_[0]) | (tops_[1] > limits_[1]);
    return !__any_sync(kFullMask, moves) & is_plain(step) & !step.opens_run;
  }

  // The commonest reason why not: the step opens a run, and the last one is to be folded. Returns whether it was that.
  SAMEBITS_DEVICE bool settle_by_folding(const Steps& step) {
    if (!(is_plain(step) & step.opens_run & folds_)) return false;
    const float bases[2] = {raised_base(warp_max<1, 2>(tops_[0]), -INFINITY),
                            raised_base(warp_max<1, 2>(tops_[1]), -INFINITY)};
    fold_run<false>();
    set_bases(bases);
    return true;
  }

  // Applies the options and the mask, moves the bases, and rescales the values or puts away their run.
  SAMEBITS_DEVICE void settle(const Steps& step, bool first, const float* token_scales) {
    if (first | !is_plain(step)) {
      if (!scale_.fused) apply_options(step, token_scales);
      if (step.masked) mask(step);
      find_tops();
    }
    const float tops[2] = {warp_max<1, 2>(tops_[0]), warp_max<1, 2>(tops_[1])};
    float bases[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) bases[r] = raised_base(tops[r], step.opens_run ? -INFINITY : base_[r]);
    if (!step.opens_run) {
      if (__any_sync(kFullMask, (bases[0] != base_[0]) | (bases[1] != base_[1]))) rescale(bases);
    } else if (!first) {
      folds_ ? fold_run<false>() : (end_run(), store_partial());
    }
    set_bases(bases);
  }

  // Frees the scores for the next tile's.
  SAMEBITS_DEVICE void find_exponents() {
#pragma unroll
    for (int i = 0; i < 32; ++i) exponents_[i] = fused_exponent(weighers_[i / 2 % 2], scores[i], scales_[i / 2 % 2]);
    pin_registers(exponents_);
  }

  SAMEBITS_DEVICE void weigh() {
    pin_registers(exponents_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto weigh = [&](int i) { return exponents_[i] = exp2_approx(exponents_[i]); };
      const auto four = [&](int i) { return (weigh(i) + weigh(i + 4)) + (weigh(i + 1) + weigh(i + 5)); };
      sum_[r] += four(2 * r) + four(2 * r + 8) + four(2 * r + 16) + four(2 * r + 24);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = pack_pair<T>(exponents_[2 * i], exponents_[2 * i + 1]);
  }

  // `staging` is shared memory for the group's output.
  SAMEBITS_DEVICE void finish(uint32_t staging) {
    if (uniform(first_row_ >= pass_.unit.count)) return;
    folds_ ? fold_run<true>() : end_run();
    uniform(task_.item.cut) >= 0 ? store_partial() : store_output(staging);
  }

 private:
  using T = typename S::Element;

  SAMEBITS_DEVICE bool is_plain(const Steps& step) const { return scale_.fused & !step.masked; }
  SAMEBITS_DEVICE int row_of(int r) const { return first_row_ + warp_row(r); }
  SAMEBITS_DEVICE bool is_real(int r) const { return row_of(r) < pass_.unit.count; }
  SAMEBITS_DEVICE RowIndex index_of(int r) const {
    const Unit& unit = pass_.unit;
    const int folded = unit.first + lesser(row_of(r), unit.count - 1);
    return RowIndex::of_folded(p_, unit.sequence.batch, unit.sequence.first_row, pass_.kv_head, folded);
  }
  SAMEBITS_DEVICE int query_of(int r) const { return index_of(r).row - pass_.unit.sequence.first_row; }
  SAMEBITS_DEVICE int depth_of(int query) const {
    return pass_.unit.sequence.tree ? __popcll(task_.paths[query]) - 1 : query;
  }

  // Calls body(score, its key less the thread's first).
  template <class Body>
  SAMEBITS_DEVICE void for_each_of_row(int r, Body body) {
#pragma unroll
    for (int i = 0; i < 16; ++i) body(scores[i / 2 * 4 + 2 * r + i % 2], i / 2 * 8 + i % 2);
  }

  SAMEBITS_DEVICE void add_alibi(const Steps& step) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float slope = alibi_slope(p_, pass_.unit.sequence, index_of(r).head);
      const int first =
          step.tile * kKeyTile + accumulator_column(0) - pass_.unit.sequence.prefix() - depth_of(query_of(r));
      for_each_of_row(r, [&](float& score, int key) { score = alibi_score(score, slope, first + key); });
    }
  }

  SAMEBITS_DEVICE void mask(const Steps& step) {
    const int first = step.tile * kKeyTile + accumulator_column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = query_of(r), depth = depth_of(query);
      const KeyRange keys = visible_keys(p_, pass_.unit.sequence, depth, depth);
      const bool in_step = !step.for_one_node() || query == pass_.first_node + step.node;
      const int begin = keys.begin - first, end = in_step ? keys.end - first : 0;
      for_each_of_row(r, [&](float& score, int key) { score = (key >= begin) & (key < end) ? score : -INFINITY; });
    }
  }

  SAMEBITS_DEVICE void apply_options(const Steps& step, const float* token_scales) {
    if (S::kFloat8 && p_.cache.k.token_scales) {
      for_each_score(scores, [&](float& score, int, int key) { score *= scale_.scale * token_scales[key]; });
    } else {
      for_each_score(scores, [&](float& score, int, int) { score *= scale_.scale; });
    }
    if (p_.score_cap != 0)
      for_each_score(scores, [&](float& score, int, int) { score = capped_score(score, p_.score_cap); });
    if (p_.alibi_slopes) add_alibi(step);
  }

  // Of the thread's own scores.
  SAMEBITS_DEVICE void find_tops() {
    const auto four = [&](int i) {
      return fmaxf(fmaxf(scores[i], scores[i + 1]), fmaxf(scores[i + 4], scores[i + 5]));
    };
#pragma unroll
    for (int r = 0; r < 2; ++r)
      tops_[r] = fmaxf(fmaxf(four(2 * r), four(2 * r + 8)), fmaxf(four(2 * r + 16), four(2 * r + 24))) * scale_.rest();
  }

  SAMEBITS_DEVICE void set_bases(const float (&bases)[2]) {
    bool rounds[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      base_[r] = bases[r], weighers_[r] = Weigher::under(bases[r]);
      rounds[r] = rounds_scores(weighers_[r]);
      limits_[r] = rounds[r] ? -INFINITY : bases[r] + kBaseSlack, scales_[r] = rounds[r] ? 1 : scale_.rest();
    }
    if (!__any_sync(kFullMask, rounds[0] | rounds[1])) return;
    for_each_score(scores, [&](float& score, int r, int) { score *= rounds[r] ? scale_.rest() : 1; });
  }

  SAMEBITS_DEVICE void rescale(const float (&bases)[2]) {
    const float factors[2] = {Weigher::under(bases[0])(base_[0]), Weigher::under(bases[1])(base_[1])};
    sum_[0] *= factors[0], sum_[1] *= factors[1];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= factors[i / 2 % 2];
  }

  // After the last run, the total is left in `values`.
  template <bool kLast>
  SAMEBITS_DEVICE void fold_run() {
    const Fold folds[2] = {{ended_base_[0], base_[0]}, {ended_base_[1], base_[1]}};
#pragma unroll
    for (int r = 0; r < 2; ++r)
      ended_base_[r] = folds[r].max, ended_sum_[r] = folds[r](ended_sum_[r], quad_sum(sum_[r])), sum_[r] = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) (kLast ? values[i] : total_[i]) = folds[i / 2 % 2](total_[i], values[i]);
  }

  SAMEBITS_DEVICE void end_run() {
#pragma unroll
    for (int r = 0; r < 2; ++r) ended_base_[r] = base_[r], ended_sum_[r] = quad_sum(sum_[r]), sum_[r] = 0;
  }

  // Zero times a value is NaN unless the value is finite.
  SAMEBITS_DEVICE void report_nan() const {
    if (!uniform(task_.item.may_leak)) return;
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) zeros[i % 4] = fmaf(values[i], 0.0f, zeros[i % 4]);
    const bool saw_nan = (is_real(0) & isnan(zeros[0] + zeros[1])) | (is_real(1) & isnan(zeros[2] + zeros[3]));
    if (__any_sync(kFullMask, saw_nan) && lane_id() == 0) atomicOr(&task_.saw_nan, 1);
  }

  SAMEBITS_DEVICE void store_partial() {
    const Item& item = task_.item;
    const int first = item.first_partial_row + pass_.kv_head * item.head_rows + pass_.unit.first +
                      stored_partials_++ * pass_.unit.sequence.rows * p_.group;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* const row = QueueHead::pool_row(p_, first + row_of(r));
      if (!is_real(r)) continue;
#pragma unroll
      for (int i = 2 * r; i < kValues; i += 4)
        *reinterpret_cast<float2*>(row + first_column_ + accumulator_column(i)) = {values[i], values[i + 1]};
      if (first_column_ == 0) store_header(row + S::kValueDim, ended_base_[r], ended_sum_[r]);
    }
    report_nan();
  }

  SAMEBITS_DEVICE void store_output(uint32_t staging) const {
    using Layout = typename S::template Wide<kValues>;
    float sinks[2] = {-INFINITY, -INFINITY};
    if (p_.sinks) sinks[0] = sink_of<T>(p_, index_of(0).head), sinks[1] = sink_of<T>(p_, index_of(1).head);
    const float scale = S::kFloat8 ? p_.cache.v.head_scale(pass_.kv_head) : 1;
    const Normalizer<T> rows[2] = {{ended_base_[0], ended_sum_[0], sinks[0], scale},
                                   {ended_base_[1], ended_sum_[1], sinks[1], scale}};
    const auto pair = [&](int i) { return pack_pair<T>(rows[i / 2 % 2](values[i]), rows[i / 2 % 2](values[i + 1])); };
    const uint32_t target = staging + Layout::offset_of(first_row_ % kShortRowTile + lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < kValues; i += 8)
      store_matrices(Layout::moved(target, 0, i / 4), {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    report_nan();
    if (p_.lse && first_column_ == 0) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (is_real(r) && lane_id() % 4 == 0) *index_of(r).template in<float>(p_.lse) = rows[r].lse;
      }
    }
    __syncwarp();
    store_staged_rows<S>(p_, pass_, staging, first_row_, uniform(lesser(pass_.unit.count - first_row_, 16)),
                         first_column_);
  }

  const AttentionParams& p_;
  Task& task_;
  const Pass& pass_;
  const int first_row_, first_column_;  // of the warp
  const bool folds_;
  ScoreScale scale_;
  int stored_partials_ = 0;

  // Of the run. A thread's sums are one of the four partial sums.
  float base_[2] = {}, sum_[2] = {};
  // What follows from the bases, and the step's tops. A top above its limit needs settle().
  Weigher weighers_[2];
  float scales_[2], limits_[2], tops_[2] = {};
  TileScores exponents_;
  // Of the runs that have ended.
  float ended_base_[2] = {-INFINITY, -INFINITY}, ended_sum_[2] = {}, total_[kValues] = {};
};

}  // namespace samebits::cuda
