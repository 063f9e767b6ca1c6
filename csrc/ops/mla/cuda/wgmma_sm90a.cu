// MLA's Hopper kernel: a warp group of each role, and wgmma. kernel.cuh has the map.
//
// wgmma always takes 64 rows. With a smaller row tile the spare warps read whatever follows the queries, and their
// results are never used; in return the ring is longer.
#include "core/cuda/wgmma.cuh"
#include "ops/mla/cuda/kernel.cuh"

namespace samebits::cuda {
namespace {

template <class S>
struct WgmmaProducts {
  using T = typename S::Element;
  // Each thread starts with 128, and these fill the SM's 65,536 again.
  static constexpr int kScoreRegisters = 80, kValueRegisters = 176, kLoaderRegisters = 80;

  template <int kRegisters>
  SAMEBITS_DEVICE static void take_registers() {
    if constexpr (kRegisters > 128) {
      raise_register_limit<kRegisters>();
    } else {
      lower_register_limit<kRegisters>();
    }
  }

  SAMEBITS_DEVICE static void start_scores(TileScores& scores, const MlaParams&, int, uint32_t queries, uint32_t keys,
                                           int slab) {
    const uint64_t q = swizzled_operand(queries), k = swizzled_operand(keys);
    if (slab % kPanelSlabs == 0 || slab == S::kValueSlabs) begin_products();
#pragma unroll
    for (int step = 0; step < kSlabColumns / 16; ++step)
      wgmma_rows_by_rows<T>(scores, moved_operand(q, 32 * step), moved_operand(k, 32 * step), step > 0 || slab > 0);
    if (slab % kPanelSlabs == kPanelSlabs - 1 || slab >= S::kValueSlabs - 1) commit_products();
  }
  SAMEBITS_DEVICE static void finish_scores(TileScores& scores) {
    wait_for_products<0>();
    pin_registers(scores);
  }

  template <class SlabAddress, class Release>
  SAMEBITS_DEVICE static void accumulate(float (&values)[S::kOwnSlabs][32], const TileWeights& weights,
                                         const MlaParams&, int, SlabAddress slab, Release release) {
#pragma unroll
    for (int own = 0; own < S::kOwnSlabs; ++own) pin_registers(values[own]);
    begin_products();
#pragma unroll
    for (int own = 0; own < S::kOwnSlabs; ++own) {
      const uint64_t v = swizzled_operand(slab(own));
#pragma unroll
      for (int step = 0; step < kKeyTile / 16; ++step)
        wgmma_rows_by_columns<T>(values[own], weights[step], moved_operand(v, 16 * step * kSlabRowBytes), true);
      commit_products();
      if (own <= S::last_own_slab(0)) continue;
      wait_for_products<1>();
      release(own - 1);
    }
    wait_for_products<0>();
    release(S::kOwnSlabs - 1);
#pragma unroll
    for (int own = 0; own < S::kOwnSlabs; ++own) pin_registers(values[own]);
  }
};

}  // namespace

void launch_mla_wgmma(const Backend& backend, const MlaParams& p) {
  launch_mla_kernel<true, WgmmaProducts>(backend, p);
}

}  // namespace samebits::cuda
