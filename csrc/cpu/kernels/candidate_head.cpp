// candidate_head. A task owns a slab of `up` and keeps each row's survivors in the workspace; then a task owns a row.
//
// All three stages have the order of sums of matrix.h. An int8 row's scale comes last.
#include "params/candidate_head.h"

#include <algorithm>
#include <functional>

#include "cpu/kernels/matrix.h"
#include "cpu/parallel.h"
#include "cpu/simd/math.h"

namespace samebits::cpu {
namespace {

constexpr float kLog2e = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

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
  product.template run<T>(outputs, [&](int output) { return p.down.row<T>(output); }, write);
}

// A group's 16 values are rounded to T once, and its codes look them up.
template <class T>
void widen_int4(float* target, const uint8_t* codes, const T* scales, int width) {
  alignas(64) float tables[kSlice / kInt4Group][kVec];
  for (int group = 0; group * kInt4Group < width; ++group) {
    T rounded[kVec];
    store(rounded, fma(lane_numbers(), splat(widen(scales[2 * group])), splat(widen(scales[2 * group + 1]))));
    spill(tables[group], load(rounded));
  }
  for (int i = 0; i < width; i += kRegLanes) spill(target + i, look_up(tables[i / kInt4Group], codes + i / 2));
}

// Widens a few rows at a time, which stay in L1.
template <class T>
void multiply_int4(const CandidateHeadParams& p, PanelRow* dots, const WideRow* x, Span ids, Span slice) {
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
    dot_products<float>(dots, x, p.rows, {rows, span, rows}, {0, slice.size()});
  }
}

// Calls consume(first id, count, scores) for each panel of `ids`.
template <class T, class Consume>
void score_tokens(const CandidateHeadParams& p, Span ids, Consume consume) {
  MatrixProduct<T> product(p.rows, p.rank, [&](int row) { return p.projected.row<T>(row); });
  if (p.format == UpFormat::kPlain) {
    product.template run<T>(ids, [&](int id) { return p.up.row<T>(id); }, consume);
  } else if (p.format == UpFormat::kInt8) {
    product.template run<int8_t>(ids, [&](int id) { return p.up.row<int8_t>(id); }, consume);
  } else {
    product.run_steps(ids, consume, [&](PanelRow* dots, int first, Span slice) {
      multiply_int4<T>(p, dots, product.inputs(), {first, lesser(first + kPanel, ids.end)}, slice);
    });
  }
}

// Moves the best `kept` keys to the front, and returns the least of them.
CandidateKey keep_best(CandidateKey* keys, int count, int kept) {
  std::nth_element(keys, keys + kept - 1, keys + count, std::greater<>());
  return keys[kept - 1];
}

// One row's best tokens so far, of one slab.
struct Survivors {
  CandidateKey floor = kNoCandidate;
  int count = 0;

  // Whether none of the scores can be kept, as is nearly always so.
  bool rules_out(const Vec& scores) const {
    return sum(if_less(scores, splat(score_of(floor)), splat(0), splat(1))) == 0;
  }
  void offer(const CandidateHeadParams& p, CandidateKey* list, CandidateKey key) {
    if (key < floor) return;
    if (count == p.launch.capacity) {
      floor = keep_best(list, count, p.candidates);
      count = p.candidates;
    }
    list[count++] = key;
  }
};

template <class T>
void shortlist_slab(const CandidateHeadParams& p, int block) {
  const int begin = block * p.launch.slab;
  Survivors survivors[kLastBucket];
  score_tokens<T>(p, {begin, lesser(begin + p.launch.slab, p.vocab)}, [&](int first, int count, PanelRow* scores) {
    alignas(64) PanelRow scales = {};
    for (int i = 0; i < count; ++i) scales[i] = p.format == UpFormat::kInt8 ? widen(*p.up_scale.row<T>(first + i)) : 1;
    for (int row = 0; row < p.rows; ++row) {
      for (int run = 0; run < count; run += kVec) {
        if (survivors[row].rules_out(load(scores[row] + run) * load(scales + run))) continue;
        for (int i = run; i < lesser(run + kVec, count); ++i) {
          survivors[row].offer(p, p.list(row, block), candidate_key(scores[row][i] * scales[i], first + i));
        }
      }
    }
  });
  for (int row = 0; row < p.rows; ++row) p.header(row, block).count = survivors[row].count;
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
  product.template run<T>({0, p.candidates}, [&](int i) { return p.lm_head.row<T>(id_of(keys[i])); }, rekey);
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
      const int parts = lesser(threads_for(backend.context, row_work * p.rank * p.hidden_size), ceil_div(p.rank, kVec));
      parallel_for(backend.context, parts, row_work * p.rank * p.hidden_size / parts,
                   [&](int64_t part) { project<T>(p, even_part(p.rank, kVec, part, parts)); });
    }
    parallel_for(backend.context, p.launch.blocks, row_work * p.launch.slab * p.rank,
                 [&](int64_t block) { shortlist_slab<T>(p, static_cast<int>(block)); });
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
