// The decoder's bookkeeping. look_up and pack give each entry a block, and pack has one more for the padding. penalize
// gives each row a block, and accept each entry a thread.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/ptx.cuh"
#include "ops/rounds/params.h"

namespace samebits::cuda {
namespace {

constexpr int kSweepThreads = 1024, kThreads = 256;

__global__ void __launch_bounds__(kSweepThreads) look_up_kernel(const __grid_constant__ LookUpParams p) {
  __shared__ int best;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  take_turn();
  const Segment segment = p.entries.segment(blockIdx.x, p.texts);
  const int match = __reduce_max_sync(kFullMask, p.best_match(segment, threadIdx.x, kSweepThreads));
  if (lane_id() == 0) atomicMax(&best, match);
  __syncthreads();
  p.write_draft(blockIdx.x, segment, best, threadIdx.x, kSweepThreads);
}

// Each block counts the rows before its own, which takes less time than waiting for another block would.
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  __shared__ unsigned long long rows, logit_rows;
  if (threadIdx.x == 0) rows = logit_rows = 0;
  __syncthreads();
  take_turn();
  const int entry = blockIdx.x;
  for (int earlier = threadIdx.x; earlier < entry; earlier += kThreads) {
    const Segment segment = p.segment(earlier);
    atomicAdd(&rows, segment.rows());
    atomicAdd(&logit_rows, segment.logit_rows());
  }
  __syncthreads();
  entry < p.entries.count ? p.fill(entry, rows, logit_rows, threadIdx.x, kThreads)
                          : p.pad(rows, logit_rows, threadIdx.x, kThreads);
}

template <class T>
__global__ void __launch_bounds__(kSweepThreads) penalize_kernel(const __grid_constant__ PenalizeParams p) {
  const int row = blockIdx.x;
  const T* logits = p.logits.row<T>(row);
  int32_t* out = p.out.row<int32_t>(row);
  take_turn();
  p.clear(row, threadIdx.x, kSweepThreads);
  __syncthreads();
  p.tally(
      row, threadIdx.x, kSweepThreads, [](int32_t* tally) { atomicOr(tally, PenalizeParams::kInPrompt); },
      [](int32_t* tally) { atomicAdd(tally, 1); });
  __syncthreads();
  constexpr int kTogether = 8;  // one SM sweeps the whole row, so its time is latency
  for (int first = threadIdx.x; first < p.width; first += kTogether * kSweepThreads) {
    float values[kTogether];
    int32_t tallies[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int token = first + i * kSweepThreads;
      if (token < p.width) values[i] = widen(logits[token]), tallies[i] = __ldcg(out + token);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int token = first + i * kSweepThreads;
      if (token < p.width) out[token] = __float_as_int(p.penalized(row, values[i], tallies[i]));
    }
  }
}

__global__ void __launch_bounds__(kThreads) accept_kernel(const __grid_constant__ AcceptParams p) {
  take_turn();
  if (const int entry = blockIdx.x * kThreads + threadIdx.x; entry < p.entries.count) p.accept(entry);
}

}  // namespace

void launch(const Backend& backend, const LookUpParams& p) {
  launch_kernel<look_up_kernel>("look_up", backend, {p.entries.count, kSweepThreads}, p);
}

void launch(const Backend& backend, const PackParams& p) {
  launch_kernel<pack_kernel>("pack", backend, {p.entries.count + 1, kThreads}, p);
}

void launch(const Backend& backend, const PenalizeParams& p) {
  with_element(p.dtype, [&](auto element) {
    launch_kernel<penalize_kernel<decltype(element)>>("penalize", backend, {p.rows, kSweepThreads}, p);
  });
}

void launch(const Backend& backend, const AcceptParams& p) {
  launch_kernel<accept_kernel>("accept", backend, {ceil_div(p.entries.count, kThreads), kThreads}, p);
}

}  // namespace samebits::cuda
