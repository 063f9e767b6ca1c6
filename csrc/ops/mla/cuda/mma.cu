// MLA's portable kernel, from SM80 on: two warps of each role, and mma.sync. kernel.cuh has the map.
#include "ops/mla/cuda/kernel.cuh"

namespace samebits::cuda {
namespace {

template <class S>
struct MmaProducts {
  using T = typename S::Element;
  static constexpr int kScoreRegisters = 0, kValueRegisters = 0,
                       kLoaderRegisters = 0;  // 8 warps may each have the most

  template <int>
  SAMEBITS_DEVICE static void take_registers() {}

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

  template <class SlabAddress, class Release>
  SAMEBITS_DEVICE static void accumulate(float (&values)[S::kOwnSlabs][32], const TileWeights& weights,
                                         const MlaParams& p, int warp, SlabAddress slab, Release release) {
#pragma unroll
    for (int own = 0; own < S::kOwnSlabs; ++own) {
      if (has_rows(p, warp)) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int step = i / 4, column = i % 4 * 16;
          uint32_t v[4];
          load_matrices_transposed(
              v, slab(own) + swizzled<kSlabRowBytes>(16 * step + lane_id() % 16, column / 8 + lane_id() / 16));
          multiply(values[own] + column / 2, weights[step], v);
        }
      }
      release(own);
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

}  // namespace

void launch_mla_mma(const Backend& backend, const MlaParams& p) { launch_mla_kernel<false, MmaProducts>(backend, p); }

}  // namespace samebits::cuda
