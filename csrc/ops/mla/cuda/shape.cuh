// The tensor-core kernels' compile-time sizes, their shared memory, and the messages between their warps.
#pragma once

#include "core/cuda/row_softmax.cuh"
#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/mla/geometry.h"

namespace samebits::cuda {

// 64 rows by 512 float32 columns is half an SM's registers, so two groups of warps share the columns. Group g owns the
// slabs g, g + 2 and so on, so that the ring is freed in about the order in which it is filled.
inline constexpr int kValueGroups = 2;
inline constexpr int kSlabRowBytes = 2 * kSlabColumns;

template <class T, int kValueColumns, bool kOnHopper>
struct MlaShape {
  using Element = T;
  static constexpr bool kWgmma = kOnHopper;
  static constexpr int kRowWarps = mla_row_warps(kWgmma);  // of each role, the loaders too
  static constexpr int kThreads = (2 + kValueGroups) * kRowWarps * kWarp;
  static constexpr int kValueSlabs = kValueColumns / kSlabColumns, kOwnSlabs = kValueSlabs / kValueGroups;
  static constexpr int kPanels = panels_per_tile(kValueColumns);

  // The last of a value group's slabs that may lie in this panel.
  SAMEBITS_DEVICE static constexpr int last_own_slab(int panel) {
    return lesser(((panel + 1) * kPanelSlabs - 1) / kValueGroups, kOwnSlabs - 1);
  }
};

// Chains of one unit, and where their result goes.
struct MlaItem {
  MlaUnit unit;  // no rows: the block has no more work
  int first_chain, end_chain;
  float* state;  // the running total; under the split schedule, the chain's own partial
  int* turns;    // null unless other blocks add to the same total
  bool guess;    // from lengths that may still change: only a hint for L2
};

// From a score warp to the two value warps that have its rows.
struct alignas(16) Handoff {
  enum Kind { kTile, kChainEnd, kStop };

  uint4 weights[4][kWarp];  // TileWeights, by step and thread
  // For each thread's two rows. After a tile: their rescaling factors. At a chain's end: maximum, sum, maximum, sum.
  float4 rows[kWarp / 4];
  Kind kind;
  int chain;
  bool folds, finishes;  // whether `state` holds earlier chains; whether the result is the output
  int batch, first_row;  // in q
  int first, count;      // the warp's packed rows
  float* state;          // the warp's part
  int* turn;             // the first group's, or null
  RingBarriers<1> barriers;
};

// The queries follow this struct, slab by slab, and then the ring of keys.
template <class S>
struct alignas(1024) MlaShared {
  Handoff handoffs[S::kRowWarps];
  RingBarriers<kMaxRingPanels> ring;
  uint64_t found_keys[kMaxRingPanels];  // of a sparse tile, at its first panel's place
  RingBarriers<2> item_barriers;
  MBarrier cleaned;  // where the score warps meet after cleaning a tile
  MlaItem items[2];

  SAMEBITS_DEVICE static int query_slab_bytes(const MlaParams& p) { return p.rows.launch.row_tile * kSlabRowBytes; }
  SAMEBITS_DEVICE uint32_t queries() const { return shared_address(this + 1); }
  SAMEBITS_DEVICE uint32_t panel(const MlaParams& p, int place) const {
    return queries() + 2 * p.rows.launch.row_tile * p.key_dim + place * kLatentPanelBytes;
  }

  // Every loader fills its part of a panel, and every value warp empties it.
  SAMEBITS_DEVICE void init() {
    constexpr int kRole = S::kRowWarps * kWarp;
    if (threadIdx.x < kMaxRingPanels) ring.init_stage(threadIdx.x, 2 * kRole, kValueGroups * kRole);
    if (threadIdx.x < S::kRowWarps) handoffs[threadIdx.x].barriers.init_stage(0, kWarp, kValueGroups * kWarp);
    if (threadIdx.x < 2) item_barriers.init_stage(threadIdx.x, kWarp, 2 * kRole);
    if (threadIdx.x == 0) cleaned.init(kRole);
    fence_async_proxy();
    __syncthreads();
  }

  // Calls body(item) for each item that the block is given. For every score warp and every loader.
  template <class Before, class Body>
  SAMEBITS_DEVICE void for_each_item(Before before, Body body) {
    for (RingCursor at;; at.advance(2)) {
      before(at);
      item_barriers.wait_until_filled(at);
      if (items[at.stage].unit.count == 0) return;
      body(items[at.stage]);
      item_barriers.emptied[at.stage].arrive_as_warp();
    }
  }
};

// The place in the ring that lies `panels` after `place`; `panels` is at most the ring's size.
SAMEBITS_DEVICE int ring_place(const MlaParams& p, int place, int panels) {
  return place + panels - (place + panels >= p.launch.ring_panels ? p.launch.ring_panels : 0);
}

// A warp's part of a stored state: a float4 for each thread and 8 columns, as the accumulators lie, so that every
// access is 512 contiguous bytes. Then the rows' maxima and sums, which each value group keeps for itself.
struct WarpState {
  float4* data;
  int columns;

  SAMEBITS_DEVICE WarpState(float* part, int value_columns)
      : data(reinterpret_cast<float4*>(part)), columns(value_columns) {}
  SAMEBITS_DEVICE float4* values(int column) const { return data + column / 8 * kWarp + lane_id(); }
  SAMEBITS_DEVICE float4* header(int group) const { return data + columns / 8 * kWarp + 8 * group + lane_id() / 4; }
};

SAMEBITS_DEVICE float4 empty_header() { return {-INFINITY, 0, -INFINITY, 0}; }

// Joins the state of later keys to that of earlier ones, for a thread's two rows.
struct TwoRowFold {
  Fold upper, lower;

  SAMEBITS_DEVICE TwoRowFold(float4 earlier_header, float4 later_header)
      : upper(earlier_header.x, later_header.x), lower(earlier_header.z, later_header.z) {}
  SAMEBITS_DEVICE float4 header(float4 earlier, float4 later) const {
    return {upper.max, upper(earlier.y, later.y), lower.max, lower(earlier.w, later.w)};
  }
  SAMEBITS_DEVICE float4 values(float4 earlier, float4 later) const {
    return {upper(earlier.x, later.x), upper(earlier.y, later.y), lower(earlier.z, later.z), lower(earlier.w, later.w)};
  }
};

struct LatentMaps {
  CUtensorMap content, rotary;
  int box_keys;  // a power of two that never straddles a page; 0 if TMA copies cannot be used

  static LatentMaps of(const Backend& backend, const MlaParams& p, int least_box_keys) {
    const LatentView& cache = p.sources[0].cache;
    LatentMaps maps{};
    const int box_keys = keys_per_box(p.rows.cache);
    const auto describe = [&](CUtensorMap& map, const LatentPart& part, int columns) {
      const std::initializer_list<Axis> axes{
          {cache.page_size, part.row_stride}, {1, 0}, {p.rows.cache.pages, part.page_stride}};
      return columns == 0 || describe_rows(backend, map, part.data, 2 * columns, axes, kSlabRowBytes, box_keys);
    };
    const bool usable = !p.sparse && cache.aligned && !cache.content.is_float8() && box_keys >= least_box_keys;
    if (usable && describe(maps.content, cache.content, p.value_dim()) &&
        describe(maps.rotary, cache.rotary, p.key_dim - p.value_dim())) {
      maps.box_keys = box_keys;
    }
    return maps;
  }

  // Under left padding, a sequence's boxes may not line up with the pages.
  SAMEBITS_DEVICE bool serve(const MlaParams& p, const Sequence& sequence) const {
    return kHasTensorCopies && box_keys != 0 && !(p.rows.cache.block_table && sequence.start & (box_keys - 1));
  }
};

}  // namespace samebits::cuda
