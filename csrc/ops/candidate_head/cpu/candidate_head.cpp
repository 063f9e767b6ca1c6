// candidate_head. A task owns a range of slabs of `up` and keeps each row's survivors in the workspace; then a task
// owns a row.
//
// All three stages have the order of sums of matrix.h, with the dot products of products.h. An int8 row's scale comes
// last.
#include "ops/candidate_head/params.h"

#include <algorithm>
#include <functional>

#include "core/cpu/matrix.h"
#include "core/cpu/parallel.h"
#include "core/cpu/simd/math.h"

namespace samebits::cpu {
namespace {

static_assert(kCpuHeadSlice == kSlice && kLastBucket <= kRowBlock);

template <class T>
void project(const CandidateHeadParams& p, Span outputs) {
  MatrixProduct<T> product(p.rows, p.hidden_size, [&](int row) { return p.hidden.row<T>(row); });
  const auto write = [&](int first, int count, const PanelRow* sums) {
    for (int row = 0; row < p.rows; ++row) {
      for (int i = 0; i < count; i += kVec)
        store_first(p.projected.row<T>(row) + first + i, load(sums[row] + i), count - i);
    }
  };
  product.run(p.dtype, outputs, [&](int output) { return p.down.row<T>(output); }, write);
}

// A group's 16 values are rounded to T once, and its codes look them up.
template <class T>
void widen_int4(float* target, const uint8_t* codes, const T* scales, int width) {
  for (int first = 0; first < width; first += kInt4Group, scales += 2) {
    T rounded[kVec];
    store(rounded, fma(lane_numbers(), splat(widen(scales[0])), splat(widen(scales[1]))));
    float table[kVec];
    spill(table, load(rounded));
    SAMEBITS_UNROLL for (int i = 0; i < kInt4Group; i += kRegLanes) {
      if (first + i < width) spill(target + first + i, look_up(table, codes + first / 2 + i / 2));
    }
  }
}

// Widens a few rows at a time, which stay in L1.
template <class T>
void multiply_int4(const CandidateHeadParams& p, MatrixProduct<T>& product, PanelRow* dots, Span ids, Span slice) {
  constexpr int kAtOnce = 4, kLead = 16;
  alignas(64) WideRow widened[kAtOnce];
  const void* rows[kPanel];
  for (int i = 0; i < kPanel; ++i) rows[i] = widened[i % kAtOnce];
  for (int first = 0; first < ids.size(); first += kAtOnce) {
    const Span span{first, lesser(first + kAtOnce, ids.size())};
    for (int i = span.begin; i < span.end; ++i) {
      const int id = ids.begin + i;
      const uint8_t* upcoming = p.up.row<uint8_t>(lesser(id + kLead, p.vocab - 1));
      for (int column = slice.begin; column < slice.end; column += 128) __builtin_prefetch(upcoming + column / 2);
      widen_int4(widened[i % kAtOnce], p.up.row<uint8_t>(id) + slice.begin / 2,
                 p.up_scale.row<T>(id) + slice.begin / kInt4Group * 2, slice.size());
    }
    product.multiply(dots, {DType::kFloat32, rows, span, rows}, slice);
  }
}

// Calls consume(first id, count, scores) for each panel of `ids`.
template <class T, class Consume>
void score_tokens(const CandidateHeadParams& p, Span ids, Consume consume) {
  MatrixProduct<T> product(p.rows, p.rank, [&](int row) { return p.projected.row<T>(row); });
  if (p.format == UpFormat::kPlain) {
    product.run(p.dtype, ids, [&](int id) { return p.up.row<T>(id); }, consume);
  } else if (p.format == UpFormat::kInt8) {
    product.run(DType::kInt8, ids, [&](int id) { return p.up.row<int8_t>(id); }, consume);
  } else {
    product.run_steps(ids, consume, [&](PanelRow* dots, int first, Span slice) {
      multiply_int4<T>(p, product, dots, {first, lesser(first + kPanel, ids.end)}, slice);
    });
  }
}

// Moves the best `kept` keys to the front, and returns the least of them.
CandidateKey keep_best(CandidateKey* keys, int count, int kept) {
  std::nth_element(keys, keys + kept - 1, keys + count, std::greater<>());
  return keys[kept - 1];
}

// One row's best tokens so far.
class Survivors {
 public:
  Survivors() = default;
  // A short list is pruned often, which raises the floor early.
  Survivors(CandidateKey* list, int room, int kept) : list_(list), limit_(lesser(room, 2 * kept + kVec)), kept_(kept) {}

  int count() const { return count_; }

  void offer(const Vec& scores, int first_id, int count) {
    if (sum(if_less(scores, splat(least_), splat(0), splat(1))) == 0) return;  // nearly always
    float lanes[kVec];
    spill(lanes, scores);
    for (int i = 0; i < count; ++i) {
      if (!(lanes[i] < least_)) offer(candidate_key(lanes[i], first_id + i));
    }
  }

 private:
  void offer(CandidateKey key) {
    if (key < floor_) return;
    if (count_ == limit_) {
      floor_ = keep_best(list_, count_, kept_);
      least_ = score_of(floor_);
      count_ = kept_;
    }
    list_[count_++] = key;
  }

  CandidateKey* list_;
  int limit_, kept_, count_ = 0;
  CandidateKey floor_ = kNoCandidate;
  float least_ = -INFINITY;  // the floor's score
};

// A row's lists for consecutive slabs lie end to end, and serve as one.
template <class T>
void shortlist_slabs(const CandidateHeadParams& p, Span blocks) {
  Survivors survivors[kLastBucket];
  for (int row = 0; row < p.rows; ++row) {
    survivors[row] = {p.list(row, blocks.begin), blocks.size() * p.launch.capacity, p.candidates};
  }
  const Span ids{blocks.begin * p.launch.slab, lesser(blocks.end * p.launch.slab, p.vocab)};
  score_tokens<T>(p, ids, [&](int first, int count, const PanelRow* scores) {
    alignas(64) PanelRow scales;
    std::fill_n(scales, kPanel, 1.0f);
    for (int i = 0; p.format == UpFormat::kInt8 && i < count; ++i) scales[i] = widen(*p.up_scale.row<T>(first + i));
    for (int row = 0; row < p.rows; ++row) {
      for (int i = 0; i < count; i += kVec) {
        survivors[row].offer(load(scores[row] + i) * load(scales + i), first + i, lesser(count - i, kVec));
      }
    }
  });
  for (int row = 0; row < p.rows; ++row) {
    for (int block = blocks.begin; block < blocks.end; ++block) p.header(row, block).count = 0;
    p.header(row, blocks.begin).count = survivors[row].count();
  }
}

// Joins the row's lists where they lie, and leaves the shortlist at the front.
CandidateKey* merge_lists(const CandidateHeadParams& p, int row) {
  CandidateKey* keys = p.list(row, 0);
  int count = 0;
  for (int block = 0; block < p.launch.blocks; ++block) {
    std::memmove(keys + count, p.list(row, block), p.header(row, block).count * sizeof *keys);
    count += p.header(row, block).count;
  }
  keep_best(keys, count, p.candidates);
  return keys;
}

template <class T>
void rescore(const CandidateHeadParams& p, int row, CandidateKey* keys) {
  MatrixProduct<T> product(1, p.hidden_size, [&](int) { return p.hidden.row<T>(row); });
  const auto rekey = [&](int first, int count, const PanelRow* logits) {
    for (int i = 0; i < count; ++i) keys[first + i] = logit_key(logits[0][i], id_of(keys[first + i]));
  };
  product.run(p.dtype, {0, p.candidates}, [&](int i) { return p.lm_head.row<T>(id_of(keys[i])); }, rekey);
}

void write_sorted(const CandidateHeadParams& p, int row, CandidateKey* keys) {
  std::sort(keys, keys + p.candidates, std::greater<>());
  const float best = score_of(keys[0]);
  double total = 0;
  for (int i = 0; i < p.candidates && !std::isnan(score_of(keys[i])); ++i) {
    total += exp2((score_of(keys[i]) - best) * kLog2e);
  }
  const float log_total = total > 0 ? log2(static_cast<float>(total)) * kLn2 : 0;
  for (int i = 0; i < p.candidates; ++i) {
    const float logit = score_of(keys[i]);
    p.ids.row<int32_t>(row)[i] = id_of(keys[i]);
    p.log_probs.row<float>(row)[i] = std::isnan(logit) ? -INFINITY : logit - best - log_total;
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const CandidateHeadParams& p) {
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    const double row_work = p.rows + kElementWork;
    if (p.down.data) {
      parallel_ranges(backend.context, p.rank, kVec, row_work * p.hidden_size,
                      [&](Span outputs) { project<T>(p, outputs); });
    }
    parallel_ranges(backend.context, p.launch.blocks, 1, row_work * p.launch.slab * p.rank,
                    [&](Span blocks) { shortlist_slabs<T>(p, blocks); });
    parallel_for(backend.context, p.rows, kElementWork * p.candidates * p.hidden_size, [&](int64_t index) {
      const int row = static_cast<int>(index);
      CandidateKey* keys = merge_lists(p, row);
      rescore<T>(p, row, keys);
      write_sorted(p, row, keys);
    });
  });
}

template void launch(Backend<kIsa>, const CandidateHeadParams&);

}  // namespace samebits::cpu
