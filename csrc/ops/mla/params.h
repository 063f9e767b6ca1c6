// MLA's order of sums, on both backends: keys are cut into tiles of 64, by position or by their place in a list of
// indices; tile t belongs to lane (t / run) % lanes; a lane is one online-softmax chain over its tiles, ascending, the
// extra cache's last; lanes are folded left to right, and the sink comes last. A schedule only decides who runs what.
//
// A fold moves 2 KB a row, which for 64 rows takes as long as a tile does. So a lane takes a run of tiles at a time.
#pragma once

#include "ops/attention/params.h"
#include "ops/mla/latent_cache.h"

namespace samebits {

// The defaults suit a small batch, where latency counts: 8,192 keys fill the lanes, and 2,048 indices half of them.
inline constexpr int kDenseRun = 4, kSparseRun = 2;
inline constexpr int kDefaultMlaLanes = 32, kMaxMlaLanes = 256;

// The tensor-core kernels. A slab is 64 keys by 64 columns in 16 bits. The ring of keys is filled and freed in panels
// of three slabs, a third of the largest tile.
inline constexpr int kSlabColumns = 64, kLatentSlabBytes = 2 * kKeyTile * kSlabColumns, kWarpRows = 16;
inline constexpr int kPanelSlabs = 3, kLatentPanelBytes = kPanelSlabs * kLatentSlabBytes, kMaxRingPanels = 8;
SAMEBITS_INLINE constexpr int panels_per_tile(int value_dim) { return value_dim / kSlabColumns / kPanelSlabs + 1; }
SAMEBITS_INLINE constexpr int mla_row_warps(bool wgmma) { return wgmma ? 4 : 2; }
// Shared memory other than the queries and the ring.
SAMEBITS_INLINE constexpr int mla_fixed_shared_bytes(bool wgmma) { return 2560 * mla_row_warps(wgmma); }

enum class MlaKernel { kMma, kWgmma, kFma, kCpu };

// A [B, n, topk] index tensor.
struct RowIndices {
  Indices first;  // of batch 0
  int64_t batch_bytes = 0;

  SAMEBITS_INLINE explicit operator bool() const { return static_cast<bool>(first); }
  SAMEBITS_INLINE Indices of_batch(int batch) const {
    return {
        static_cast<const char*>(first.data) + batch * batch_bytes, {first.strides[0], first.strides[1]}, first.wide};
  }
};

// A cache, and for a sparse call the keys that are taken from it.
struct KeySource {
  LatentView cache;
  RowIndices indices, positions;
  Indices counts;
  bool counts_per_row = false;
  int topk = 0;
};

// The balanced schedule's list of work, which a kernel of its own writes first.
struct MlaQueue {
  static constexpr int kMaxSlots = 256, kTurns = 8;  // a turn for each value warp
  int next;                                          // the first item that no block has taken
  int whole;                                         // how many units are not split
  int split_first;                                   // whether chains are taken before whole units
  int order[kMaxBalancedUnits];                      // the whole units, longest first, then the split ones
  int turns[kMaxSlots * kTurns];                     // how many chains a split unit's total holds
  int padding[29];                                   // to a multiple of 128 bytes
};

// The GPU's workspace: the queue, if any, then softmax states of one row tile each, laid out as the accumulators are.
struct MlaWorkspace {
  char* data = nullptr;
  int queue_bytes = 0;
  int row_warps = 0, columns = 0;
  int block_states = 0;  // running totals, one a block
  int unit_states = 0;   // split: one for each chain of each unit; balanced: a running total for each split unit

  SAMEBITS_INLINE static constexpr int warp_floats(int columns) { return kWarpRows * (columns + 4); }
  SAMEBITS_INLINE int64_t state_floats() const { return row_warps * warp_floats(columns); }
  SAMEBITS_INLINE int64_t bytes() const {
    return queue_bytes + (int64_t{block_states} + unit_states) * state_floats() * 4;
  }
  SAMEBITS_INLINE MlaQueue* queue() const { return reinterpret_cast<MlaQueue*>(data); }
  SAMEBITS_INLINE float* block_state(int block) const {
    return reinterpret_cast<float*>(data + queue_bytes) + block * state_floats();
  }
  SAMEBITS_INLINE float* unit_state(int index) const { return block_state(block_states + index); }
};

struct MlaLaunch {
  MlaKernel kernel = MlaKernel::kCpu;
  Divisor run{};
  int max_chains = 0;  // of any unit
  int ring_panels = 0, shared_bytes = 0;
  MlaWorkspace workspace;
};

struct MlaParams {
  // Rows, lengths, masks, outputs and the launch, as for attention with one KV head of the values' size. `cache` gives
  // only the places of dense keys. In a sparse call, launch.units_per_sequence counts the units of one query row.
  AttentionParams rows;
  DType q_dtype;
  HeadRows q_scale;  // float; null means 1
  int key_dim;
  bool sparse;
  KeySource sources[2];  // the second is the extra cache
  MlaLaunch launch;

  SAMEBITS_INLINE int value_dim() const { return rows.cache.v.width; }
};

SAMEBITS_DECLARE_LAUNCHERS(MlaParams)

}  // namespace samebits
