// A tile of an aligned float8 cache is copied into its panels as it is stored, and later widened where it lies.
//
// A thread's 16 bytes land in the first of the two pieces that they will fill, so no thread waits for another. Loading
// them into registers would expose each load's latency: a loader has few, and all its loads share one scoreboard.
#pragma once

#include "ops/mla/cuda/key_rows.cuh"

namespace samebits::cuda {

template <class S>
class Float8Tile {
 public:
  SAMEBITS_DEVICE Float8Tile(RingFiller<S>& ring, const LatentView& cache) : ring_(ring), rows_{ring}, cache_(cache) {}

  // Starts one group of copies, into the panels from `at` on. The warp stalls for most of the time that they take.
  SAMEBITS_DEVICE void fetch(Place place, RingCursor at) const {
    const Sources content = rows_.sources_of(cache_.content, place);
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel, at.advance(ring_.p.launch.ring_panels)) {
      ring_.shared.ring.wait_until_empty(at);
      const uint32_t target = ring_.shared.panel(ring_.p, at.stage);
      if (panel == 0) fetch_scales(target, place);
      ring_.for_each_slab(
          panel, target, [&](uint32_t slab, int index) { fetch_slab(slab, content, index); },
          [&](uint32_t slab) {
            const Sources rotary = rows_.sources_of(cache_.rotary, place);
            if (cache_.rotary.is_float8()) fetch_slab(slab, rotary, 0);
            if (cache_.rotary.dtype == ring_.p.rows.dtype) rows_.copy_slab(slab, rotary, 0);
          });
    }
    commit_copies();
  }

  // Finishes the ring's next tile, whose copies must have landed, and calls before_last_panel() on the way.
  template <class Call>
  SAMEBITS_DEVICE void widen(Place place, Call before_last_panel) const {
    Scales scales;
    read_scales(scales);
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      if (panel == S::kPanels - 1) before_last_panel();
      const uint32_t target = ring_.shared.panel(ring_.p, ring_.cursor.stage);
      Bytes bytes[kPanelSlabs];
      const auto read = [&](uint32_t slab, int index) { read_slab(bytes[index % kPanelSlabs], slab); };
      ring_.for_each_slab(panel, target, read, [](uint32_t) {});
      const auto content = [&](uint32_t slab, int index) {
        widen_slab(slab, bytes[index % kPanelSlabs], scales, index * kSlabColumns / kPackedScaleColumns);
      };
      ring_.for_each_slab(panel, target, content, [&](uint32_t slab) {
        if (cache_.rotary.is_float8()) {
          read(slab, S::kValueSlabs);
          widen_slab(slab, bytes[S::kValueSlabs % kPanelSlabs], scales, 0);
        } else if (std::is_same_v<T, half> && cache_.rotary.dtype != ring_.p.rows.dtype) {
          rows_.convert_slab(slab, cache_, cache_.rotary, place, 0);
        }
      });
      ring_.finish_panel();
    }
  }

 private:
  using T = typename S::Element;
  using Sources = typename KeyRows<S>::Sources;
  static constexpr int kKeys = KeyRows<S>::kKeys;
  using Bytes = uint4[kKeys];      // a thread's share of a slab
  using Scales = float[kKeys][4];  // one for each 128 columns

  SAMEBITS_DEVICE uint32_t own_piece(uint32_t slab, int i, int which) const {
    return rows_.target_of(slab, i, 2 * rows_.quarter(), which);
  }

  SAMEBITS_DEVICE void fetch_slab(uint32_t slab, const Sources& sources, int index) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i)
      copy_async<16>(own_piece(slab, i, 0), sources.of[i] + index * kSlabColumns, !sources.found[i]);
  }
  SAMEBITS_DEVICE void read_slab(Bytes& bytes, uint32_t slab) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) bytes[i] = load_shared_16(own_piece(slab, i, 0));
  }
  SAMEBITS_DEVICE void widen_slab(uint32_t slab, const Bytes& bytes, const Scales& scales, int group) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      store_widened<T>(own_piece(slab, i, 0), bytes[i].x, bytes[i].y, scales[i][group]);
      store_widened<T>(own_piece(slab, i, 1), bytes[i].z, bytes[i].w, scales[i][group]);
    }
  }

  // A key's scales wait in the first slab's piece 1.
  SAMEBITS_DEVICE void fetch_scales(uint32_t slab, Place place) const {
    if (!cache_.scales) return;
    const Sources sources = rows_.sources_of(cache_.scales, place, cache_.scaling == LatentScales::kPerGroup ? 4 : 0);
#pragma unroll
    for (int i = 0; i < kKeys; ++i)
      copy_async<4>(rows_.target_of(slab, i, 1) + 4 * rows_.quarter(), sources.of[i], !sources.found[i]);
  }
  SAMEBITS_DEVICE void read_scales(Scales& scales) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const uint4 words = load_shared_16(rows_.target_of(ring_.shared.panel(ring_.p, ring_.cursor.stage), i, 1));
      memcpy(scales[i], &words, sizeof words);
#pragma unroll
      for (float& scale : scales[i]) scale = cache_.scales ? scale : 1;
    }
    __syncwarp();
  }

  RingFiller<S>& ring_;
  const KeyRows<S> rows_;
  const LatentView& cache_;
};

}  // namespace samebits::cuda
