// MLA's narrow kernel, for Hopper: keys and value columns take wgmma's 64 side. kernel.cuh has the map.
#include "ops/mla/cuda/kernel.cuh"
#include "ops/mla/cuda/narrow_scores.cuh"
#include "ops/mla/cuda/narrow_values.cuh"

namespace samebits::cuda {
namespace {

template <class S>
struct Roles : HopperRegisters<88, 168, 88> {
  using Scores = NarrowScores<S>;
  using Values = NarrowValues<S>;
};

}  // namespace

void launch_mla_narrow(const Backend& backend, const MlaParams& p) {
  with_16_bits(p.rows.dtype, [&](auto element) {
    using T = decltype(element);
    p.rows.launch.row_tile == 16 ? launch_mla_kernel<NarrowShape<T, 16>, Roles>(backend, p)
                                 : launch_mla_kernel<NarrowShape<T, 32>, Roles>(backend, p);
  });
}

}  // namespace samebits::cuda
