// What MLA's kernels are launched with. runs.h has the order of sums on the GPU, and cpu/chains.h that on the CPU.
#pragma once

#include "ops/attention/params.h"
#include "ops/mla/latent_cache.h"
#include "ops/mla/runs.h"

namespace samebits {

inline constexpr int kMlaCpuLanes = 32;
SAMEBITS_INLINE constexpr int mla_cpu_run(bool sparse) { return sparse ? 2 : 4; }

// The tensor-core kernels. A slab is 64 keys by 64 columns in 16 bits. The ring of keys is filled and freed in panels
// of three slabs, a third of the largest tile.
inline constexpr int kSlabColumns = 64, kLatentSlabBytes = 2 * kKeyTile * kSlabColumns, kWarpRows = 16;
inline constexpr int kPanelSlabs = 3, kLatentPanelBytes = kPanelSlabs * kLatentSlabBytes, kMaxRingPanels = 8;
SAMEBITS_INLINE constexpr int panels_per_tile(int value_dim) { return value_dim / kSlabColumns / kPanelSlabs + 1; }
SAMEBITS_INLINE constexpr int mla_row_warps(bool wgmma) { return wgmma ? 4 : 2; }
// Shared memory other than the queries and the ring.
SAMEBITS_INLINE constexpr int mla_fixed_shared_bytes(bool wgmma, int narrow_rows) {
  return 1024 * (narrow_rows == 32 ? 21 : narrow_rows == 16 ? 12 : wgmma ? 11 : 7);
}
inline constexpr int kMaxNarrowRows = 32;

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

// A job is the packed rows that share keys: a sequence's, or in a sparse call one query row's. A job may be cut between
// runs. Under the split schedule a thread of a warp plans each job, and under the balanced one a thread of a block.
inline constexpr int kMaxSplitJobs = 32, kMaxBalancedJobs = 1024, kMaxBalancedMlaUnits = 4096;
// A cut job's later parts are at least this fraction of a block's share of the work.
inline constexpr int kPartsInShare = 8;

struct MlaLaunch {
  MlaKernel kernel = MlaKernel::kCpu;
  bool narrow = false;  // the wgmma kernel whose rows are the right operand
  MlaRuns runs{};
  int jobs = 0;
  int ring_panels = 0, shared_bytes = 0;
  // After the partials in the queue's pool: a row tile for each block, where it totals the runs of an uncut unit.
  int total_rows = 0;
};

struct MlaParams {
  // Rows, lengths, masks, outputs and the launch, as for attention with one KV head of the values' size. `cache` gives
  // only the places of dense keys. In a sparse call, launch.units_per_sequence counts the units of one query row.
  AttentionParams rows;
  DType q_dtype;
  HeadRows q_scale;     // float; null means 1
  HeadRows max_logits;  // float, if wanted: each row's largest score in natural units, without the sink
  bool lse_omits_sink;  // the sink still weighs on the output
  int key_dim;
  bool sparse;
  KeySource sources[2];  // the second is the extra cache
  MlaLaunch launch;

  SAMEBITS_INLINE int value_dim() const { return rows.cache.v.width; }
};

SAMEBITS_DECLARE_LAUNCHERS(MlaParams)

}  // namespace samebits
