// The tensor-core kernels' compile-time sizes and their shared memory.
#pragma once

#include "core/cuda/row_softmax.cuh"
#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/mla/cuda/split_plan.cuh"

namespace samebits::cuda {

// 64 rows by 512 float32 columns is half an SM's registers, so two groups of warps share the columns. Group g owns the
// slabs g, g + 2 and so on, so that the ring is freed in about the order in which it is filled.
inline constexpr int kValueGroups = 2;
inline constexpr int kSlabRowBytes = 2 * kSlabColumns;

// `Messages` is what the score warps hand to the value warps.
template <class T, int kValueColumns, bool kOnHopper, class Messages>
struct MlaShape {
  using Element = T;
  using Handoffs = Messages;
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

// The queries follow this struct, slab by slab, and then the ring of keys.
template <class S>
struct alignas(1024) MlaShared {
  typename S::Handoffs handoffs;
  RingBarriers<kMaxRingPanels> ring;
  uint64_t found_keys[kMaxRingPanels];  // of a sparse tile, at its first panel's place
  RingBarriers<2> item_barriers;
  MBarrier cleaned;  // where the score warps meet after cleaning a tile
  MlaItem items[2];
  GuessedPlan guessed;

  SAMEBITS_DEVICE static int query_slab_bytes(const MlaParams& p) { return p.rows.launch.row_tile * kSlabRowBytes; }
  SAMEBITS_DEVICE uint32_t queries() const { return shared_address(this + 1); }
  SAMEBITS_DEVICE uint32_t panel(const MlaParams& p, int place) const {
    return queries() + 2 * p.rows.launch.row_tile * p.key_dim + place * kLatentPanelBytes;
  }

  // Every loader fills its part of a panel, and every value warp empties it.
  SAMEBITS_DEVICE void init() {
    constexpr int kRole = S::kRowWarps * kWarp;
    if (threadIdx.x < kMaxRingPanels) ring.init_stage(threadIdx.x, 2 * kRole, kValueGroups * kRole);
    handoffs.init(threadIdx.x - kWarp);
    if (const unsigned i = threadIdx.x - 2 * kWarp; i < 2) item_barriers.init_stage(i, kWarp, 2 * kRole);
    if (threadIdx.x == 3 * kWarp) cleaned.init(kRole);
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

// A value warp's way through the ring.
template <class S>
class ValueSlabs {
 public:
  SAMEBITS_DEVICE ValueSlabs(const MlaParams& p, MlaShared<S>& shared, int group)
      : p_(p), shared_(shared), group_(group) {}

  // Of the group's slab `own` in the present tile.
  SAMEBITS_DEVICE uint32_t address(int own) const {
    const int slab = own * kValueGroups + group_, first = own * kValueGroups / kPanelSlabs;
    const int panel = first + (slab >= (first + 1) * kPanelSlabs);
    return shared_.panel(p_, ring_place(p_, place_, panel)) + (slab - panel * kPanelSlabs) * kLatentSlabBytes;
  }
  // Says that the slabs up to `own` have been read.
  SAMEBITS_DEVICE void release(int own) const {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      if (own == S::last_own_slab(panel)) shared_.ring.emptied[ring_place(p_, place_, panel)].arrive_as_warp();
    }
  }
  SAMEBITS_DEVICE void next_tile() { place_ = ring_place(p_, place_, S::kPanels); }

 private:
  const MlaParams& p_;
  MlaShared<S>& shared_;
  const int group_;
  int place_ = 0;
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
