// What attention's kernels are launched with. runs.h has the order of sums on the GPU, and cpu/attention.cpp that on
// the CPU. Scores are kept in base 2.
#pragma once

#include "ops/attention/runs.h"
#include "ops/cache/params.h"

namespace samebits {

inline constexpr int kKeyTile = 64;
inline constexpr int kCpuLanes = 16;
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxTreeNodes = 64;  // a node's ancestors fit one 64-bit mask
inline constexpr int kUnlimitedKeys = 4 * kMaxPositions;
inline constexpr int kMaxBalancedUnits = 1024;  // every block reads every unit's length
inline constexpr int kCpuRowTile = 32;
inline constexpr int kShortRowTile = 64, kTallRowTile = 128;  // one warp group of the queue kernel, and both
// The least that the decode kernel runs in: what SM86, SM89 and SM120 allow a block.
inline constexpr int kAttentionSharedBytes = 99 * 1024;

// Head sizes are padded with zeros to one of 64, 128, 256 and 512 on the GPU.
SAMEBITS_INLINE constexpr int head_bucket(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}
// The decode kernel's row tiles are 8, 16 and 32, as far as two sets of accumulators fit in registers.
SAMEBITS_INLINE constexpr int max_row_tile(int bucket, bool float32) {
  return float32 || bucket > 256 ? 8 : bucket > 128 ? 16 : 32;
}

// The queue kernel's value columns. Keys of 192 with values of 128, as in DeepSeek's models, have an instance.
inline int queue_value_columns(int64_t key_dim, int64_t value_dim, bool float8) {
  const int bucket = head_bucket(static_cast<int>(greater(key_dim, value_dim)));
  return bucket > 128 && key_dim <= 192 && value_dim <= 128 && !float8 ? 128 : bucket;
}

// The largest power of two of keys that a TMA copy can take without straddling a page.
inline int keys_per_box(const CacheView& cache) {
  return cache.block_table ? lesser(cache.page_size & -cache.page_size, kKeyTile) : kKeyTile;
}

// A unit is one row tile of one sequence; it is run once for each KV head.
enum class AttentionSchedule {
  kWhole,     // a block takes all of a unit's keys
  kSplit,     // every unit is cut into as many parts; a second kernel folds
  kBalanced,  // the kernel reads the lengths and cuts only the units that are long for this batch
  kPrefill,   // whole, on Hopper's queue kernel
  kMixed,     // the queue kernel reads the lengths, and sorts and cuts the work
};
SAMEBITS_INLINE constexpr bool on_queue_kernel(AttentionSchedule schedule) {
  return schedule >= AttentionSchedule::kPrefill;
}

// A row of a partial is its unnormalised values, then its base and its sum of weights, in whole 32-byte sectors.
SAMEBITS_INLINE constexpr int partial_row_floats(int columns) { return columns + 8; }

// Tells the fold kernel which rows a slot of the pool holds.
struct alignas(16) PoolEntry {
  int batch, first_row;  // in q
  int first, count;      // packed rows; no rows for an unused slot
  int first_partial, partials;
  int padding[2];
};

// The workspace of the decode kernel and of the CPU: a directory, then float partials [partial][KV head][row].
struct PartialPool {
  void* data = nullptr;
  int slots = 0, heads = 0;
  int depth = 0;  // partials for each slot, if all the slots are used
  int rows = 0;
  int columns = 0;  // head_bucket() of the head size

  SAMEBITS_INLINE int64_t partial_floats() const { return int64_t{heads} * rows * partial_row_floats(columns); }
  SAMEBITS_INLINE int64_t slot_bytes() const { return sizeof(PoolEntry) + partial_floats() * depth * 4; }
  SAMEBITS_INLINE int64_t bytes() const { return slots * slot_bytes(); }
  SAMEBITS_INLINE PoolEntry* directory() const { return static_cast<PoolEntry*>(data); }
  SAMEBITS_INLINE float* partial(int index, int head, int row) const {
    return reinterpret_cast<float*>(directory() + slots) +
           ((index * heads + head) * rows + row) * partial_row_floats(columns);
  }
};

// The queue kernel's workspace: a head, a list of items, and a pool of the rows of partials.
struct WorkQueue {
  static constexpr int kMaxSequences = 1024, kMaxCutSequences = 128;  // the plan keeps tables of them
  static constexpr int kItemsPerCut =
      256;  // a cut adds no more than these, and one for each item of the whole sequence
  static constexpr int kHeadBytes = 5 * 1024, kItemBytes = 128;

  void* data = nullptr;
  int items = 0, pool_rows = 0;  // that there is room for
  int columns = 0;               // of the kernel's values
  // A tile's time in a block: when every block streams keys from memory, and for a short and a tall row tile.
  float streaming_us = 0, short_us = 0, tall_us = 0;

  SAMEBITS_INLINE int value_halves() const { return ceil_div(columns, 128); }
  SAMEBITS_INLINE int64_t bytes() const {
    return columns == 0
               ? 0
               : kHeadBytes + int64_t{items} * kItemBytes + int64_t{4} * pool_rows * partial_row_floats(columns);
  }
};

// The planner's decisions.
struct AttentionLaunch {
  AttentionSchedule schedule = AttentionSchedule::kWhole;
  Runs runs{};
  Divisor lanes{};  // on the CPU, and for MLA
  Divisor parts{};  // of each unit under the split schedule
  int row_tile = 0, units = 0;
  Divisor units_per_sequence{};  // unless ragged
  Divisor ragged_pitch{};        // even_ragged_pitch()
  int blocks = 0;
  int resident_blocks = 0;                         // how many the device runs at once
  int min_shared_bytes = 0, max_shared_bytes = 0;  // of each
  PartialPool pool;
  WorkQueue queue;

  SAMEBITS_INLINE int64_t workspace_bytes() const { return pool.bytes() + queue.bytes(); }
};

struct AttentionParams {
  DType dtype;
  HeadRows out, q, lse;
  CacheView cache;
  Indices seq_lens, key_starts, row_offsets, parents;
  HeadRows sinks;  // indexed by head alone
  bool float_sinks;
  bool lens_omit_rows;    // seq_lens counts the keys before the new rows
  HeadRows alibi_slopes;  // float, by sequence and head
  int sequences;
  int rows;  // of q
  Divisor group;
  int keys_before, keys_after;  // how far a row sees from its own position
  // A score is dot * score_scale, or tanh(dot * score_scale) * score_cap if score_cap is not 0.
  float score_scale, score_cap;
  bool aligned;      // every row of q and of the caches starts and ends on a multiple of 16 bytes
  bool aligned_out;  // the same for the output
  AttentionLaunch launch;
};

inline constexpr int kMaxMergeParts = 32;  // their views must fit a kernel's 4 KB of arguments

struct MergeAttentionParams {
  DType dtype;
  HeadRows out, lse;
  HeadRows outs[kMaxMergeParts], lses[kMaxMergeParts];
  int parts, head_dim;
  int64_t batch, heads, rows;
};

SAMEBITS_DECLARE_LAUNCHERS(AttentionParams)
SAMEBITS_DECLARE_LAUNCHERS(MergeAttentionParams)

}  // namespace samebits
