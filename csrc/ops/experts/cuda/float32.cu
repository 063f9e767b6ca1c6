// experts in float32, without tensor cores and unsorted. A warp owns 8 outputs of one pair.
#include "ops/experts/cuda/experts.cuh"
#include "ops/linear/cuda/float32_dot.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 8, kWarpOutputs = 8;

SAMEBITS_DEVICE float product(const ExpertMatrix& m, const float* x, int output) {
  return warp_dot(x, m.weight_row<float>(output), m.inputs) + bias_of<float>(m, output);
}

__global__ void __launch_bounds__(kWarps* kWarp) float32_kernel(const __grid_constant__ ExpertsParams p, Stage stage) {
  const int pair = blockIdx.x % p.pairs(), first = (blockIdx.x / p.pairs() * kWarps + warp_id()) * kWarpOutputs;
  take_turn();
  const int expert = p.expert_of(pair), outputs = stage == Stage::kGated ? p.inner() : p.hidden();
  if (first == 0 && lane_id() == 0) p.scratch.places[pair] = expert < 0 ? -1 : pair;
  for (int output = first; expert >= 0 && output < lesser(first + kWarpOutputs, outputs); ++output) {
    if (stage == Stage::kGated) {
      const float* const x = p.x.row<float>(p.first_row + pair / p.top_k);
      const float gate = product(p.gate.of(expert), x, output), up = product(p.up.of(expert), x, output);
      if (lane_id() == 0) inner_row<float>(p, pair)[output] = activate(p.activation, gate, up);
    } else {
      const float result = product(p.down.of(expert), inner_row<float>(p, pair), output);
      if (lane_id() == 0) wide_row<float>(p, pair)[output] = result;
    }
  }
}

}  // namespace

void launch_float32(const Backend& backend, const ExpertsParams& p) {
  for (const Stage stage : {Stage::kGated, Stage::kDown}) {
    const int64_t tiles = ceil_div(stage == Stage::kGated ? p.inner() : p.hidden(), kWarps * kWarpOutputs);
    launch_kernel<float32_kernel>("experts", backend, {p.pairs() * tiles, kWarps * kWarp}, p, stage);
  }
}

}  // namespace samebits::cuda
