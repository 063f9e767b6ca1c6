// One warp's tensor-core products of 16 rows of `up` with every projected row, over one chunk.
//
// Order of sums: a score is one chain of steps of 16 columns. In 16 bits and int8 these are consecutive columns,
// ascending. In int4, of each 32 columns the first step takes those with column % 4 < 2, and the second the others.
// int8 values enter as they are; an int4 value is code * scale + offset, rounded once to the input's type.
#pragma once

#include "core/cuda/small_integers.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/candidate_head/cuda/up_stream.cuh"

namespace samebits::cuda {

using TwoSteps = uint32_t[2][4];  // of a warp's 16 rows, as mma() takes them

// Values `pair` and `pair` + 4 of the word's eight. `group` holds the scale, then the offset.
template <class T>
SAMEBITS_DEVICE uint32_t widen_int4_pair(uint32_t word, int pair, uint32_t group) {
  const Pair<T> codes = widen_nibbles<T>(word >> 4 * pair, kAnchors<T>);
  const Pair<T> both = bit_cast<Pair<T>>(group);
  const Pair<T> scale(both.x, both.x), offset(both.y, both.y);
  return bit_cast<uint32_t>(__hfma2(codes, scale, offset));
}

// Pieces 2 * pair and 2 * pair + 1 of the warp's rows. Thread 4g + t gets word t of rows g and g + 8 of each.
SAMEBITS_DEVICE void load_up_words(uint32_t (&words)[4], uint32_t up, int pair) {
  load_matrices(words, (up + swizzled<kUpChunkBytes>(lane_id() % 16, lane_id() / 16)) ^ 32 * pair);
}

// Calls body(index, TwoSteps) for each 32 columns of a stage. A quantised word's columns stay with its thread, and
// arrange.cuh has put the projected rows' columns in the same order.
template <class T, UpFormat kFormat, class Body>
SAMEBITS_DEVICE void for_each_two_steps(uint32_t up, uint32_t scales, Body body) {
  TwoSteps weights;
  uint32_t words[4];
  uint4 groups[2];  // of rows g and g + 8
#pragma unroll
  for (int i = 0; i < 2 && kFormat == UpFormat::kInt4; ++i)
    groups[i] = load_shared_16(scales + 16 * (lane_id() / 4 + 8 * i));
#pragma unroll
  for (int index = 0; index < UpChunk(kFormat).columns() / 32; ++index) {
    if constexpr (kFormat == UpFormat::kPlain) {
      load_up_words(weights[0], up, 2 * index);
      load_up_words(weights[1], up, 2 * index + 1);
    } else if constexpr (kFormat == UpFormat::kInt8) {
      load_up_words(words, up, index);
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i / 4][i % 4] = widen_int8_pair<T>(words[i / 4 * 2 + i % 2], i / 2 % 2);
    } else {
      if (index % 2 == 0) load_up_words(words, up, index / 2);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t own[4] = {groups[i % 2].x, groups[i % 2].y, groups[i % 2].z, groups[i % 2].w};
        weights[i / 4][i % 4] = widen_int4_pair<T>(words[index % 2 * 2 + i % 2], i / 2, own[index / 2]);
      }
    }
    body(index, weights);
  }
}

// With columns 32 * half to 32 * half + 31 of a panel: rows of 64 columns, laid out by swizzled().
template <class T, int kCount>
SAMEBITS_DEVICE void multiply_panel(float (&sums)[kCount], const TwoSteps& weights, uint32_t panel, int half) {
#pragma unroll
  for (int f = 0; f < kCount / 4; ++f) {
    uint32_t x[4];
    load_matrices(x,
                  panel + 8 * f * kPanelRowBytes + swizzled<kPanelRowBytes>(lane_id() % 8, 4 * half + lane_id() / 8));
    float (&own)[4] = reinterpret_cast<float (&)[4]>(sums[4 * f]);
    mma<T>(own, weights[0], x[0], x[1]);
    mma<T>(own, weights[1], x[2], x[3]);
  }
}

// With mma.sync, every warp reads all the projected rows, and shared memory is the limit from 32 rows on. wgmma reads
// them once for four warps, which must then call this together.
template <class T, UpFormat kFormat, bool kWgmma, int kCount>
SAMEBITS_DEVICE void multiply_stage(float (&sums)[kCount], UpStage stage) {
  constexpr int kPanelBytes = 2 * kCount * kPanelRowBytes;
  const uint64_t panels = swizzled_operand(kWgmma ? uniform(stage.projected) : 0);
  for_each_two_steps<T, kFormat>(stage.up, stage.scales, [&](int index, TwoSteps& weights) {
    if constexpr (kWgmma) {
      const uint64_t x = moved_operand(panels, index / 2 * kPanelBytes + index % 2 * 64);
      begin_products();
      wgmma_rows_by_rows<T>(sums, weights[0], x, true);
      wgmma_rows_by_rows<T>(sums, weights[1], moved_operand(x, 32), true);
      commit_products();
      wait_for_products<1>();
    } else {
      multiply_panel<T>(sums, weights, stage.projected + index / 2 * kPanelBytes, index % 2);
    }
  });
  if constexpr (kWgmma) wait_for_products<0>(), pin_registers(sums);
}

}  // namespace samebits::cuda
