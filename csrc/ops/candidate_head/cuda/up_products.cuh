// One warp's tensor-core products of 16 rows of `up` with every projected row, over one chunk.
//
// Order of sums: a score is one chain of steps of 16 columns. In 16 bits and int8 these are consecutive columns,
// ascending. In int4, of each 32 columns the first step takes those with column % 8 < 4, and the second the others.
// int8 values enter as they are; an int4 value is code * scale + offset, rounded once to the input's type.
#pragma once

#include "core/cuda/small_integers.cuh"
#include "ops/candidate_head/cuda/up_stream.cuh"

namespace samebits::cuda {

// Values 2 * pair and 2 * pair + 1 of the word's eight. `group` holds the scale, then the offset.
template <class T>
SAMEBITS_DEVICE uint32_t widen_int4_pair(uint32_t word, int pair, uint32_t group) {
  const Pair<T> codes = widen_nibbles<T>(__byte_perm(word, word >> 4, 0x0400 + 0x0101 * pair), kAnchors<T>);
  const Pair<T> both = bit_cast<Pair<T>>(group);
  const Pair<T> scale(both.x, both.x), offset(both.y, both.y);
  return bit_cast<uint32_t>(__hfma2(codes, scale, offset));
}

// Pieces 2 * pair and 2 * pair + 1 of the warp's rows. Thread 4g + t gets word t of rows g and g + 8 of each.
SAMEBITS_DEVICE void load_up_words(uint32_t (&words)[4], uint32_t up, int pair) {
  load_matrices(words, up + swizzled<kUpChunkBytes>(lane_id() % 16, 2 * pair + lane_id() / 16));
}

// In 16 bits. inputs_at(fragment, half_chunk) is the address of this thread's piece: lane_id() / 8 of that half of row
// lane_id() % 8.
template <class T, int kFragments, class InputsAt>
SAMEBITS_DEVICE void multiply_rows(float (&sums)[kFragments][4], uint32_t up, InputsAt inputs_at) {
#pragma unroll
  for (int half_chunk = 0; half_chunk < 2; ++half_chunk) {
    uint32_t weights[2][4], x[4];
    load_up_words(weights[0], up, 2 * half_chunk);
    load_up_words(weights[1], up, 2 * half_chunk + 1);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      load_matrices(x, inputs_at(f, half_chunk));
      mma<T>(sums[f], weights[0], x[0], x[1]);
      mma<T>(sums[f], weights[1], x[2], x[3]);
    }
  }
}

// A thread's word holds consecutive columns, so it reads the same consecutive columns of the projected rows.
template <class T, UpFormat kFormat, int kFragments>
SAMEBITS_DEVICE void multiply_quantized(float (&sums)[kFragments][4], const char* up, const char* scales,
                                        const char* projected) {
  constexpr UpChunk kChunk(kFormat);
  constexpr int kSteps = kChunk.per_word / 4;  // in one piece
  struct alignas(8 * kSteps) Inputs {
    uint32_t steps[kSteps][2];
  };
  const int g = lane_id() / 4;
  const Inputs* own = reinterpret_cast<const Inputs*>(projected + g * kChunk.projected_pitch()) + lane_id() % 4;
  const uint32_t* groups = reinterpret_cast<const uint32_t*>(scales);
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {  // in int4, a pair of pieces is a group
    uint32_t words[4];
    load_up_words(words, shared_address(up), pair);
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      uint32_t weights[kSteps][4];
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        const uint32_t word = words[2 * piece + i % 2];
        if constexpr (kFormat == UpFormat::kInt8) {
          weights[0][i] = widen_int8_pair<T>(word, i / 2);
        } else {
          const int row = g + 8 * (i % 2);
          weights[i / 4][i % 4] = widen_int4_pair<T>(word, i / 2, groups[row * kChunk.groups() + pair]);
        }
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const Inputs x = own[8 * f * kChunk.projected_pitch() / sizeof(Inputs) + 4 * (2 * pair + piece)];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) mma<T>(sums[f], weights[step], x.steps[step][0], x.steps[step][1]);
      }
    }
  }
}

template <class T, UpFormat kFormat, int kFragments>
SAMEBITS_DEVICE void multiply_stage(float (&sums)[kFragments][4], const char* shared, UpStage stage) {
  if constexpr (kFormat == UpFormat::kPlain) {
    constexpr int kPitch = UpChunk(kFormat).projected_pitch();
    const uint32_t own = shared_address(shared) + stage.projected + lane_id() % 8 * kPitch + lane_id() / 8 * 16;
    multiply_rows<T>(sums, shared_address(shared) + stage.up,
                     [&](int fragment, int half_chunk) { return own + 8 * fragment * kPitch + 64 * half_chunk; });
  } else {
    multiply_quantized<T, kFormat>(sums, shared + stage.up, shared + stage.scales, shared + stage.projected);
  }
}

}  // namespace samebits::cuda
