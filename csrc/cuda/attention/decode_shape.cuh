// The decode kernel's compile-time sizes, and its shared memory.
#pragma once

#include "cuda/common/element.cuh"
#include "params/attention.h"

namespace samebits::cuda {

template <class T, class StoredType, int kHeadBucket, int kRowTile>
struct DecodeShape {
  using Element = T;
  using Stored = StoredType;
  static constexpr bool kFloat8 = sizeof(Stored) == 1;
  static constexpr int kHeadDim = kHeadBucket, kRows = kRowTile;

  // Four warps share a set of rows: by key for the scores, and by column for the values. A fragment is 8 rows.
  static constexpr int kRowSets = kRows > 16 ? 2 : 1;
  static constexpr int kWarps = 4 * kRowSets, kThreads = kWarps * kWarp;
  static constexpr int kRowFragments = kRows / 8 / kRowSets;

  // A panel, the unit of the pipeline, is a tile's keys or values in a run of columns: at most 16 KB at any head size.
  static constexpr int kPanelColumns = lesser<int>(kHeadDim, 256 / sizeof(T));
  static constexpr int kPanels = kHeadDim / kPanelColumns;
  static constexpr int kPanelRowBytes = kPanelColumns * sizeof(Stored), kPanelBytes = kKeyTile * kPanelRowBytes;
  static constexpr int kPanelFragments = kPanelColumns / 4 / 16;  // a warp's 16-column fragments in each

  // Padded so that the rows which one instruction reads start in different banks.
  static constexpr int kQueryRowBytes = kHeadDim * sizeof(T) + (kFloat8 ? 32 : 16);

  static constexpr int kOtherBytes = kRows * (kQueryRowBytes + kKeyTile * sizeof(T) + 32) + 1024;
  static constexpr int kStages = lesser<int>((kAttentionSharedBytes - kOtherBytes) / (kPanelBytes + 4 * kKeyTile), 10);

  SAMEBITS_DEVICE static int quarter() { return warp_id() % 4; }
  SAMEBITS_DEVICE static int first_fragment() { return kRowSets > 1 ? warp_id() / 4 * kRowFragments : 0; }
  // Accumulator e of fragment f is for row row_of(f, e % 2), and for the thread's first or second key or column by e
  // / 2.
  SAMEBITS_DEVICE static int row_of(int fragment, int odd) {
    return 8 * (first_fragment() + fragment) + lane_id() % 4 * 2 + odd;
  }
  SAMEBITS_DEVICE static int key_of(int second) { return 16 * quarter() + lane_id() / 4 + 8 * second; }
};

template <class S>
struct DecodeShared {
  union {
    alignas(128) char panels[S::kStages][S::kPanelBytes];
    int schedule_scratch[kMaxBalancedUnits];
  };
  alignas(16) char q[S::kRows][S::kQueryRowBytes];
  alignas(16) typename S::Element weights[S::kRows / 8][kKeyTile][8];
  alignas(16) float tile_max[S::kRows][4];  // by quarter of the keys
  alignas(16) float token_scales[S::kFloat8 ? S::kStages : 1][kKeyTile];
  uint64_t paths[kMaxTreeNodes];
  struct Row {
    int query, depth;
    float slope;
  } rows[S::kRows];
};

}  // namespace samebits::cuda
