// A panel, the unit of attention's pipelines, is one tile's keys or values in a stretch of columns. It is stored as
// slabs of 64 swizzled rows, the form that TMA copies write and wgmma reads.
#pragma once

#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/attention/params.h"

namespace samebits::cuda {

// Keys and values each have a producer warp and a ring of their own.
enum Side { kKeys, kValues };

// Of keys, and of values, from one block: more would only queue up in memory. A block also asks L2 for as many before
// its turn, which is about what memory can deliver until its first loads.
inline constexpr int kBytesInFlight = 32 * 1024;

// Each producer thread arrives for its plain stores or TMA copies, and again when its other copies have landed.
inline constexpr int kLoaderArrivals = 2 * kWarp;

struct alignas(16) LoaderMemory {
  Place places[2 * kWarp];        // PlaceWindow's
  const char* sources[kKeyTile];  // of a tile that is being copied by pieces; null for zeros
};

template <class StoredType, int kColumns>
struct Panel {
  using Stored = StoredType;
  static constexpr int kRowBytes = kColumns * sizeof(Stored), kBytes = kKeyTile * kRowBytes;
  static constexpr int kSlabRowBytes = lesser(kRowBytes, 128), kSlabBytes = kKeyTile * kSlabRowBytes;
  static constexpr int kSlabs = kRowBytes / kSlabRowBytes, kSlabPieces = kSlabRowBytes / 16;

  SAMEBITS_DEVICE static uint32_t offset_of(int key, unsigned piece) {
    return piece / kSlabPieces * kSlabBytes + swizzled<kSlabRowBytes>(key, piece % kSlabPieces);
  }
  // Given the address of (key, piece), that of (key + keys, piece ^ pieces), for `keys` a multiple of 8. With constants
  // this is one instruction, and holds no register across the main loop as offset_of() would.
  SAMEBITS_DEVICE static uint32_t moved(uint32_t address, int keys, int pieces) {
    return (address ^ pieces % kSlabPieces * 16) + pieces / kSlabPieces * kSlabBytes + keys * kSlabRowBytes;
  }
};

struct CacheMaps {
  CUtensorMap sides[2];
  int box_keys;   // a power of two that never straddles a page; 0 if TMA copies cannot be used
  int page_step;  // 0 if all sequences lie in one view of the keys, as packed ones do; else 1

  template <class Layout>
  static CacheMaps of(const Backend& backend, const AttentionParams& p) {
    const CacheView& cache = p.cache;
    CacheMaps maps{};
    maps.page_step = cache.block_table || cache.k.rows.batch_stride != 0 || cache.v.rows.batch_stride != 0;
    const int box_keys = keys_per_box(cache);
    const auto describe = [&](Side side, const CacheSide& stored) {
      const HeadRows& rows = stored.rows;
      constexpr int kBytes = sizeof(typename Layout::Stored);
      return describe_rows(backend, maps.sides[side], rows.data, stored.width * kBytes,
                           {{cache.page_size, rows.row_stride * kBytes},
                            {cache.heads, rows.head_stride * kBytes},
                            {maps.page_step ? cache.pages : 1, rows.batch_stride * kBytes}},
                           Layout::kSlabRowBytes, box_keys);
    };

    const bool usable = p.aligned && box_keys * Layout::kSlabRowBytes >= 1024;
    if (usable && describe(kKeys, cache.k) && describe(kValues, cache.v)) maps.box_keys = box_keys;
    return maps;
  }
};

}  // namespace samebits::cuda
