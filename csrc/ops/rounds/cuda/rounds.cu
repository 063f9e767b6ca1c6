// The decoder's bookkeeping. look_up gives each sequence a block; pack and accept are one block each.
#include "core/cuda/launch.cuh"
#include "core/cuda/ptx.cuh"
#include "ops/rounds/params.h"

namespace samebits::cuda {
namespace {

constexpr int kLookUpThreads = 1024, kThreads = 128;

__global__ void __launch_bounds__(kLookUpThreads) look_up_kernel(const __grid_constant__ LookUpParams p) {
  __shared__ int best;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  take_turn();
  const int match = __reduce_max_sync(kFullMask, p.best_match(blockIdx.x, threadIdx.x, kLookUpThreads));
  if (lane_id() == 0) atomicMax(&best, match);
  __syncthreads();
  p.write_draft(blockIdx.x, best, threadIdx.x, kLookUpThreads);
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  take_turn();
  for (int sequence = threadIdx.x; sequence < p.texts.batch; sequence += kThreads) p.measure(sequence);
  __syncthreads();
  for (int sequence = threadIdx.x; sequence <= p.texts.batch; sequence += kThreads) p.place(sequence);
  __syncthreads();
  for (int row = threadIdx.x; row < p.rows; row += kThreads) p.fill(row);
}

__global__ void __launch_bounds__(kThreads) accept_kernel(const __grid_constant__ AcceptParams p) {
  take_turn();
  for (int sequence = threadIdx.x; sequence < p.texts.batch; sequence += kThreads) p.accept(sequence);
}

}  // namespace

void launch(const Backend& backend, const LookUpParams& p) {
  launch_kernel<look_up_kernel>("look_up", backend, {p.texts.batch, kLookUpThreads}, p);
}

void launch(const Backend& backend, const PackParams& p) {
  launch_kernel<pack_kernel>("pack", backend, {1, kThreads}, p);
}

void launch(const Backend& backend, const AcceptParams& p) {
  launch_kernel<accept_kernel>("accept", backend, {1, kThreads}, p);
}

}  // namespace samebits::cuda
