// A weight is (code - zero point) * scale, or code * scale, worked out in float32 and rounded once more to T.
#include "ops/linear/cpu/expand.h"

#include <cmath>

#include "ops/linear/cpu/fragment.h"
#include "ops/linear/cpu/lines.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {
namespace {

// A group's 16 values are rounded once, and its codes look them up. A chunk has kGroups groups, or is part of one.
template <int kGroups, class T>
void expand_nibbles(ExpandedRow<T>* rows, const Fragment<WeightFormat::kInt4> fragment, WeightFormat format) {
  alignas(64) static constexpr float kE2m1[kVec] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const bool is_int4 = format == WeightFormat::kInt4;
  const Vec numbers = is_int4 ? lane_numbers() : load(kE2m1);
  for (int chunk = 0; chunk < fragment.chunks(); ++chunk) {
    alignas(64) float scales[kGroups][kFragment], zeros[kGroups][kFragment];
    for (int i = 0; i < kGroups; ++i) {
      Vec scale, zero;
      fragment.widen_record<T>(scale, zero, fragment.record(chunk, i));
      spill(scales[i], scale), spill(zeros[i], is_int4 ? zero : splat(0));
    }
    for (int g = 0; g < kOwners; ++g) {
      fragment.prefetch_codes(chunk, g);
      const Int4Line line(fragment.codes(chunk) + g * kCacheLine);
      SAMEBITS_UNROLL for (int lower = 0; lower < 2; ++lower) {
        SAMEBITS_UNROLL for (int i = 0; i < kGroups; ++i) {
          const Vec values = (numbers - splat(zeros[i][2 * g + lower])) * splat(scales[i][2 * g + lower]);
          const Table table = rounded_table(values, T{});
          SAMEBITS_UNROLL for (int half = i; half < 2; half += kGroups) {
            line.expand(rows[g + kOwners * lower] + chunk * kInputChunk + half * kHalfChunk, table, half, lower);
          }
        }
      }
    }
  }
}

// Calls expand(target, codes, output) for each 32 codes of a chunk.
template <class T, class Expand>
SAMEBITS_INLINE void for_each_run(ExpandedRow<T>* rows, const Fragment<WeightFormat::kFloat8>& fragment, int chunk,
                                  Expand expand) {
  for (int half = 0; half < 2; ++half) {
    for (int g = 0, line = half * kOwners; g < kOwners; ++g, ++line) {
      fragment.prefetch_codes(chunk, line);
      alignas(64) Float8 sorted[2][kHalfChunk];
      sort_float8_line(sorted[0], fragment.codes(chunk) + line * kCacheLine);
      SAMEBITS_UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int output = g + kOwners * lower;
        expand(rows[output] + chunk * kInputChunk + half * kHalfChunk, sorted[lower], output);
      }
    }
  }
}

// bfloat16 has the range for tables, unless a scale is extreme. In float16, ordinary weights are subnormal.
template <class T>
void expand_float8(ExpandedRow<T>* rows, const Fragment<WeightFormat::kFloat8> fragment, bool has_one_scale) {
  static constexpr Float8 kFirstCodes[kVec] = {{0}, {1}, {2},  {3},  {4},  {5},  {6},  {7},
                                               {8}, {9}, {10}, {11}, {12}, {13}, {14}, {15}};
  const int last = has_one_scale ? 0 : kFragment - 1;
  const char* record = nullptr;
  float scales[kFragment];
  Table tables[kFragment];
  bool has_tables = false;
  for (int chunk = 0; chunk < fragment.chunks(); ++chunk) {
    if (record != fragment.record(chunk)) {
      fragment.prefetch_record(record = fragment.record(chunk));
      has_tables = std::is_same_v<T, BFloat16>;
      for (int i = 0; i <= last; ++i) {
        scales[i] = fragment.scale(record, i);
        has_tables &= std::fabs(scales[i]) >= 0x1p-119f && std::fabs(scales[i]) <= 0x1p118f;
        if (has_tables) tables[i] = rounded_table(load(kFirstCodes) * splat(scales[i]), T{});
      }
    }
    if (!has_tables) {
      for_each_run(rows, fragment, chunk, [&](T* target, const Float8* codes, int output) {
        for (int i = 0; i < kHalfChunk; i += kVec) store(target + i, load(codes + i) * splat(scales[output & last]));
      });
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      for_each_run(rows, fragment, chunk, [&](T* target, const Float8* codes, int output) {
        look_up_float8(target, codes, tables[output & last]);
      });
    }
  }
}

}  // namespace

template <class T>
void expand_fragment(ExpandedRow<T>* rows, const LinearParams& p, int first, Span slice) {
  if (p.format == WeightFormat::kFloat8) {
    expand_float8(rows, {p.packed, first, slice}, p.packed.record_bytes == kWholeTileRecord);
  } else if (p.packed.group_shift == 0) {
    expand_nibbles<2>(rows, {p.packed, first, slice}, p.format);
  } else {
    expand_nibbles<1>(rows, {p.packed, first, slice}, p.format);
  }
}

template void expand_fragment(ExpandedRow<Float16>*, const LinearParams&, int, Span);
template void expand_fragment(ExpandedRow<BFloat16>*, const LinearParams&, int, Span);

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
