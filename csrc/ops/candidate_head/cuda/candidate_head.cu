// One pass of the candidate head: project or arrange, pilot, shortlist, rescore.
#include "core/cuda/element.cuh"
#include "ops/candidate_head/cuda/arrange.cuh"
#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/radix_select.cuh"

namespace samebits::cuda {
namespace {

// After linear, or with no projection. A thread owns 8 columns of one row, and the bucket's spare rows become zeros.
__global__ void __launch_bounds__(kHeadThreads) arrange_kernel(const __grid_constant__ CandidateHeadParams p) {
  const int thread = blockIdx.x * kHeadThreads + threadIdx.x, row = thread / (p.rank / 8),
            piece = thread % (p.rank / 8);
  take_turn();
  const uint4 pairs = row < p.rows ? p.projected.row<uint4>(row)[piece] : uint4{};
  prepare_workspace(p, thread, gridDim.x * kHeadThreads);
  if (row >= p.launch.rows) return;
  const uint32_t words[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) arranged_value(p, row, 8 * piece + i) = words[i / 2] >> i % 2 * 16;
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

template <class T>
auto shortlist_for(const CandidateHeadParams& p) {
  return p.launch.wgmma ? launch_shortlist<T, true> : launch_shortlist<T, false>;
}

}  // namespace

void launch(const Backend& backend, const CandidateHeadParams& p) {
  const auto shortlist = p.dtype == DType::kFloat16 ? shortlist_for<half>(p) : shortlist_for<bfloat16>(p);
  if (p.down.data && !p.launch.by_linear) {
    launch_projection(backend, p);
  } else {
    launch_kernel<arrange_kernel>(kHeadOp, backend, head_grid(ceil_div(p.launch.rows * p.rank / 8, kHeadThreads)), p);
  }
  if (p.launch.pilot_tiles > 0) {
    shortlist(backend, p, true);
    launch_kernel<pilot_floor_kernel>(kHeadOp, backend, head_grid(p.rows), p);
  }
  shortlist(backend, p, false);
  launch_rescore(backend, p);
}

}  // namespace samebits::cuda
