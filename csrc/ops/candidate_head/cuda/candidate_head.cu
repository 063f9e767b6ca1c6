// One pass of the candidate head: project, pilot, shortlist, rescore.
#include "core/cuda/element.cuh"
#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/radix_select.cuh"
#include "ops/candidate_head/cuda/shared_floor.cuh"

namespace samebits::cuda {
namespace {

// Stands in for the projection, which otherwise does this.
__global__ void __launch_bounds__(kHeadThreads) clear_kernel(const __grid_constant__ CandidateHeadParams p) {
  take_turn();
  clear_group_maxima(p);
}

// A block owns a row. Each of the pilot's maxima is another token's score, so Kc tokens reach the Kc-th largest.
__global__ void __launch_bounds__(kHeadThreads) pilot_floor_kernel(const __grid_constant__ CandidateHeadParams p) {
  __shared__ SelectMemory memory;
  take_turn();
  const BlockKeys keys(p.pilot_maxima(),
                       [&](int sample) { return candidate_key(p.maxima(blockIdx.x)[sample], sample); });
  const CandidateKey floor = select_floor<BlockTeam>(memory.bins, p.candidates, keys.range(memory), keys);
  if (threadIdx.x == 0) p.floor(blockIdx.x) = floor >> 32 << 32;  // the low half is a sample's number, not an id
}

}  // namespace

void launch(const Backend& backend, const CandidateHeadParams& p) {
  const auto shortlist = p.dtype == DType::kFloat16 ? launch_shortlist<half> : launch_shortlist<bfloat16>;
  if (p.down.data) {
    launch_projection(backend, p);
  } else if (p.launch.rows == kFirstBucket) {
    launch_kernel<clear_kernel>(kHeadOp, backend, head_grid(1), p);
  }
  if (p.launch.pilot_tiles > 0) {
    shortlist(backend, p, true);
    launch_kernel<pilot_floor_kernel>(kHeadOp, backend, head_grid(p.rows), p);
  }
  shortlist(backend, p, false);
  launch_rescore(backend, p);
}

}  // namespace samebits::cuda
