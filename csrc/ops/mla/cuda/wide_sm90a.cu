// MLA's wide kernel on Hopper: up to 64 rows take wgmma's 64 side. kernel.cuh has the map.
//
// With a smaller row tile the spare warps read whatever follows the queries, and their results are never used.
#include "ops/mla/cuda/hopper.cuh"
#include "ops/mla/cuda/kernel.cuh"
#include "ops/mla/cuda/wide_scores.cuh"
#include "ops/mla/cuda/wide_values.cuh"

namespace samebits::cuda {
namespace {

template <class S>
struct WgmmaProducts {
  using T = typename S::Element;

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

  SAMEBITS_DEVICE static void accumulate(float (&values)[S::kOwnSlabs][32], const TileWeights& weights,
                                         const MlaParams&, int, const ValueSlabs<S>& slabs) {
    multiply_slabs<S>(values, slabs, [&](auto& sums, uint64_t slab, int step) {
      wgmma_rows_by_columns<T>(sums, weights[step], slab, true);
    });
  }
};

template <class S>
struct Roles : HopperRegisters<72, 176, 88> {
  using Scores = WideScores<S, WgmmaProducts<S>>;
  using Values = WideValues<S, WgmmaProducts<S>>;
};

}  // namespace

void launch_mla_wide(const Backend& backend, const MlaParams& p) {
  with_16_bits(p.rows.dtype, [&](auto element) {
    using T = decltype(element);
    p.value_dim() == 256 ? launch_mla_kernel<WideShape<T, 256, true>, Roles>(backend, p)
                         : launch_mla_kernel<WideShape<T, 512, true>, Roles>(backend, p);
  });
}

}  // namespace samebits::cuda
