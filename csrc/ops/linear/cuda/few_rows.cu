// linear for decode and verify passes on any GPU and in any layout, where the time is the weights' trip from memory.
//
// A block owns 16 outputs (the tensor core's long side) and up to 16 rows. Each of its 8 warps owns one slice of the
// input axis and streams it through a private ring of stages, so the loop has no block-wide barrier. linear.cuh has
// the order of sums.
#include "ops/linear/cuda/row_copier.cuh"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = 16;
constexpr int kThreads = kMaxSlices * kWarp;

// A stage is a chunk of each weight row, then a chunk of each row of x that exists.
SAMEBITS_INLINE int stage_bytes(int rows) { return (kOutputs + rows) * kChunkBytes; }

// Rows and outputs past the edge read the last real one; their results are never stored.
template <class T, int kRowFragments>
SAMEBITS_DEVICE void multiply_chunk(float (&sums)[kRowFragments][4], uint32_t stage, int outputs, int rows) {
  const int lane = lane_id();
#pragma unroll
  for (int half_chunk = 0; half_chunk < 2; ++half_chunk) {
    uint32_t weights[2][4], x[4];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      load_matrices(weights[step], stage + swizzled<kChunkBytes>(lesser(lane % 16, outputs - 1),
                                                                 4 * half_chunk + 2 * step + lane / 16));
    }
#pragma unroll
    for (int f = 0; f < kRowFragments; ++f) {
      load_matrices(
          x, stage + swizzled<kChunkBytes>(kOutputs + lesser(8 * f + lane % 8, rows - 1), 4 * half_chunk + lane / 8));
      mma<T>(sums[f], weights[0], x[0], x[1]);
      mma<T>(sums[f], weights[1], x[2], x[3]);
    }
  }
}

template <class T, int kRowFragments, int kStages>
__global__ void __launch_bounds__(kThreads)
    few_rows_kernel(const __grid_constant__ LinearParams p, unsigned row_tiles, unsigned first_wave) {
  constexpr int kRows = 8 * kRowFragments;
  extern __shared__ __align__(128) char rings[];
  const int first_row = blockIdx.x % row_tiles * kRows, rows = lesser(p.rows - first_row, kRows);
  const int first_output = blockIdx.x / row_tiles * kOutputs, outputs = lesser(p.outputs - first_output, kOutputs);
  const int first_chunk = warp_id() * chunks_per_slice(p.inputs);
  const int chunks = lesser(ceil_div(p.inputs, kInputChunk) - first_chunk, chunks_per_slice(p.inputs));
  const int ring_bytes = kStages * stage_bytes(rows);
  const uint32_t ring = shared_address(rings + warp_id() * ring_bytes);

  const RowCopier<kOutputs> weights(outputs, [&](int i) { return p.weight_row<T>(first_output + i); });
  const RowCopier<kRows> x(rows, [&](int i) { return p.x.row<T>(first_row + i); });
  const auto load_weights = [&](int chunk, uint32_t stage) {
    if (chunk < chunks)
      weights.copy_chunk(p.inputs, p.aligned, stage, first_chunk + chunk, read_policy(row_tiles == 1));
  };
  const auto load_x = [&](int chunk, uint32_t stage) {
    if (chunk < chunks)
      x.copy_chunk(p.inputs, p.aligned, stage + kOutputs * kChunkBytes, first_chunk + chunk, read_policy(false));
    commit_copies();
  };

  let_next_kernel_start();
  if (!p.constant_weight) {
    const int bytes = lesser(lesser(chunks, kStages) * kChunkBytes, 2 * p.inputs / 16 * 16 - first_chunk * kChunkBytes);
    if (blockIdx.x < first_wave && p.aligned && lane_id() < outputs && bytes > 0) {
      prefetch_to_l2(p.weight_row<T>(first_output + lane_id()) + first_chunk * kInputChunk, bytes);
    }
    wait_for_earlier_kernels();
  }
#pragma unroll
  for (int s = 0; s < kStages; ++s) load_weights(s, ring + s * stage_bytes(rows));
  wait_for_earlier_kernels();
#pragma unroll
  for (int s = 0; s < kStages; ++s) load_x(s, ring + s * stage_bytes(rows));

  float sums[kRowFragments][4] = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint32_t stage = ring + chunk % kStages * stage_bytes(rows);
    wait_for_copies<kStages - 1>();
    __syncwarp();
    multiply_chunk<T>(sums, stage, outputs, rows);
    __syncwarp();
    load_weights(chunk + kStages, stage);
    load_x(chunk + kStages, stage);
  }

  // Each warp leaves its slice's sums [row][output] at the start of its ring, and a thread adds up one output.
  const auto slice_sums = [&](int slice) { return reinterpret_cast<float*>(rings + slice * ring_bytes); };
#pragma unroll
  for (int i = 0; i < 4 * kRowFragments; ++i) {
    const int row = i / 4 * 8 + lane_id() % 4 * 2 + i % 2, output = lane_id() / 4 + i / 2 % 2 * 8;
    slice_sums(warp_id())[row * kOutputs + output] = sums[i / 4][i % 4];
  }
  __syncthreads();
  const int row = threadIdx.x / kOutputs, output = threadIdx.x % kOutputs;
  if (row >= rows || output >= outputs) return;
  float total = 0;
#pragma unroll
  for (int slice = 0; slice < kMaxSlices; ++slice) total += slice_sums(slice)[threadIdx.x];
  p.out.row<T>(first_row + row)[first_output + output] = finish_output<T>(p, first_output + output, total);
}

template <class T, int kRowFragments, int kStages>
void launch_instance(const Backend& backend, const LinearParams& p) {
  constexpr int kRows = 8 * kRowFragments;
  const unsigned row_tiles = ceil_div(p.rows, kRows);  // neighbouring blocks share weights through L2
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, kOutputs), kThreads,
                  kMaxSlices * kStages * stage_bytes(lesser(p.rows, kRows))};
  launch_kernel<few_rows_kernel<T, kRowFragments, kStages>>("linear", backend, grid, p, row_tiles,
                                                            4u * backend.sm_count);
}

// A small matrix gains from a deep ring, most of which loads while the previous kernel still runs. A large one gains
// more from a shallow ring, which lets more blocks share an SM. Nothing passes 96 KB.
template <class T>
void launch_for_rows(const Backend& backend, const LinearParams& p) {
  constexpr int64_t kLargeElements = 28 << 20;
  const bool large = int64_t{p.outputs} * p.inputs > kLargeElements;

  if (p.rows <= 8) return large ? launch_instance<T, 1, 2>(backend, p) : launch_instance<T, 1, 4>(backend, p);
  large ? launch_instance<T, kFewRows / 8, 2>(backend, p) : launch_instance<T, kFewRows / 8, 3>(backend, p);
}

}  // namespace

void launch_few_rows(const Backend& backend, const LinearParams& p) {
  p.dtype == DType::kFloat16 ? launch_for_rows<half>(backend, p) : launch_for_rows<bfloat16>(backend, p);
}

}  // namespace samebits::cuda
