// The decode kernel's compile-time sizes, and its shared memory.
#pragma once

#include "core/cuda/element.cuh"
#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/passes.cuh"

namespace samebits::cuda {

template <class T, class Stored, int kHeadBucket, int kRowTile>
struct DecodeShape : PanelShape<T, Stored, kHeadBucket> {
  using Panel = PanelShape<T, Stored, kHeadBucket>;
  static constexpr int kRows = kRowTile;

  // Four consumer warps share the rows: by key for the scores, and by column for the values.
  static constexpr int kComputeWarps = 4, kComputeThreads = kComputeWarps * kWarp;
  static constexpr int kThreads = kComputeThreads + 2 * kWarp;
  static constexpr int kRowFragments = kRows / 8;
  static constexpr int kPanelFragments = Panel::kPanelColumns / 4 / 16;  // a warp's 16-column fragments in a panel

  static constexpr int kValueFragments = Panel::kPanels * kPanelFragments;

  // Padded so that the rows which one instruction reads start in different banks.
  static constexpr int kQueryRowBytes = kHeadBucket * sizeof(T) + (Panel::kFloat8 ? 32 : 16);

  SAMEBITS_DEVICE static int quarter() { return warp_id() % 4; }
  // Accumulator e of fragment f is for row row_of(f, e % 2), and for the thread's first or second key or column by e
  // / 2.
  SAMEBITS_DEVICE static int row_of(int fragment, int odd) { return 8 * fragment + lane_id() % 4 * 2 + odd; }
  SAMEBITS_DEVICE static int key_of(int second) { return 16 * quarter() + lane_id() / 4 + 8 * second; }

  SAMEBITS_DEVICE static void sync_compute_warps() { sync_threads<kComputeThreads>(1); }
};

template <class S>
struct alignas(1024) DecodeShared : PanelMemory<S, DecodeShared<S>> {
  alignas(16) char q[S::kRows][S::kQueryRowBytes];
  alignas(16) typename S::Element weights[S::kRows / 8][kKeyTile][8];
  alignas(16) float tile_max[S::kRows][4];                                  // by quarter of the keys
  float4 folded[S::kValueFragments][S::kRowFragments][S::kComputeThreads];  // FoldedLanes' values
  // What only masks and options need. Held in registers, it would crowd out the main loop.
  struct alignas(16) Row {
    KeyRange keys;
    int query, position;
  } rows[S::kRows];
  float slopes[S::kRows];
  PassRecord pass;
  alignas(16) WorkItem guess;  // or a wide read of it would take in the end of `pass`, which racecheck reports
};

}  // namespace samebits::cuda
