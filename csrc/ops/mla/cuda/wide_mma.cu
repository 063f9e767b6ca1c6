// MLA's wide kernel for every GPU from SM80 on: two warps of each role, and mma.sync. kernel.cuh has the map.
#include "ops/mla/cuda/kernel.cuh"
#include "ops/mla/cuda/wide_scores.cuh"
#include "ops/mla/cuda/wide_values.cuh"

namespace samebits::cuda {
namespace {

template <class S>
struct MmaProducts {
  using T = typename S::Element;

  SAMEBITS_DEVICE static void start_scores(TileScores& scores, const MlaParams& p, int warp, uint32_t queries,
                                           uint32_t keys, int slab) {
    if (slab == 0) for_each_score(scores, [](float& score, int, int) { score = 0; });
    if (!has_rows(p, warp)) return;
    const int lane = lane_id();
#pragma unroll
    for (int step = 0; step < kSlabColumns / 16; ++step) {
      uint32_t q[4];
      load_matrices(q, queries + swizzled<kSlabRowBytes>(warp * kWarpRows + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int key = 0; key < kKeyTile; key += 16) {
        uint32_t k[4];
        load_matrices(k, keys + swizzled<kSlabRowBytes>(key + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
        multiply(scores + key / 2, q, k);
      }
    }
  }
  SAMEBITS_DEVICE static void finish_scores(TileScores&) {}

  SAMEBITS_DEVICE static void accumulate(float (&values)[S::kOwnSlabs][32], const TileWeights& weights,
                                         const MlaParams& p, int warp, const ValueSlabs<S>& slabs) {
#pragma unroll
    for (int own = 0; own < S::kOwnSlabs; ++own) {
      if (has_rows(p, warp)) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int step = i / 4, column = i % 4 * 16;
          uint32_t v[4];
          load_matrices_transposed(
              v, slabs.address(own) + swizzled<kSlabRowBytes>(16 * step + lane_id() % 16, column / 8 + lane_id() / 16));
          multiply(values[own] + column / 2, weights[step], v);
        }
      }
      slabs.release(own);
    }
  }

 private:
  SAMEBITS_DEVICE static bool has_rows(const MlaParams& p, int warp) {
    return warp * kWarpRows < p.rows.launch.row_tile;
  }

  // Into two fragments of 8 columns.
  SAMEBITS_DEVICE static void multiply(float* eight, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma<T>(*reinterpret_cast<float (*)[4]>(eight), a, b[0], b[1]);
    mma<T>(*reinterpret_cast<float (*)[4]>(eight + 4), a, b[2], b[3]);
  }
};

// 8 warps may each have the most registers.
template <class S>
struct Roles {
  using Scores = WideScores<S, MmaProducts<S>>;
  using Values = WideValues<S, MmaProducts<S>>;

  SAMEBITS_DEVICE static void become_scorer() {}
  SAMEBITS_DEVICE static void become_accumulator() {}
  SAMEBITS_DEVICE static void become_loader() {}
};

}  // namespace

void launch_mla_mma(const Backend& backend, const MlaParams& p) {
  with_16_bits(p.rows.dtype, [&](auto element) {
    using T = decltype(element);
    p.value_dim() == 256 ? launch_mla_kernel<WideShape<T, 256, false>, Roles>(backend, p)
                         : launch_mla_kernel<WideShape<T, 512, false>, Roles>(backend, p);
  });
}

}  // namespace samebits::cuda
