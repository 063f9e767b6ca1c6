// The first stage for up to 8 rows, from SM90 on: s = hidden @ down^T, with linear's bits. `down` is small, so the time
// is latency, and the work is spread over many SMs whose every load is issued at once. It also does arrange.cuh's work,
// which saves a kernel.
//
// A cluster owns 16 outputs, and a block one slice of H. Each warp loads a chunk, and the first multiplies them all.
// The cluster's first block adds the slices.
#include "core/cuda/cluster.cuh"
#include "ops/candidate_head/cuda/arrange.cuh"
#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/up_products.cuh"
#include "ops/linear/geometry.h"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = kWarpTokens, kRows = kFirstBucket;
static_assert(kChunkBytes == kUpChunkBytes && kChunkBytes == kPanelRowBytes);

struct ProjectMemory {
  alignas(128) char chunks[kHeadWarps][(kOutputs + kRows) * kChunkBytes];  // rows of `down`, then of `hidden`
  float2 slices[kMaxSlices][2][kWarp];                                     // as mma() leaves them
  Mailbox mailbox;
  uint32_t sink;
};

// A thread copies the same piece of every fourth row.
template <class T>
SAMEBITS_DEVICE void load_chunk(const CandidateHeadParams& p, int first_output, uint32_t target, int chunk) {
  const int piece = lane_id() % 8, column = chunk * kInputChunk + 8 * piece;
#pragma unroll
  for (int i = 0; i < kOutputs + kRows; i += 4) {
    const int row = i + lane_id() / 8;
    const T* source = i < kOutputs ? p.down.row<T>(first_output + row) : p.hidden.row<T>(row - kOutputs);
    copy_async<16>(target + swizzled<kChunkBytes>(row, piece), source + column,
                   column >= p.hidden_size || row >= kOutputs + p.rows);
  }
  commit_copies();
  wait_for_copies<0>();
}

template <class T>
__global__ void __launch_bounds__(kHeadThreads, 8) project_kernel(const __grid_constant__ CandidateHeadParams p) {
  __shared__ ProjectMemory memory;
  const int slice = blockIdx.x % kMaxSlices, first_output = blockIdx.x / kMaxSlices * kOutputs;
  const int first = slice * chunks_per_slice(p.hidden_size), warp = uniform_warp_id(), lane = lane_id();
  const int end = lesser(first + chunks_per_slice(p.hidden_size), ceil_div(p.hidden_size, kInputChunk));

  let_next_kernel_start();
  touch_arguments(p, memory.sink);
  if (threadIdx.x < kOutputs && first < end) {
    prefetch_to_l2(p.down.row<T>(first_output + threadIdx.x) + first * kInputChunk,
                   (lesser(end * kInputChunk, p.hidden_size) - first * kInputChunk) * sizeof(T));
  }
  if (threadIdx.x == 0) memory.mailbox.open();
  meet_cluster();
  if (threadIdx.x == 0 && slice == 0) memory.mailbox.expect(sizeof memory.slices);
  wait_for_earlier_kernels();

  float sums[4] = {};
#pragma unroll 1
  for (int chunk = first; chunk < end; chunk += kHeadWarps) {
    if (chunk > first) __syncthreads();
    if (chunk + warp < end) load_chunk<T>(p, first_output, shared_address(memory.chunks[warp]), chunk + warp);
    __syncthreads();
#pragma unroll 2
    for (int i = 0; warp == 0 && i < lesser(end - chunk, kHeadWarps); ++i) {
      const uint32_t down = shared_address(memory.chunks[i]);
      multiply_stage<T, UpFormat::kPlain, false>(sums, {down, 0, down + kOutputs * kChunkBytes});
    }
  }
  constexpr int kOthers = kHeadThreads - kWarp;
  if (warp > 0) return prepare_workspace(p, blockIdx.x * kOthers + threadIdx.x - kWarp, gridDim.x * kOthers);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    memory.mailbox.send(&memory.slices[slice][i][lane], {sums[2 * i], sums[2 * i + 1]}, 0, kMaxSlices);
  if (slice > 0) return;
  memory.mailbox.receive(kMaxSlices);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float2 total{};
#pragma unroll
    for (const auto& each : memory.slices) total.x += each[i][lane].x, total.y += each[i][lane].y;
    const int row = lane % 4 * 2, output = first_output + 8 * i + lane / 4;
    arranged_value(p, row, output) = bit_cast<uint16_t>(narrow<T>(total.x));
    arranged_value(p, row + 1, output) = bit_cast<uint16_t>(narrow<T>(total.y));
  }
}

}  // namespace

void launch_projection(const Backend& backend, const CandidateHeadParams& p) {
  const Grid grid = head_grid(p.rank / kOutputs, kMaxSlices);
  if (p.dtype == DType::kFloat16) return launch_kernel<project_kernel<half>>(kHeadOp, backend, grid, p);
  launch_kernel<project_kernel<bfloat16>>(kHeadOp, backend, grid, p);
}

}  // namespace samebits::cuda
