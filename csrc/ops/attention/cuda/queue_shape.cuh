// The queue kernel's compile-time sizes, and its shared memory.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/queue_items.cuh"

namespace samebits::cuda {

inline constexpr int kConsumerGroups = kTallRowTile / kShortRowTile, kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kQueueThreads = (kConsumerGroups + 1) * kWarpGroup;
inline constexpr int kTaskSlots = 2;

template <class T, class StoredType, int kKeyColumns, int kValueColumns>
struct QueueShape {
  using Element = T;
  using Stored = StoredType;
  static constexpr bool kFloat8 = sizeof(Stored) == 1;
  static constexpr int kKeyDim = kKeyColumns, kValueDim = kValueColumns;
  static constexpr int kHalves = ceil_div(kValueDim, 128), kGroupColumns = kValueDim / kHalves;

  // A panel as the tensor cores read it, and as the cache holds it. A warp group's queries are laid out as keys are.
  template <int kSide>
  using Wide = Panel<T, kSide == kKeys ? kKeyDim : kGroupColumns>;
  template <int kSide>
  using Loaded = Panel<Stored, kSide == kKeys ? kKeyDim : kGroupColumns>;

  // Small heads have room for the next task's queries too. A float8 cache gets half of the rings' memory.
  static constexpr int kQuerySlots = kKeyDim <= 128 ? kTaskSlots : 1;
  static constexpr int kRingBytes = 192 * 1024 - kQuerySlots * kConsumerGroups * Wide<kKeys>::kBytes;
  static constexpr int kTiles = lesser(kRingBytes / (Wide<kKeys>::kBytes + kHalves * Wide<kValues>::kBytes), 8);
  SAMEBITS_INLINE static constexpr int loaded_stages(int side) { return kTiles * (side == kKeys ? 1 : kHalves); }
  SAMEBITS_INLINE static constexpr int wide_stages(int side) { return loaded_stages(side) / (kFloat8 ? 2 : 1); }
};

// A pass over an item. The scheduler writes it, and every other warp reads it.
struct Task {
  Item item;
  enum Kind { kWork, kNothing, kStop } kind;
  int saw_nan;  // set by consumers
  uint64_t paths[kMaxTreeNodes];

  // How many panels of values a step has.
  template <class S>
  SAMEBITS_DEVICE int value_panels() const {
    return S::kHalves > 1 && uniform(item.value_half) < 0 ? S::kHalves : 1;
  }
};

template <int kStages, bool kScales>
struct StageState {
  RingBarriers<kStages> barriers;
  alignas(16) float token_scales[kScales ? kStages : 1][kScales ? kKeyTile : 4];
};

template <class S>
struct alignas(1024) QueueShared {
  char q[S::kQuerySlots][kConsumerGroups][S::template Wide<kKeys>::kBytes];
  char keys[S::wide_stages(kKeys)][S::template Wide<kKeys>::kBytes];
  char values[S::wide_stages(kValues)][S::template Wide<kValues>::kBytes];
  char float8_panels[2][S::kFloat8 ? S::kTiles * S::template Loaded<kKeys>::kBytes : 16];

  StageState<S::wide_stages(kValues), S::kFloat8> wide[2];
  StageState<S::loaded_stages(kValues), S::kFloat8> float8[2];
  LoaderMemory loaders[2];
  RingBarriers<kTaskSlots> task_barriers;
  MBarrier queries_loaded[kTaskSlots], cuts_loaded;
  Task tasks[kTaskSlots];
  QueueHead::Counts counts;
  CutSequence cuts[WorkQueue::kMaxCutSequences];

  template <int kSide>
  SAMEBITS_DEVICE uint32_t wide_panel(int stage) const {
    return shared_address(kSide == kKeys ? keys[0] : values[0]) + stage * S::template Wide<kSide>::kBytes;
  }
  template <int kSide>
  SAMEBITS_DEVICE uint32_t loaded_panel(int stage) const {
    if (!S::kFloat8) return wide_panel<kSide>(stage);
    return shared_address(float8_panels[kSide]) + stage * S::template Loaded<kSide>::kBytes;
  }
  SAMEBITS_DEVICE uint32_t queries(int slot, int group) const {
    return shared_address(q[slot % S::kQuerySlots][group]);
  }

  // A warp for each kind of barrier, since one thread takes its time over each.
  SAMEBITS_DEVICE void init() {
    constexpr int kConsumers = kConsumerWarps * kWarp;
    const int warp = warp_id() - kConsumerWarps, i = lane_id();
    if (warp >= 0 && warp < 2 && i < S::wide_stages(warp))
      wide[warp].barriers.init_stage(i, S::kFloat8 ? kWarp : kLoaderArrivals, S::kFloat8 ? kConsumers : kConsumerWarps);
    if (S::kFloat8 && warp >= 0 && warp < 2 && i < S::loaded_stages(warp))
      float8[warp].barriers.init_stage(i, kLoaderArrivals, kWarp);
    if (warp == 2 && i < kTaskSlots) task_barriers.init_stage(i, kWarp, kConsumers + (S::kFloat8 ? 3 : 1) * kWarp);
    if (warp == 3 && i < kTaskSlots) queries_loaded[i].init(kLoaderArrivals), tasks[i].kind = Task::kNothing;
    if (warp == 3 && i == 0) cuts_loaded.init(kWarp);
    // Rows past a unit's last are computed from whatever is here, and zeros draw the least power.
#pragma unroll
    for (int byte = 0; byte < sizeof q; byte += 16 * kConsumers) {
      if (warp < 0) store_shared_16(shared_address(q) + byte + 16 * threadIdx.x, {});
    }
    fence_async_proxy();
    __syncthreads();
  }
};

}  // namespace samebits::cuda
