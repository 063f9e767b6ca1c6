// MLA's kernels for 16-bit results. They differ in which side of the tensor cores' products the query rows take:
//   wide    up to 64 rows are the left operand. The total of a row's earlier runs waits in L2.        (wide_*)
//   narrow  up to 32 rows are the right one, on Hopper. The total stays in registers.                 (narrow_*)
//
// A block stays on its SM and runs one item after another (scheduler.cuh): a unit of rows, through some or all of its
// runs. Its warps have three roles, and form a pipeline over the tiles:
//   loaders      fill a ring with keys, from any format            (box_loader.cuh, key_loader.cuh)
//   score warps  turn a tile into weights                          (*_scores.cuh)
//   value warps  two groups that accumulate half the columns each  (*_values.cuh)
// A slab is read twice, as keys and then as values. ops/mla/runs.h has the order of sums; a dot product is one chain of
// tensor-core steps over ascending columns.
#pragma once

#include "ops/mla/cuda/box_loader.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/key_loader.cuh"
#include "ops/mla/cuda/partials.cuh"
#include "ops/mla/cuda/scheduler.cuh"

namespace samebits::cuda {

template <class S>
SAMEBITS_DEVICE void run_loader(const MlaParams& p, const LatentMaps& maps, MlaShared<S>& shared, int index) {
  RingFiller<S> ring{p, shared, index};
  MlaScheduler scheduler(p, shared.guessed);
  const auto schedule = [&](RingCursor at) {
    if (index != 0) return;
    shared.item_barriers.wait_until_empty(at);
    scheduler.next(shared.items[at.stage]);
    shared.item_barriers.filled[at.stage].arrive_as_warp();
  };
  shared.for_each_item(schedule, [&](const MlaItem& item) {
    ring.lane = kept_lane_id();
    maps.serve(p, item.unit.sequence) ? load_by_boxes(ring, maps, item) : KeyLoader<S>(ring).run(item);
  });
  commit_copies();
  wait_for_copies<0>();  // a warp must outlive its copies
}

template <class S, class Roles>
__global__ void __launch_bounds__(S::kThreads, 1)
    mla_kernel(const __grid_constant__ MlaParams p, const __grid_constant__ LatentMaps maps) {
  static_assert(sizeof(MlaShared<S>) == mla_fixed_shared_bytes(S::kWgmma, S::Handoffs::kNarrowRows));
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<MlaShared<S>*>(memory);
  if (maps.box_keys != 0 && threadIdx.x == 0) prefetch_map(maps.content);
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared.found_keys));
  shared.init();

  // The scheduler waits for earlier kernels on behalf of all: nobody else has work before it hands some out.
  const int role = uniform_warp_id() / S::kRowWarps, warp = uniform_warp_id() % S::kRowWarps;
  if (role == 0) {
    Roles::become_scorer();
    typename Roles::Scores scorer(p, shared, warp);
    shared.for_each_item([](RingCursor) {},
                         [&](const MlaItem& item) {
                           if (!item.guess) scorer.run(item, __any_sync(kFullMask, maps.serve(p, item.unit.sequence)));
                         });
    scorer.stop();
  } else if (role <= kValueGroups) {
    Roles::become_accumulator();
    if (p.rows.row_offsets) {
      constexpr int kWarps = kValueGroups * S::kRowWarps;
      wait_for_earlier_kernels();
      clear_unowned_rows<typename S::Element>(p, blockIdx.x * kWarps + (role - 1) * S::kRowWarps + warp,
                                              gridDim.x * kWarps);
      __syncwarp();
    }
    typename Roles::Values(p, shared, role - 1, warp).run();
  } else {
    Roles::become_loader();
    run_loader(p, maps, shared, warp);
  }
}

template <class S, template <class> class Roles>
void launch_mla_kernel(const Backend& backend, const MlaParams& p) {
  // With no sequences there are no blocks, yet there may be unowned rows to clear.
  const Grid grid{greater(p.rows.launch.blocks, 1), S::kThreads, p.launch.shared_bytes, Carveout::kLargest};
  launch_kernel<mla_kernel<S, Roles<S>>>("mla_attention", backend, grid, p,
                                         LatentMaps::of(backend, p, RingFiller<S>::kWarpKeys));
}

}  // namespace samebits::cuda
