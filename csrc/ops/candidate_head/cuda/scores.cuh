// One thread's scores of the latest few tiles, the newest first. They wait in registers until the blocks have found a
// floor together. Of a tile a thread has two tokens, by two of every 8 rows.
#pragma once

#include "core/cuda/reduce.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

template <int kRows>
struct Scores {
  static constexpr int kTiles = held_tiles(kRows), kPerTile = kRows / 2, kCount = kTiles * kPerTile;
  // They are offered a part at a time, since picking one of n registers takes n instructions.
  static constexpr int kPerPart = kCount % 16 ? kCount : 16, kParts = kCount / kPerPart;
  using Mask = std::conditional_t<(kCount > 32), uint64_t, uint32_t>;  // a bit for each score

  float sums[kTiles][kPerTile] = {};
  Mask held = 0;  // those of real tokens that have not been offered
  int first_id = 0;

  SAMEBITS_DEVICE void begin_tile(int warp_first, int end) {
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) (*this)[i] = i < kPerTile ? 0.0f : (*this)[i - kPerTile];
    first_id = warp_first + lane_id() / 4;
    const uint32_t real = (first_id < end ? 0x33333333 : 0) | (first_id + 8 < end ? 0xCCCCCCCC : 0);
    held = held << kPerTile | real >> (32 - kPerTile);
  }

  SAMEBITS_DEVICE float& operator[](int i) { return sums[i / kPerTile][i % kPerTile]; }
  SAMEBITS_DEVICE int id(unsigned i, int tile_rows) const {
    return first_id - i / kPerTile * tile_rows + i / 2 % 2 * 8;
  }
  SAMEBITS_DEVICE static int row(unsigned i) { return i % kPerTile / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  // Score i of a part. Registers cannot be indexed, so each bit of `i` picks between halves.
  template <int kSpan = 32, int kFirst = 0>
  SAMEBITS_DEVICE float pick(int part, int i) {
    if constexpr (kSpan == 1) {
      return (*this)[part * kPerPart + kFirst];
    } else if constexpr (kFirst + kSpan / 2 >= kPerPart) {
      return pick<kSpan / 2, kFirst>(part, i);
    } else {
      const float low = pick<kSpan / 2, kFirst>(part, i), high = pick<kSpan / 2, kFirst + kSpan / 2>(part, i);
      return i & kSpan / 2 ? high : low;
    }
  }

  // Calls visit(row, maximum) for each of the first `rows` rows, in some thread of the warp. The maximum is over the
  // warp's tokens of the newest tile, which must all be real.
  template <class Visit>
  SAMEBITS_DEVICE void each_maximum(int rows, Visit visit) {
    constexpr int kOwnRows = kRows / 4;
    float maxima[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) maxima[i] = fmaxf((*this)[i / 2 * 4 + i % 2], (*this)[i / 2 * 4 + i % 2 + 2]);
    // At each step, a thread hands half of its rows to its partner. Thread 4g + t ends with its rows g, g + 8 and so
    // on.
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
      const bool odd = lane_id() & 4 * bit;
#pragma unroll
      for (int i = 0; i < kOwnRows; i += 2 * bit) {
        const float low = maxima[i], high = maxima[i + bit < kOwnRows ? i + bit : i];
        maxima[i] = fmaxf(odd ? high : low, __shfl_xor_sync(kFullMask, odd ? low : high, 4 * bit));
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 8) {
      const int own = i + lane_id() / 4, own_row = own / 2 * 8 + lane_id() % 4 * 2 + own % 2;
      if (own_row < rows) visit(own_row, maxima[i]);
    }
  }
};

}  // namespace samebits::cuda
