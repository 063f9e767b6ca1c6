// MLA's kernel for 16-bit results. `Products` is all that differs between the portable one and Hopper's.
//
// A block stays on its SM and runs one item after another (scheduler.cuh): up to 64 packed rows, through some or all of
// their chains. Its warps have three roles, and form a pipeline over the tiles:
//   loaders      fill a ring with keys, from any format            (box_loader.cuh, key_loader.cuh)
//   score warps  turn a tile into weights, 16 rows each            (score_warp.cuh)
//   value warps  two groups that accumulate half the columns each  (value_warp.cuh)
// A slab is read twice, as keys and then as values. ops/mla/params.h has the order of sums; a dot product is one chain
// of tensor-core steps over ascending columns.
#pragma once

#include "ops/mla/cuda/box_loader.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/key_loader.cuh"
#include "ops/mla/cuda/scheduler.cuh"
#include "ops/mla/cuda/score_warp.cuh"
#include "ops/mla/cuda/value_warp.cuh"

namespace samebits::cuda {

template <class S>
SAMEBITS_DEVICE void run_loader(const MlaParams& p, const LatentMaps& maps, MlaShared<S>& shared, int index) {
  RingFiller<S> ring{p, shared, index};
  MlaScheduler scheduler(p);
  const auto schedule = [&](RingCursor at) {
    if (index != 0) return;
    const MlaItem item = scheduler.next();
    shared.item_barriers.wait_until_empty(at);
    if (lane_id() == 0) shared.items[at.stage] = item;
    shared.item_barriers.filled[at.stage].arrive_as_warp();
  };
  shared.for_each_item(schedule, [&](const MlaItem& item) {
    ring.lane = kept_lane_id();
    maps.serve(p, item.unit.sequence) ? load_by_boxes(ring, maps, item) : KeyLoader<S>(ring).run(item);
  });
  commit_copies();
  wait_for_copies<0>();  // a warp must outlive its copies
}

template <class S, class Products>
__global__ void __launch_bounds__(S::kThreads, 1)
    mla_kernel(const __grid_constant__ MlaParams p, const __grid_constant__ LatentMaps maps) {
  static_assert(sizeof(MlaShared<S>) == mla_fixed_shared_bytes(S::kWgmma));
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<MlaShared<S>*>(memory);
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared.found_keys));
  shared.init();
  if (p.rows.row_offsets) {
    wait_for_earlier_kernels();
    clear_unowned_rows<typename S::Element>(p.rows);
  }

  // The scheduler waits for earlier kernels on behalf of all: nobody else has work before it hands some out.
  const int role = uniform_warp_id() / S::kRowWarps, warp = uniform_warp_id() % S::kRowWarps;
  if (role == 0) {
    Products::template take_registers<Products::kScoreRegisters>();
    ScoreWarp<S, Products> scorer(p, maps, shared, warp);
    shared.for_each_item([](RingCursor) {}, [&](const MlaItem& item) { scorer.run(item); });
    scorer.stop();
  } else if (role <= kValueGroups) {
    Products::template take_registers<Products::kValueRegisters>();
    ValueWarp<S, Products>(p, shared, role - 1, warp).run();
  } else {
    Products::template take_registers<Products::kLoaderRegisters>();
    run_loader(p, maps, shared, warp);
  }
}

template <bool kWgmma, template <class> class Products>
void launch_mla_kernel(const Backend& backend, const MlaParams& p) {
  const auto launch_shape = [&](auto shape) {
    using S = decltype(shape);
    // With no sequences there are no blocks, yet there may be unowned rows to clear.
    const Grid grid{greater(p.rows.launch.blocks, 1), S::kThreads, p.launch.shared_bytes, Carveout::kLargest};
    launch_kernel<mla_kernel<S, Products<S>>>("mla_attention", backend, grid, p,
                                              LatentMaps::of(backend, p, RingFiller<S>::kWarpKeys));
  };
  const auto launch_type = [&](auto element) {
    using T = decltype(element);
    p.value_dim() == 256 ? launch_shape(MlaShape<T, 256, kWgmma>{}) : launch_shape(MlaShape<T, 512, kWgmma>{});
  };
  p.rows.dtype == DType::kFloat16 ? launch_type(half{}) : launch_type(bfloat16{});
}

}  // namespace samebits::cuda
