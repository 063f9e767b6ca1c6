// The queue kernel's compile-time sizes, and its shared memory.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/queue_plan.cuh"
#include "ops/attention/cuda/tile_walk.cuh"

#ifndef SB_QREGS
#define SB_QREGS 0
#endif
#ifndef SB_PING
#define SB_PING 0
#endif
#ifndef SB_REGS
#define SB_REGS 224
#endif

namespace samebits::cuda {

inline constexpr int kConsumerGroups = kTallRowTile / kShortRowTile, kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kTaskSlots = 2;

template <class T, class StoredType, int kKeyColumns, int kValueColumns>
struct QueueShape {
  using Element = T;
  using Stored = StoredType;
  static constexpr bool kFloat8 = sizeof(Stored) == 1;
  static constexpr int kKeyDim = kKeyColumns, kValueDim = kValueColumns;

  // A tile as the tensor cores read it, and as the cache holds it. A warp group's queries are laid out as keys are.
  template <int kSide>
  using Wide = Panel<T, kSide == kKeys ? kKeyDim : kValueDim>;
  template <int kSide>
  using Loaded = Panel<Stored, kSide == kKeys ? kKeyDim : kValueDim>;

  // The plan leaves 192 KB. Small heads have room for the next task's queries too.
  static constexpr int kQuerySlots = kKeyDim <= 128 ? kTaskSlots : 1;
  static constexpr int kQueryBytes = kQuerySlots * kConsumerGroups * Wide<kKeys>::kBytes;
  static constexpr int kTilesOfRoom = (192 * 1024 - kQueryBytes) / (Wide<kKeys>::kBytes + Wide<kValues>::kBytes);
  static constexpr int kStages = lesser(kTilesOfRoom, 8) / (kFloat8 ? 2 : 1);
  static constexpr int kFloat8Stages = kFloat8 ? 2 * kStages : 1;
};

// What a loader tells the consumers about a step.
struct Step {
  static constexpr int kOpensRun = 1, kFirst = 2, kLast = 4, kMasked = 8, kByPieces = 16, kOneNode = 32;
  int tile;
  int flags;  // and above their 8 bits, the node

  SAMEBITS_DEVICE bool has(int flag) const { return flags & flag; }
  SAMEBITS_DEVICE int node() const { return flags >> 8; }
};

// A pass over an item. The scheduler writes it, and every other warp reads it.
struct Task {
  enum Kind { kWork, kNothing, kStop } kind;
  Pass pass;
  int unit_end;                         // the packed row after the unit's last
  bool alone;                           // the pass is one query row of the unit
  bool folds;                           // the item is its unit's first part
  int cut;                              // in the plan; -1 if the item is the whole unit, and gives the output
  int first_partial_row, partial_rows;  // in the pool: of packed row 0 of its first partial, and to the next partial
  int saw_nan;                          // set by consumers
  uint64_t paths[kMaxTreeNodes];
};

template <int kStages, bool kScales>
struct TileRing {
  RingBarriers<kStages> barriers;
  alignas(8) Step steps[kStages];
  alignas(16) float token_scales[kScales ? kStages : 1][kScales ? kKeyTile : 4];
};

template <class S>
struct alignas(1024) QueueShared {
  char q[S::kQuerySlots][kConsumerGroups][S::template Wide<kKeys>::kBytes];
  char keys[S::kStages][S::template Wide<kKeys>::kBytes], values[S::kStages][S::template Wide<kValues>::kBytes];
  char float8_tiles[2][S::kFloat8Stages][S::kFloat8 ? S::template Loaded<kKeys>::kBytes : 16];

  TileRing<S::kStages, S::kFloat8> rings[2];
  TileRing<S::kFloat8Stages, S::kFloat8> float8_rings[2];
  alignas(16) TileSources sources[2];
  RingBarriers<kTaskSlots> task_barriers;
  MBarrier queries_loaded[kTaskSlots];
  Task tasks[kTaskSlots];
  QueuePlan plan;

  template <int kSide>
  SAMEBITS_DEVICE uint32_t wide_tile(int stage) const {
    return shared_address(kSide == kKeys ? keys[0] : values[0]) + stage * S::template Wide<kSide>::kBytes;
  }
  SAMEBITS_DEVICE uint32_t queries(int slot, int group) const {
    return shared_address(q[slot % S::kQuerySlots][group]);
  }
  // Before any tile is loaded.
  SAMEBITS_DEVICE QueuePlanner::Scratch& scratch() { return *reinterpret_cast<QueuePlanner::Scratch*>(keys); }

  // A warp for each kind of barrier, since one thread takes its time over each.
  SAMEBITS_DEVICE void init() {
    constexpr int kConsumers = kConsumerWarps * kWarp;
    const int warp = warp_id(), i = lane_id();
    if (warp < 2 && i < S::kStages)
      rings[warp].barriers.init_stage(i, S::kFloat8 ? kWarp : kLoaderArrivals,
                                      S::kFloat8 ? kConsumers : kConsumerWarps);
    if (S::kFloat8 && warp / 2 == 1 && i < S::kFloat8Stages)
      float8_rings[warp % 2].barriers.init_stage(i, kLoaderArrivals, kWarp);
    if (warp == 4 && i < kTaskSlots) task_barriers.init_stage(i, kWarp, kConsumers + (S::kFloat8 ? 3 : 1) * kWarp);
    if (warp == 5 && i < kTaskSlots) queries_loaded[i].init(kLoaderArrivals), tasks[i].kind = Task::kNothing;
    // Rows past a unit's last are computed from whatever is here, and zeros draw the least power.

    constexpr int kStride = 16 * kConsumers;
#pragma unroll
    for (int byte = 0; byte < sizeof q; byte += kStride) {
      if (threadIdx.x < kConsumers) store_shared_16(shared_address(q) + byte + 16 * threadIdx.x, {});
    }
  }
};

}  // namespace samebits::cuda
