// What the shortlist needs in the workspace: the projected rows as its shared memory holds them, and no group maxima.
#pragma once

#include "core/cuda/staging.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// Where a row's column lies: in panels of 64 columns, laid out by swizzled().
//
// Of every four words of `up`, thread t widens word t, pair by pair, and a tensor-core step gives that thread the pairs
// t and t + 4 of its 8. So pair j of word t has place 4j + t. In int4 that pair is the word's columns j and j + 4.
SAMEBITS_DEVICE uint16_t& arranged_value(const CandidateHeadParams& p, int row, unsigned column) {
  const int per_word = UpChunk(p.format).per_word, own = column & (per_word - 1),
            word = column >> (__ffs(per_word) - 1) & 3;
  const int pair = per_word == 8 ? own % 4 : own / 2, second = per_word == 8 ? own / 4 : own % 2;
  const unsigned place = (column & -4 * per_word) + 2 * (4 * pair + word) + second;
  char* const panel = p.arranged() + place / 64 * p.launch.rows * kPanelRowBytes;
  return reinterpret_cast<uint16_t*>(panel + swizzled<kPanelRowBytes>(row, place % 64 / 8))[place % 8];
}

// Clears the group maxima, and the columns from the rank to the end of the last chunk.
SAMEBITS_DEVICE void prepare_workspace(const CandidateHeadParams& p, int thread, int threads) {
#pragma unroll 1
  for (int i = thread; i < p.candidates * p.launch.rows / 4; i += threads)
    reinterpret_cast<uint4*>(p.group_maxima(0))[i] = {};
  const int shift = __ffs(p.launch.rows) - 1;
#pragma unroll 1
  for (int i = (p.rank << shift) + thread; i < p.launch.arranged_columns << shift; i += threads)
    arranged_value(p, i & (p.launch.rows - 1), i >> shift) = 0;
}

}  // namespace samebits::cuda
