// The shapes of linear's GPU kernels, which the planner and the kernels must agree on.
//
// Order of sums in 16 bits: the input axis is cut into at most 8 slices of equal width, a multiple of 64. A slice is
// one chain of tensor-core steps of 16 consecutive inputs, ascending. Slices are added left to right, and the bias
// comes last. The cut depends on the number of inputs alone, and every kernel repeats it.
#pragma once

#include <utility>

#include "ops/linear/packing.h"

namespace samebits {

inline constexpr int kMaxLinearExtent = 1 << 28;  // byte offsets within a row fit an int
inline constexpr int kMaxSlices = 8;
inline constexpr int kChunkBytes = 2 * kInputChunk;

SAMEBITS_INLINE int chunks_per_slice(int inputs) { return ceil_div(inputs, kMaxSlices * kInputChunk); }

enum class LinearKernel { kResident, kResidentInt4, kWgmma, kFewRows, kManyRows, kFloat32, kCpu };

inline constexpr int kFewRows = 16;           // the most that the resident kernel takes, or few_rows in one read
inline constexpr int kManyRowsOutputs = 128;  // of a block

// The resident kernel streams two chunks of a fragment at each step. The fragments of a pass share one read of x.
inline constexpr int kStepChunks = 2, kPassFragments = 4;
inline constexpr int kMaxResidentStages = 6, kResidentHeaderBytes = 1024;

// Of one block. A matrix that half of the SMs can hold whole, in 4 steps, leaves the others to the next call's weights.
inline int resident_fragments(int outputs, int inputs, int sm_count) {
  const int fragments = ceil_div(outputs, kFragment), on_half = ceil_div(fragments, ceil_div(sm_count, 2));
  const bool fits = int64_t{on_half} * ceil_div(chunks_per_slice(inputs), kStepChunks) <= 4;
  return fits ? on_half : ceil_div(fragments, sm_count);
}

// The resident_int4 kernel. With more rows, waiting for all of x costs more than the kernel gains. A step has at
// most 64 bytes of scales for each half of a chunk.
inline constexpr int kInt4Rows = 3, kInt4Teams = 2, kInt4StepChunks = 4;
inline constexpr int kInt4StepBytes = kInt4StepChunks * (fragment_bytes(WeightFormat::kInt4) + 2 * 64);

struct ResidentInt4 {
  int fragments;           // of a block
  int round_fragments;     // that each team multiplies before their slices are added
  int stages;              // of each warp's ring
  int x_pitch;             // in bytes
  int least_shared_bytes;  // keeps a second block off the SM

  // Of x and of a round's sums.
  int other_bytes(int rows) const {
    return rows * (x_pitch + round_fragments * kInt4Teams * kMaxSlices * kFragment * 4);
  }
};

// The few_rows kernel. Dense weights have one fragment, and at most kFewRows rows.
inline constexpr int kMaxFewRowsFragments = 4, kMaxFewRowsTile = 32, kMaxFewRowsStages = 8;
inline constexpr int kStagedScalesBytes = 128;  // of a packed fragment's chunk: 8 pairs of outputs, each with 4 words

SAMEBITS_INLINE constexpr int staged_fragment_bytes(WeightFormat format) {
  return fragment_bytes(format) + (format == WeightFormat::kDense ? 0 : kStagedScalesBytes);
}

struct FewRowsTiling {
  int fragments, rows;     // of a block: 1, 2 or 4; and 8, 16 or 32
  int live_rows;           // the most that a block really has
  int stages;              // of each warp's ring
  int least_shared_bytes;  // keeps more blocks off an SM

  SAMEBITS_INLINE int outputs() const { return fragments * kFragment; }
  // A stage is a chunk of the weights, then a chunk of each row of x.
  SAMEBITS_INLINE int stage_bytes(WeightFormat format) const {
    return fragments * staged_fragment_bytes(format) + live_rows * kChunkBytes;
  }
  int shared_bytes(WeightFormat format) const {
    return greater(kMaxSlices * stages * stage_bytes(format), least_shared_bytes);
  }
};

// One of the two kernels that serve any GPU and layout.
struct PortableTiling {
  int many_rows;  // of that kernel's tile, 64 or 128; or 0 for few_rows
  FewRowsTiling few_rows;
};

// The wgmma kernel has an instance for each of these row counts of a tile. A thread holds two accumulators for every
// two rows, a slice's and the total, and that sets the largest.
using DenseTileRows =
    std::integer_sequence<int, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 112, 128, 144, 160, 176, 192>;
using PackedTileRows = std::integer_sequence<int, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176>;

inline constexpr int kGroupOutputs = 64, kMaxGroups = 2;  // a warp group multiplies 64 outputs by the tile's rows
inline constexpr int kMaxWgmmaStages = 24, kWgmmaHeaderBytes = 1024;
inline constexpr int kBandRowTiles = 8;  // the clusters' row tiles that run side by side, and share weights through L2

// How many registers an instance's threads need, which decides how many of its blocks an SM can hold.
enum class Registers { kFew, kSome, kMost };  // up to 96, up to 168, and more, which they take from the producers
SAMEBITS_INLINE constexpr Registers registers_for(WeightFormat format, int tile_rows) {
  const int held = tile_rows + (format == WeightFormat::kDense ? 0 : 24);
  return held <= 64 ? Registers::kFew : held <= 128 ? Registers::kSome : Registers::kMost;
}
SAMEBITS_INLINE constexpr int producer_threads(Registers registers) { return registers == Registers::kMost ? 128 : 64; }

// One warp group's weights in a stage. Packed ones come with the one or two records of their chunk.
SAMEBITS_INLINE constexpr int group_stage_bytes(WeightFormat format) {
  return block_bytes(format) + (format == WeightFormat::kDense ? 0 : 2 * kLongRecord);
}

// With short tiles, a stage of one chunk is bound by the latency of its barriers, so it may hold two.
inline constexpr int kMostRowsInPairs = 96;
// Split in two, the second block keeps the first one's total and two of its own four slices in shared memory.
inline constexpr int kHalvesSlots = 3, kMostRowsInHalves = 160;

struct WgmmaTiling {
  int groups, rows;  // of a block's tile
  int live_rows;     // those that it copies and stores, the same in every tile, since TMA is slow to fill in zeros
  // A cluster is row_blocks x output_blocks x split blocks. Each is a power of two, and their product at most 8.
  int row_blocks;               // take the same weights, which TMA multicasts to them
  int output_blocks;            // take the same x
  int split;                    // share out the slices
  int row_tiles, output_tiles;  // counted in clusters
  Divisor band_tiles;           // of kBandRowTiles row tiles
  Divisor last_band_rows;       // the row tiles that whole bands leave over
  int clusters, idle_clusters;  // in the grid
  int stages, stage_chunks;
  int chunk_bytes;  // a chunk of x, and then of the weights
  int stage_bytes;
  int staging;                   // where finished tiles wait for TMA, from the ring's start. At 0 they reuse the ring
  int neighbours, shared_bytes;  // the blocks that an SM can hold, and what each takes
  int prefetched_chunks;         // of a block's first weights, while the kernel in front still runs

  SAMEBITS_INLINE int outputs() const { return groups * kGroupOutputs; }
  SAMEBITS_INLINE int sharers() const { return row_blocks * output_blocks; }
  SAMEBITS_INLINE int cluster_blocks() const { return sharers() * split; }
  // The floats in a row of one slice's sums, padded against bank conflicts.
  SAMEBITS_INLINE int sums_pitch() const { return outputs() + 4; }
};

struct LinearChoice {
  LinearKernel kernel;
  PortableTiling portable{};  // also what Hopper's kernels give way to, for strides that TMA cannot follow
  WgmmaTiling tiling{};
  ResidentInt4 resident_int4{};

  bool is_resident() const { return kernel == LinearKernel::kResident || kernel == LinearKernel::kResidentInt4; }
  bool needs_hopper() const { return is_resident() || kernel == LinearKernel::kWgmma; }
};

}  // namespace samebits
