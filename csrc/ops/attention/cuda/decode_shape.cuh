// The decode kernel's compile-time sizes, and its shared memory.
#pragma once

#include "core/cuda/element.cuh"
#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/passes.cuh"
#include "ops/attention/cuda/weights.cuh"

namespace samebits::cuda {

template <class T, class StoredType, int kHeadBucket, int kRowTile>
struct DecodeShape {
  using Element = T;
  using Stored = StoredType;
  static constexpr bool kFloat8 = sizeof(Stored) == 1;
  static constexpr int kHeadDim = kHeadBucket, kRows = kRowTile;

  // A panel is at most 16 KB at any head size.
  static constexpr int kPanelColumns = lesser<int>(kHeadDim, 256 / sizeof(T)), kPanels = kHeadDim / kPanelColumns;
  using Layout = Panel<Stored, kPanelColumns>;
  static constexpr int kMaxStages = kBytesInFlight / Layout::kBytes;  // a side

  // Four consumer warps share the rows: by key for the scores, and by column for the values.
  static constexpr int kComputeWarps = 4, kComputeThreads = kComputeWarps * kWarp;
  static constexpr int kThreads = kComputeThreads + 2 * kWarp;
  static constexpr int kRowFragments = kRows / 8;
  static constexpr int kPanelFragments = kPanelColumns / 4 / 16;  // a warp's 16-column fragments in a panel

  static constexpr int kValueFragments = kPanels * kPanelFragments;

  // Padded so that the rows which one instruction reads start in different banks.
  static constexpr int kQueryRowBytes = kHeadBucket * sizeof(T) + (kFloat8 ? 32 : 16);

  SAMEBITS_DEVICE static int quarter() { return warp_id() % 4; }
  // Accumulator e of fragment f is for row row_of(f, e % 2), and for the thread's first or second key or column by e
  // / 2.
  SAMEBITS_DEVICE static int row_of(int fragment, int odd) { return 8 * fragment + lane_id() % 4 * 2 + odd; }
  SAMEBITS_DEVICE static int key_of(int second) { return 16 * quarter() + lane_id() / 4 + 8 * second; }

  SAMEBITS_DEVICE static void sync_compute_warps() { sync_threads<kComputeThreads>(1); }
};

// The panels follow it.
template <class S>
struct alignas(1024) DecodeShared {
  RingBarriers<S::kMaxStages> barriers[2];
  alignas(16) float token_scales[2][S::kFloat8 ? S::kMaxStages : 1][S::kFloat8 ? kKeyTile : 4];
  LoaderMemory loaders[2];
  uint64_t paths[kMaxTreeNodes];  // path_mask() of a tree's nodes
  alignas(16) char q[S::kRows][S::kQueryRowBytes];
  alignas(16) typename S::Element weights[S::kRows / 8][kKeyTile][8];
  alignas(16) float tile_max[S::kRows][4];         // by quarter of the keys
  alignas(16) float quarter_sums[S::kRows][4][4];  // by partial sum, and quarter
  float2 totals[S::kRows];                         // a finished row's base and sum
  union {
    float4 folded[S::kValueFragments][S::kRowFragments][S::kComputeThreads];  // FoldedRuns' values
    float partial[S::kRows][partial_row_floats(S::kHeadDim)];                 // on its way to the pool
  };
  // What only masks and options need. Held in registers, it would crowd out the main loop.
  struct alignas(16) Row {
    KeyRange keys;
    int query, position;
  } rows[S::kRows];
  float slopes[S::kRows];
  bool guessed_wrong;  // may be read after the first values have come
  PassRecord pass;
  alignas(16) WorkItem guess;  // or a wide read of it would take in the end of `pass`, which racecheck reports

  SAMEBITS_DEVICE void init() {
    if (threadIdx.x < 2 * S::kMaxStages)
      barriers[threadIdx.x % 2].init_stage(threadIdx.x / 2, kLoaderArrivals, S::kComputeThreads);
    fence_async_proxy();
    __syncthreads();
  }
  SAMEBITS_DEVICE const char* panel(int side, int stage) const {
    return reinterpret_cast<const char*>(this + 1) + (2 * stage + side) * S::Layout::kBytes;
  }
  // The panels' memory, before any is loaded.
  SAMEBITS_DEVICE int* scratch() { return reinterpret_cast<int*>(this + 1); }
  static constexpr int bytes(int stages) { return sizeof(DecodeShared) + 2 * stages * S::Layout::kBytes; }

  // The row's base from this tile on.
  SAMEBITS_DEVICE float next_base(int row, float base) const {
    const float4 tops = *reinterpret_cast<const float4*>(tile_max[row]);
    return raised_base(fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)), base);
  }
};

}  // namespace samebits::cuda
