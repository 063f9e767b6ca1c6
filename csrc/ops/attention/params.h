// Attention's order of sums, on both backends: keys are cut into tiles of 64 by position; tile t belongs to lane
// t % lanes; a lane is one online-softmax chain over its tiles, ascending; lanes are folded left to right, and the
// sink comes last. Scores are kept in base 2. A schedule only decides who runs which lanes.
#pragma once

#include "ops/cache/params.h"

namespace samebits {

inline constexpr int kKeyTile = 64;
inline constexpr int kDefaultLanes = 16;  // with 8 KV heads, one sequence fills 128 SMs
inline constexpr int kMaxLanes = 256;
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxTreeNodes = 64;  // a node's ancestors fit one 64-bit mask
inline constexpr int kUnlimitedKeys = 4 * kMaxPositions;
inline constexpr int kMaxBalancedUnits = 1024;  // every block reads every unit's length
inline constexpr int kCpuRowTile = 32;
inline constexpr int kPrefillRowTile = 128;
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

// The largest power of two of keys that a TMA copy can take without straddling a page.
inline int keys_per_box(const CacheView& cache) {
  return cache.block_table ? lesser(cache.page_size & -cache.page_size, kKeyTile) : kKeyTile;
}

// A unit is one row tile of one sequence; it is run once for each KV head.
enum class AttentionSchedule {
  kWhole,     // one block runs all of a unit's lanes
  kSplit,     // one block a lane; a second kernel folds
  kBalanced,  // the kernel reads the lengths and splits only the units that are long for this batch
  kPrefill,   // whole, on Hopper's wgmma kernel
};

// Tells the fold kernel which rows a slot of the pool holds.
struct alignas(16) PoolEntry {
  int batch, first_row;  // in q
  int first, count;      // packed rows; no rows for an unused slot
  int first_lane;        // its partial includes the lanes before it
  int padding[3];
};

// The workspace: a directory, then float partials [slot][KV head][lane][row]. A partial is a row's unnormalised
// values followed by its maximum and its sum of weights.
struct PartialPool {
  void* data = nullptr;
  int slots = 0, heads = 0, lanes = 0, rows = 0;
  int columns = 0;  // head_bucket() of the head size

  SAMEBITS_INLINE static constexpr int row_floats_for(int columns) { return columns + 8; }  // whole 32-byte sectors
  SAMEBITS_INLINE int row_floats() const { return row_floats_for(columns); }
  SAMEBITS_INLINE int64_t lane_floats() const { return int64_t{rows} * row_floats(); }
  SAMEBITS_INLINE int64_t slot_bytes() const { return sizeof(PoolEntry) + lane_floats() * heads * lanes * 4; }
  SAMEBITS_INLINE int64_t bytes() const { return slots * slot_bytes(); }
  SAMEBITS_INLINE PoolEntry* directory() const { return static_cast<PoolEntry*>(data); }
  SAMEBITS_INLINE float* partial(int slot, int head, int lane, int row) const {
    const int64_t chain = (int64_t{slot} * heads + head) * lanes + lane;
    return reinterpret_cast<float*>(directory() + slots) + chain * lane_floats() + row * row_floats();
  }
};

// The planner's decisions.
struct AttentionLaunch {
  AttentionSchedule schedule = AttentionSchedule::kWhole;
  Divisor lanes{};
  int row_tile = 0, units = 0;
  Divisor units_per_sequence{};  // unless ragged
  Divisor ragged_pitch{};        // even_ragged_pitch()
  int blocks = 0;
  int resident_blocks = 0;                         // how many the device runs at once
  int min_shared_bytes = 0, max_shared_bytes = 0;  // of each
  PartialPool pool;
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
  bool aligned;  // every row of q and of the caches starts and ends on a multiple of 16 bytes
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
