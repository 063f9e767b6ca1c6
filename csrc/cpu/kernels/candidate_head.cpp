// candidate_head. A task owns a slab of `up` and keeps each row's survivors in the workspace; then a task owns a row.
//
// Order of sums, in all three stages: the axis is cut into slices of 1,024, input i goes to lane
// i % 16 of its slice's chain, the lanes are summed, and slices are added left to right. An int8 row's scale comes
// last.
#include "params/candidate_head.h"

#include <algorithm>
#include <functional>

#include "cpu/parallel.h"
#include "cpu/simd/math.h"

namespace samebits::cpu {
namespace {

constexpr int kGroup = 4;  // rows of `up` or of lm_head that share each load of an input
constexpr float kLog2e = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

using Weights = float[kGroup][kCpuHeadSlice];

template <class T>
void widen_int4(float* target, const uint8_t* packed, const T* scales, int width) {
  constexpr float kCodes[kVec] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (int first = 0; first < width; first += kInt4Group, scales += 2) {
    T rounded[kVec];
    store(rounded, fma(load(kCodes), splat(widen(scales[0])), splat(widen(scales[1]))));
    float values[kVec];
    spill(values, load(rounded));
    for (int i = first; i < lesser(first + kInt4Group, width); i += 2) {
      target[i] = values[packed[i / 2] % 16];
      target[i + 1] = values[packed[i / 2] / 16];
    }
  }
}

template <class T>
void widen_up(const CandidateHeadParams& p, float* target, int id, int start, int width) {
  if (p.format == UpFormat::kPlain) {
    widen_row(target, p.up.row<T>(id) + start, width);
  } else if (p.format == UpFormat::kInt8) {
    std::copy_n(p.up.row<int8_t>(id) + start, width, target);
  } else {
    widen_int4(target, p.up.row<uint8_t>(id) + start / 2, p.up_scale.row<T>(id) + start / kInt4Group * 2, width);
  }
}

template <class T>
void add_slice(float (&totals)[kGroup], const Weights& weights, const T* x, int width) {
  Vec sums[kGroup] = {splat(0), splat(0), splat(0), splat(0)};
  for (int i = 0; i < width; i += kVec) {
    const Vec input = load_first(x + i, width - i);
    for (int g = 0; g < kGroup; ++g) sums[g] = fma(load(weights[g] + i), input, sums[g]);
  }
  float results[kGroup];
  sum_each(sums, results);
  for (int g = 0; g < kGroup; ++g) totals[g] += results[g];
}

// `count` rows of a matrix, at most kGroup, times x.
template <class T, class RowAt>
void dot_group(float (&totals)[kGroup], int count, RowAt row_at, const T* x, int columns) {
  alignas(64) Weights weights;
  for (int start = 0; start < columns; start += kCpuHeadSlice) {
    const int width = lesser(columns - start, kCpuHeadSlice);
    for (int g = 0; g < kGroup; ++g) widen_row(weights[g], row_at(lesser(g, count - 1)) + start, width);
    add_slice(totals, weights, x + start, width);
  }
}

template <class T>
void project_group(const CandidateHeadParams& p, int first) {
  for (int row = 0; row < p.rows; ++row) {
    float sums[kGroup] = {};
    dot_group(sums, kGroup, [&](int g) { return p.down.row<T>(first + g); }, p.hidden.row<T>(row), p.hidden_size);
    for (int g = 0; g < kGroup; ++g) p.projected.row<T>(row)[first + g] = narrow<T>(sums[g]);
  }
}

// Moves the best `kept` keys to the front, and returns the least of them.
CandidateKey keep_best(CandidateKey* keys, int count, int kept) {
  std::nth_element(keys, keys + kept - 1, keys + count, std::greater<>());
  return keys[kept - 1];
}

template <class T>
void shortlist_slab(const CandidateHeadParams& p, int block) {
  const int begin = block * p.launch.slab, end = lesser(begin + p.launch.slab, p.vocab);
  CandidateKey floors[kLastBucket] = {};
  int counts[kLastBucket] = {};
  alignas(64) Weights weights;
  for (int first = begin; first < end; first += kGroup) {
    float scores[kLastBucket][kGroup];
    std::memset(scores, 0, p.rows * sizeof scores[0]);
    for (int start = 0; start < p.rank; start += kCpuHeadSlice) {
      const int width = lesser(p.rank - start, kCpuHeadSlice);
      for (int g = 0; g < kGroup; ++g) widen_up<T>(p, weights[g], lesser(first + g, end - 1), start, width);
      for (int row = 0; row < p.rows; ++row) add_slice(scores[row], weights, p.projected.row<T>(row) + start, width);
    }
    for (int id = first; id < lesser(first + kGroup, end); ++id) {
      const float scale = p.format == UpFormat::kInt8 ? widen(*p.up_scale.row<T>(id)) : 1.0f;
      for (int row = 0; row < p.rows; ++row) {
        const CandidateKey key = candidate_key(scores[row][id - first] * scale, id);
        if (key < floors[row]) continue;
        if (counts[row] == p.launch.capacity) {
          floors[row] = keep_best(p.list(row, block), counts[row], p.candidates);
          counts[row] = p.candidates;
        }
        p.list(row, block)[counts[row]++] = key;
      }
    }
  }
  for (int row = 0; row < p.rows; ++row) p.header(row, block).count = counts[row];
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
  for (int first = 0; first < p.candidates; first += kGroup) {
    const int count = lesser(p.candidates - first, kGroup);
    float logits[kGroup] = {};
    dot_group(
        logits, count, [&](int g) { return p.lm_head.row<T>(id_of(keys[first + g])); }, p.hidden.row<T>(row),
        p.hidden_size);
    for (int g = 0; g < count; ++g) keys[first + g] = logit_key(logits[g], id_of(keys[first + g]));
  }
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
    parallel_for(backend.context, p.down.data ? p.rank / kGroup : 0, 1.0 * p.rows * kGroup * p.hidden_size,
                 [&](int64_t group) { project_group<T>(p, static_cast<int>(group) * kGroup); });
    parallel_for(backend.context, p.launch.blocks, 1.0 * p.rows * p.launch.slab * p.rank,
                 [&](int64_t block) { shortlist_slab<T>(p, static_cast<int>(block)); });
    parallel_for(backend.context, p.rows, 1.0 * p.candidates * p.hidden_size, [&](int64_t index) {
      const int row = static_cast<int>(index);
      CandidateKey* keys = merge_lists(p, row);
      rescore<T>(p, row, keys);
      write_sorted(p, row, keys);
    });
  });
}

template void launch(Backend<kIsa>, const CandidateHeadParams&);

}  // namespace samebits::cpu
