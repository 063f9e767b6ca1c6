// A panel, the unit of attention's pipelines, is one tile's keys or values in a run of columns: at most 16 KB at any
// head size. It is stored as one or two slabs of 64 swizzled rows, the form that TMA copies write and wgmma reads.
#pragma once

#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/attention/params.h"

namespace samebits::cuda {

// Keys and values each have a producer warp and a ring of their own.
enum Side { kKeys, kValues };

template <class T, class StoredType, int kHeadBucket>
struct PanelShape {
  using Element = T;
  using Stored = StoredType;
  static constexpr bool kFloat8 = sizeof(Stored) == 1;
  static constexpr int kHeadDim = kHeadBucket;
  static constexpr int kPanelColumns = lesser<int>(kHeadDim, 256 / sizeof(T)), kPanels = kHeadDim / kPanelColumns;
  static constexpr int kPanelRowBytes = kPanelColumns * sizeof(Stored), kPanelBytes = kKeyTile * kPanelRowBytes;
  static constexpr int kSlabRowBytes = lesser(kPanelRowBytes, 128), kSlabBytes = kKeyTile * kSlabRowBytes;
  static constexpr int kSlabs = kPanelRowBytes / kSlabRowBytes, kSlabPieces = kSlabRowBytes / 16;
  static constexpr int kMaxStages = 32 * 1024 / kPanelBytes;  // a side; more in flight only queues up in memory

  SAMEBITS_DEVICE static uint32_t offset_of(int key, unsigned piece) {
    return piece / kSlabPieces * kSlabBytes + swizzled<kSlabRowBytes>(key, piece % kSlabPieces);
  }
  // Given the address of (key, piece), that of (key + keys, piece ^ pieces), for `keys` a multiple of 8. With constants
  // this is one instruction, and holds no register across the main loop as offset_of() would.
  SAMEBITS_DEVICE static uint32_t moved(uint32_t address, int keys, int pieces) {
    return (address ^ pieces % kSlabPieces * 16) + pieces / kSlabPieces * kSlabBytes + keys * kSlabRowBytes;
  }
};

// The loaders' part of shared memory. The panels themselves follow the kernel's whole struct.
template <class S>
struct PanelRings {
  RingBarriers<S::kMaxStages> barriers[2];
  alignas(16) float token_scales[2][S::kFloat8 ? S::kMaxStages : 1][S::kFloat8 ? kKeyTile : 4];
  alignas(16) const char* sources[2][kKeyTile];  // of the tile that each loader is copying by pieces; null for zeros
  uint64_t paths[kMaxTreeNodes];                 // path_mask() of a tree's nodes

  // Each producer thread arrives for its plain stores or TMA copies, and again when its other copies have landed.
  SAMEBITS_DEVICE void init(int consumer_warps) {
    if (threadIdx.x < 2 * S::kMaxStages)
      barriers[threadIdx.x % 2].init_stage(threadIdx.x / 2, 2 * kWarp, consumer_warps * kWarp);
    fence_async_proxy();
    __syncthreads();
  }
};

// Base of a kernel's shared-memory struct `Whole`, which must be aligned to 1,024 bytes.
template <class S, class Whole>
struct PanelMemory : PanelRings<S> {
  SAMEBITS_DEVICE const char* panel(int side, int stage) const {
    return reinterpret_cast<const char*>(static_cast<const Whole*>(this) + 1) + (2 * stage + side) * S::kPanelBytes;
  }
  // The panels' memory, before any is loaded.
  SAMEBITS_DEVICE int* scratch() { return reinterpret_cast<int*>(static_cast<Whole*>(this) + 1); }
  static constexpr int bytes(int stages) { return sizeof(Whole) + 2 * stages * S::kPanelBytes; }
};

struct CacheMaps {
  CUtensorMap sides[2];
  int box_keys;  // a power of two that never straddles a page; 0 if TMA copies cannot be used

  template <class S>
  static CacheMaps of(const Backend& backend, const AttentionParams& p) {
    const CacheView& cache = p.cache;
    CacheMaps maps{};
    const int box_keys = keys_per_box(cache);
    const auto describe = [&](Side side, const CacheSide& stored) {
      const HeadRows& rows = stored.rows;
      constexpr int kBytes = sizeof(typename S::Stored);
      return describe_rows(backend, maps.sides[side], rows.data, stored.width * kBytes,
                           {{cache.page_size, rows.row_stride * kBytes},
                            {cache.heads, rows.head_stride * kBytes},
                            {cache.pages, rows.batch_stride * kBytes}},
                           S::kSlabRowBytes, box_keys);
    };

    const bool usable = p.aligned && box_keys * S::kSlabRowBytes >= 1024;
    if (usable && describe(kKeys, cache.k) && describe(kValues, cache.v)) maps.box_keys = box_keys;
    return maps;
  }
};

}  // namespace samebits::cuda
