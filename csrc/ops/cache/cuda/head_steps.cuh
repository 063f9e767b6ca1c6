// rope_kv_write's steps on a 16-bit head that is spread over a group of neighbouring threads, 8 columns to each. A
// group's size is a power of two; threads past the head's end hold zeros. The whole warp calls each step.
//
// Order of sums: rmsnorm's, less its additions of the zeros that the rest of its warp holds.
#pragma once

#include "ops/cache/params.h"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {

using Floats = float[kColumns];

// A thread's columns as four pairs. Unlike Columns<T>, it is never split into halves and joined again.
template <class T>
struct Packed {
  uint4 words;

  SAMEBITS_DEVICE static Packed of(const Floats& v) {
    return {{pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7])}};
  }
  SAMEBITS_DEVICE void widen_to(Floats& values) const {
    const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float2 pair = std::is_same_v<T, half>
                              ? __half22float2(bit_cast<half2>(pairs[i]))
                              : float2{__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xFFFF0000)};
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }
  template <class Change>
  SAMEBITS_DEVICE Packed map(Change change) const {
    return {{change(words.x), change(words.y), change(words.z), change(words.w)}};
  }
};

// The bits of `/`, from one reciprocal. A product with a correctly rounded reciprocal, corrected once by its exact
// remainder, is the correctly rounded quotient if no step leaves the normal range. No magnitude is above max(bound, 1).
SAMEBITS_DEVICE void divide_all(Floats& values, float bound, float divisor) {
  float least = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < kColumns; ++i) least = fminf(least, fabsf(values[i]));
  if (least >= 0x1p-60f && bound <= 0x1p60f && divisor >= 0x1p-40f && divisor <= 0x1p40f) {
    const float reciprocal = __frcp_rn(divisor);
#pragma unroll
    for (float& value : values) {
      const float estimate = value * reciprocal;
      value = fmaf(fmaf(-divisor, estimate, value), reciprocal, estimate);
    }
  } else {
#pragma unroll
    for (float& value : values) value /= divisor;
  }
}

// Combines threads `group / 2` apart, then half as far, down to 1.
template <class Combine>
SAMEBITS_DEVICE float reduce_group(float value, int group, Combine combine) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    const float other = __shfl_xor_sync(kFullMask, value, gap);
    if (gap < group) value = combine(value, other);
  }
  return value;
}

// `gains` are the weights plus their offset. A thread that is not `active` keeps its zeros.
template <class T>
SAMEBITS_DEVICE void normalize_in_group(Packed<T>& values, int group, bool active, const Floats& gains, int width,
                                        float eps) {
  Floats wide;
  values.widen_to(wide);
  float squares = 0;
#pragma unroll
  for (const float value : wide) squares = fmaf(value, value, squares);
  squares = reduce_group(squares, group, [](float a, float b) { return a + b; });
  if (!active) return;
  divide_all(wide, squares, root_mean(squares, width, eps));
#pragma unroll
  for (int i = 0; i < kColumns; ++i) wide[i] *= gains[i];
  values = Packed<T>::of(wide);
}

// The turn of a thread's columns. The sine of a pair's first column is negated, so both columns have one formula.
struct ColumnTurns {
  Chunk<float, kColumns> sin, cos;
  int partner_lane;  // holds the other column of each pair, unless they are interleaved
  bool interleaved, turned;

  template <class T>
  SAMEBITS_DEVICE void apply(Packed<T>& values) const {
    const Packed<T> others =
        interleaved ? values.map([](uint32_t pair) { return __byte_perm(pair, 0, 0x1032); })
                    : values.map([&](uint32_t pair) { return __shfl_sync(kFullMask, pair, partner_lane); });
    if (!turned) return;
    Floats own, other;
    values.widen_to(own);
    others.widen_to(other);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) own[i] = own[i] * cos[i] + other[i] * sin[i];
    values = Packed<T>::of(own);
  }
};

// quantize_row(), for a group. `scale` points to the head's or the token's scale, unless `side` has none.
template <class T>
SAMEBITS_DEVICE void quantize_in_group(const Packed<T>& values, int group, bool active, const CacheSide& side,
                                       float* scale, uint2* target) {
  Floats wide;
  values.widen_to(wide);
  float bound = 0, divisor = 1;
#pragma unroll
  for (const float value : wide) bound = fmaxf(bound, fabsf(value));
  if (side.token_scales) {
    float largest = bound;
    if (bound == INFINITY) {
      largest = 0;
#pragma unroll
      for (const float value : wide) largest = fabsf(value) < INFINITY ? fmaxf(largest, fabsf(value)) : largest;
    }
    divisor = token_scale_for(reduce_group(largest, group, [](float a, float b) { return fmaxf(a, b); }));
    if (active && (lane_id() & (group - 1)) == 0) *scale = divisor;
  } else if (active && side.scales) {
    divisor = *scale;
  }
  if (!active) return;
  divide_all(wide, bound, divisor);
  const auto four = [&](int i) { return __nv_fp8x4_e4m3(float4{wide[i], wide[i + 1], wide[i + 2], wide[i + 3]}).__x; };
  *target = {four(0), four(4)};
}

}  // namespace samebits::cuda
