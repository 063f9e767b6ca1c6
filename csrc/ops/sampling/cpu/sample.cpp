// sample, log_probs and top_tokens. A thread owns whole rows. ops/sampling/params.h has the steps; these are the
// sweeps.
#include "ops/sampling/params.h"

#include "core/cpu/parallel.h"
#include "core/cpu/simd/math.h"

namespace samebits::cpu {
namespace {

template <class T>
class RowSweeps {
 public:
  RowSweeps(const LogitRows& in, int64_t row)
      : logits_(in.logits.row<T>(row)), ids_(in.token_ids.of(row)), ranking_(in.ranking), width_(in.width) {}

  float logit(int64_t column) const { return widen(logits_[column]); }

  Survey survey() const {
    Survey survey{};
    float least = -INFINITY;
    sweep(least, [&](float logit, int id) {
      survey.add(logit, id);
      if (survey.seen & Survey::kFinite) least = score_of(survey.best);
    });
    return survey;
  }

  Rank bound(int) const { return 0; }

  Digit find_digit(const Digits& digits, int wanted) const {
    int counts[Digits::kMost] = {};
    sweep(ranking_.least_logit(digits.floor), [&](float logit, int id) {
      const uint64_t digit = digits.of(ranking_.rank(logit, id));
      if (digit < static_cast<uint64_t>(digits.count)) ++counts[digit];
    });
    int value = Digits::kMost - 1, above = 0;
    while (value > 0 && above + counts[value] < wanted) above += counts[value--];
    return {value, above, counts[value]};
  }

  uint64_t mass(const Scale& scale, Rank floor) const {
    const float least = ranking_.least_logit(floor);
    uint64_t total = 0;
    sweep_vecs(least, [&](const Vec& values, int first, int count) {
      float logits[kVec], weights[kVec];
      spill(logits, values);
      spill(weights, exp2((values - splat(scale.max)) * splat(scale.factor) * splat(kLog2e)) * splat(kWeightOfOne));
      for (int i = 0; i < count; ++i) {
        const auto add = [&](float logit, int id) {
          if (floor == 0 || ranking_.rank(logit, id) >= floor) total += static_cast<int64_t>(weights[i]);
        };
        ids_.visit(logits[i], first + i, least, add);
      }
    });
    return total;
  }

  Winner race(const Race& race, Rank floor) const {
    Winner winner = race.favourite;
    sweep(ranking_.least_logit(floor), [&](float logit, int id) { race.enter(winner, logit, id, floor); });
    return winner;
  }

  Rank best_below(Rank ceiling, Rank floor) const {
    Rank best = 0;
    sweep(ranking_.least_logit(floor), [&](float logit, int id) {
      if (const Rank rank = ranking_.rank(logit, id); rank < ceiling) best = greater(best, rank);
    });
    return best;
  }

 private:
  // Passes over 16 logits at once when all are below `least`, which the body may raise.
  template <class Body>
  void sweep_vecs(const float& least, Body body) const {
    for (int first = 0; first < width_; first += kVec) {
      const int count = lesser(width_ - first, kVec);
      const Vec values = load_first(logits_ + first, count);
      if (sum(if_less(values, splat(least), splat(0), splat(1))) != 0) body(values, first, count);
    }
  }

  template <class Body>
  void sweep(const float& least, Body body) const {
    sweep_vecs(least, [&](const Vec& values, int first, int count) {
      float logits[kVec];
      spill(logits, values);
      for (int i = 0; i < count; ++i) ids_.visit(logits[i], first + i, least, body);
    });
  }

  const T* logits_;
  ColumnIds ids_;
  Ranking ranking_;
  int width_;
};

// Calls body(row, its sweeps).
template <class Body>
void for_each_row(const Context& context, const LogitRows& in, Body body) {
  with_element(in.dtype, [&](auto element) {
    parallel_for(context, in.rows, 4 * kElementWork * in.width,
                 [&](int64_t row) { body(row, RowSweeps<decltype(element)>(in, row)); });
  });
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const SampleParams& p) {
  for_each_row(backend.context, p.in,
               [&](int64_t row, const auto& sweeps) { *p.out.row<int32_t>(row) = p.token(row, sweeps); });
}

template <Isa isa>
void launch(Backend<isa> backend, const LogProbsParams& p) {
  for_each_row(backend.context, p.in, [&](int64_t row, const auto& sweeps) {
    p.store(row, p.normalizer(row, sweeps), 0, 1, [&](int64_t id) { return sweeps.logit(id); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const TopTokensParams& p) {
  for_each_row(backend.context, p.in, [&](int64_t row, const auto& sweeps) { p.list(row, sweeps, true); });
}

template void launch(Backend<kIsa>, const TopTokensParams&);
template void launch(Backend<kIsa>, const SampleParams&);
template void launch(Backend<kIsa>, const LogProbsParams&);

}  // namespace samebits::cpu
