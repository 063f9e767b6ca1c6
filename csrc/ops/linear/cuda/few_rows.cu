// linear for decode and verify passes on any GPU and in any layout, where the time is the weights' trip from memory.
//
// A block owns 16 outputs (the tensor core's long side) and up to 16 rows. Each of its 8 warps owns one slice of the
// input axis and streams it through a private ring of stages, so the loop has no block-wide barrier. geometry.h has
// the order of sums.
#include "ops/linear/cuda/staged_weights.cuh"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = kFragment;
constexpr int kThreads = kMaxSlices * kWarp;

// A stage is a chunk of the weights, then a chunk of each row of x that exists.
SAMEBITS_INLINE int stage_bytes(WeightFormat format, int rows) { return fragment_bytes(format) + rows * kChunkBytes; }

// Rows past the edge read the last real one; their results are never stored.
template <class T, int kRowFragments>
SAMEBITS_DEVICE void multiply_half(float (&sums)[kRowFragments][4], const HalfChunk& weights, uint32_t staged_x, int h,
                                   int rows) {
#pragma unroll
  for (int f = 0; f < kRowFragments; ++f) {
    uint32_t x[4];
    load_matrices(x, staged_x + swizzled<kChunkBytes>(lesser(8 * f + lane_id() % 8, rows - 1), 4 * h + lane_id() / 8));
    mma<T>(sums[f], weights[0], x[0], x[1]);
    mma<T>(sums[f], weights[1], x[2], x[3]);
  }
}

template <class T, WeightFormat kFormat, int kRowFragments, int kStages>
__global__ void __launch_bounds__(kThreads)
    few_rows_kernel(const __grid_constant__ LinearParams p, unsigned row_tiles, unsigned first_wave) {
  using Weights = StagedFragment<T, kFormat>;
  constexpr int kRows = 8 * kRowFragments;
  extern __shared__ __align__(128) char rings[];
  const int first_row = blockIdx.x % row_tiles * kRows, rows = lesser(p.rows - first_row, kRows);
  const int first_output = blockIdx.x / row_tiles * kOutputs, outputs = lesser(p.outputs - first_output, kOutputs);
  const int first_chunk = warp_id() * chunks_per_slice(p.inputs);
  const int chunks = lesser(ceil_div(p.inputs, kInputChunk) - first_chunk, chunks_per_slice(p.inputs));
  const int ring_bytes = kStages * stage_bytes(kFormat, rows);
  const uint32_t ring = shared_address(rings + warp_id() * ring_bytes);

  const Weights weights(p, first_output);
  const RowCopier<kRows> x(rows, [&](int i) { return p.x.row<T>(first_row + i); });
  const auto load_weights = [&](int chunk, uint32_t stage) {
    if (chunk < chunks) weights.copy(p, stage, first_chunk + chunk, read_policy(row_tiles == 1));
  };
  const auto load_x = [&](int chunk, uint32_t stage) {
    if (chunk < chunks)
      x.copy_chunk(p.inputs, p.aligned, stage + Weights::kBytes, first_chunk + chunk, read_policy(false));
    commit_copies();
  };

  let_next_kernel_start();
  if (!p.constant_weight) {
    const int bytes = lesser(lesser(chunks, kStages) * kChunkBytes, 2 * p.inputs / 16 * 16 - first_chunk * kChunkBytes);
    if (kFormat == WeightFormat::kDense && blockIdx.x < first_wave && p.aligned && lane_id() < outputs && bytes > 0) {
      prefetch_to_l2(p.weight_row<T>(first_output + lane_id()) + first_chunk * kInputChunk, bytes);
    }
    wait_for_earlier_kernels();
  }
#pragma unroll
  for (int s = 0; s < kStages; ++s) load_weights(s, ring + s * stage_bytes(kFormat, rows));
  wait_for_earlier_kernels();
#pragma unroll
  for (int s = 0; s < kStages; ++s) load_x(s, ring + s * stage_bytes(kFormat, rows));

  float sums[kRowFragments][4] = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const uint32_t stage = ring + chunk % kStages * stage_bytes(kFormat, rows);
    wait_for_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      HalfChunk fragments;
      weights.read(p, fragments, stage, first_chunk + chunk, h);
      multiply_half<T>(sums, fragments, stage + Weights::kBytes, h, rows);
    }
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

template <class T, WeightFormat kFormat, int kRowFragments, int kStages>
void launch_instance(const Backend& backend, const LinearParams& p) {
  constexpr int kRows = 8 * kRowFragments;
  const unsigned row_tiles = ceil_div(p.rows, kRows);  // neighbouring blocks share weights through L2
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, kOutputs), kThreads,
                  kMaxSlices * kStages * stage_bytes(kFormat, lesser(p.rows, kRows))};
  launch_kernel<few_rows_kernel<T, kFormat, kRowFragments, kStages>>("linear", backend, grid, p, row_tiles,
                                                                     4u * backend.sm_count);
}

// A small matrix gains from a deep ring, most of which loads while the previous kernel still runs. A large one gains
// more from a shallow ring, which lets more blocks share an SM. Nothing passes 96 KB.
template <class T, WeightFormat kFormat>
void launch_for_rows(const Backend& backend, const LinearParams& p) {
  constexpr int64_t kLargeElements = 28 << 20;
  if constexpr (kFormat == WeightFormat::kDense) {
    if (int64_t{p.outputs} * p.inputs > kLargeElements)
      return p.rows <= 8 ? launch_instance<T, kFormat, 1, 2>(backend, p)
                         : launch_instance<T, kFormat, 2, 2>(backend, p);
  }
  p.rows <= 8 ? launch_instance<T, kFormat, 1, 4>(backend, p) : launch_instance<T, kFormat, 2, 3>(backend, p);
}

}  // namespace

void launch_few_rows(const Backend& backend, const LinearParams& p) {
  with_weight_type(p, [&](auto element, auto format) { launch_for_rows<decltype(element), format()>(backend, p); });
}

}  // namespace samebits::cuda
