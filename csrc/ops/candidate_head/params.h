#pragma once

#include "core/backends.h"
#include "core/candidate_key.h"
#include "samebits/candidate_head.h"

namespace samebits {

inline constexpr int kMaxCandidates = 256;
inline constexpr int kFirstBucket = 8, kLastBucket = 64;  // the tensor core's short side; 32 accumulators a thread
inline constexpr int kLeastWgmmaBucket = 32;
inline constexpr int kHeadThreads = 256;  // of a block that selects: one for each candidate, and one for each list
inline constexpr int kHeadWarps = kHeadThreads / 32;
inline constexpr int kMaxLists = kHeadThreads;
inline constexpr int kWarpTokens = 16;  // a warp's rows of a tile of `up`: the tensor core's long side
inline constexpr int kNarrowTile = kWarpTokens * kHeadWarps, kWideTile = 2 * kNarrowTile;  // the pilot's is narrow
inline constexpr int kUpChunkBytes = 128;   // of a row, in one stage: a cache line
inline constexpr int kPanelRowBytes = 128;  // the projected rows lie in panels of 64 columns, as wgmma takes them
inline constexpr int kMinUpStages = 2, kMaxUpStages = 4, kMaxSlots = kMaxUpStages + 1;
inline constexpr int kUpStageBytes = kWarpTokens * kUpChunkBytes;  // of one warp
inline constexpr int kInt4Group = 64;
inline constexpr int kMaxLeaders = 2048;  // of all the lists of one row
inline constexpr int kRadixBins = 256;
inline constexpr int kRescoreBlocksPerSm = 4;  // 64 registers a thread

inline constexpr int kHeadSharedBytes = 80 << 10;  // enough for every stage of a pass of 8 rows
inline constexpr int kMaxCluster = 8;              // the largest portable size
inline constexpr int kCpuHeadSlice = 1024;         // four widened slices stay in L1

// The tiles whose scores a shortlist block keeps in registers.
SAMEBITS_INLINE constexpr int held_tiles(int bucket) { return bucket == kFirstBucket ? 6 : bucket == 16 ? 4 : 2; }

enum class UpFormat { kPlain, kInt8, kInt4 };

// How one stage of the GPU's shortlist holds its chunk of `up` and of the projected rows.
struct UpChunk {
  int per_word;  // values in 32 bits

  SAMEBITS_INLINE constexpr explicit UpChunk(UpFormat format)
      : per_word(format == UpFormat::kPlain  ? 2
                 : format == UpFormat::kInt8 ? 4
                                             : 8) {}
  SAMEBITS_INLINE constexpr int columns() const { return kUpChunkBytes / 4 * per_word; }
  SAMEBITS_INLINE constexpr int row_bytes(int rank) const { return rank / per_word * 4; }
  SAMEBITS_INLINE constexpr int groups() const { return per_word == 8 ? columns() / kInt4Group : 0; }
  SAMEBITS_INLINE constexpr int scale_bytes() const { return kWarpTokens * groups() * 4; }  // of one warp's stage
  SAMEBITS_INLINE constexpr int projected_bytes(int rows) const { return 2 * columns() * rows; }
};

// Byte offsets in a shortlist block's shared memory, which begins with the projected rows.
struct ShortlistMemory {
  int barriers, scales, stages, survivors, floors, margins, counts, bins, bytes;
  bool projected_stays;  // every chunk of the projected rows has a slot of its own, so they are loaded once
};

// What a block says about its list for one row.
struct alignas(16) ListHeader {
  CandidateKey best_follower;  // no entry but the leaders is better
  int count;
};

// Byte offsets in the workspace, which begins with the projected rows.
struct HeadWorkspace {
  int64_t arranged, group_maxima, maxima, floors, headers, leaders, lists, bytes;
};

struct SelectMemory {
  alignas(16) uint32_t bins[kRadixBins];
  uint32_t least[kHeadWarps], most[kHeadWarps];
};

struct RescoreMemory {
  static constexpr int kStagedColumns = 4096;  // a longer hidden row is read from global memory
  static constexpr int kMaxFollowers = 512;

  alignas(16) uint16_t hidden[kStagedColumns];
  SelectMemory select;
  union {
    CandidateKey followers[kMaxFollowers];
    CandidateKey sorted[kMaxCandidates];
  };
  CandidateKey logits[kMaxCandidates];
  int ids[kMaxCandidates];
  struct {
    int list, count;
  } opened[kMaxLists];
  bool is_open[kMaxLists];
  int opened_count, follower_count, id_count;
};

// Everything that the planner decides for one pass.
struct HeadLaunch : CandidateHeadBucket {
  ShortlistMemory memory;
  HeadWorkspace layout;
  int pilot_stages;
  int arranged_columns;  // the rank, in whole chunks
  bool evict_first, clusters, wgmma;
  bool by_linear;  // whether linear() has projected the rows
};

// A matrix with a last stride of 1.
struct ByteRows {
  void* data;
  int64_t stride;  // in bytes

  template <class T = char>
  SAMEBITS_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + index * stride);
  }
};

// One pass.
struct CandidateHeadParams {
  DType dtype;
  UpFormat format;
  ByteRows ids, log_probs, hidden, down, up, up_scale, lm_head;
  ByteRows projected;  // `hidden` itself if `down` is null
  int rows, hidden_size, vocab, rank, candidates;
  bool up_aligned;  // to 16 bytes; int4 rows may have only 8
  HeadLaunch launch;
  char* workspace;

  template <class T>
  SAMEBITS_INLINE T* scratch(int64_t offset, int row, int per_row) const {
    return reinterpret_cast<T*>(workspace + offset) + int64_t{row} * per_row;
  }
  SAMEBITS_INLINE char* arranged() const { return workspace + launch.layout.arranged; }
  SAMEBITS_INLINE uint32_t* group_maxima(int group) const {
    return scratch<uint32_t>(launch.layout.group_maxima, group, launch.rows);
  }
  SAMEBITS_INLINE int pilot_maxima() const { return launch.pilot_tiles * kHeadWarps; }
  SAMEBITS_INLINE float* maxima(int row) const { return scratch<float>(launch.layout.maxima, row, pilot_maxima()); }
  SAMEBITS_INLINE CandidateKey& floor(int row) const { return *scratch<CandidateKey>(launch.layout.floors, row, 1); }
  SAMEBITS_INLINE ListHeader& header(int row, int block) const {
    return scratch<ListHeader>(launch.layout.headers, row, launch.blocks)[block];
  }
  SAMEBITS_INLINE CandidateKey* leaders(int row, int block) const {
    return scratch<CandidateKey>(launch.layout.leaders, row * launch.blocks + block, launch.leaders);
  }
  SAMEBITS_INLINE CandidateKey* list(int row, int block) const {
    return scratch<CandidateKey>(launch.layout.lists, row * launch.blocks + block, launch.capacity);
  }
};

SAMEBITS_DECLARE_LAUNCHERS(CandidateHeadParams)

}  // namespace samebits
