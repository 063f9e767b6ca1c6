// What MLA's two kernels for Hopper share.
#pragma once

#include "core/cuda/wgmma.cuh"
#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// Each thread starts with 128 registers, and these fill the SM's 65,536 again.
template <int kScores, int kValues, int kLoaders>
struct HopperRegisters {
  static_assert(kScores + kValueGroups * kValues + kLoaders == 512);

  SAMEBITS_DEVICE static void become_scorer() { lower_register_limit<kScores>(); }
  SAMEBITS_DEVICE static void become_accumulator() { raise_register_limit<kValues>(); }
  SAMEBITS_DEVICE static void become_loader() { lower_register_limit<kLoaders>(); }
};

// Calls product(a slab's accumulators, the operand of 16 of its keys, their step) for a value group's share of a tile,
// and frees each panel as soon as it can.
template <class S, int kCount, class Product>
SAMEBITS_DEVICE void multiply_slabs(float (&values)[S::kOwnSlabs][kCount], const ValueSlabs<S>& slabs,
                                    Product product) {
#pragma unroll
  for (int own = 0; own < S::kOwnSlabs; ++own) pin_registers(values[own]);
  begin_products();
#pragma unroll
  for (int own = 0; own < S::kOwnSlabs; ++own) {
    const uint64_t slab = swizzled_operand(slabs.address(own));
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step)
      product(values[own], moved_operand(slab, 16 * step * kSlabRowBytes), step);
    commit_products();
    if (own <= S::last_own_slab(0)) continue;
    wait_for_products<1>();
    slabs.release(own - 1);
  }
  wait_for_products<0>();
  slabs.release(S::kOwnSlabs - 1);
#pragma unroll
  for (int own = 0; own < S::kOwnSlabs; ++own) pin_registers(values[own]);
}

}  // namespace samebits::cuda
