// linear for a few rows on any GPU and in any layout, where the time is the weights' trip from memory. It also serves
// quantised weights on Hopper, since mma.sync needs fewer instructions round the widening than wgmma does.
//
// A block owns up to four fragments of 16 outputs (the tensor core's long side), and up to 32 rows. Each of its 8 warps
// owns one slice of the input axis and streams it through a private ring of stages, so the loop has no block-wide
// barrier. geometry.h has the order of sums.
#include "ops/linear/cuda/staged_weights.cuh"

namespace samebits::cuda {
namespace {

constexpr int kThreads = kMaxSlices * kWarp;

template <int kFragments, int kRows>
using Sums = float[kFragments][kRows / 8][4];

// One chunk of x, as the tensor cores take it. Rows past the edge repeat the last one; their results are never stored.
template <int kRows>
struct StagedRows {
  uint32_t offsets[kRows / 8][2];  // this thread's piece of each half, in a stage

  SAMEBITS_DEVICE StagedRows(int start, int rows) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      offsets[i / 2][i % 2] =
          kept(start + swizzled<kChunkBytes>(lesser(i / 2 * 8 + lane_id() % 8, rows - 1), i % 2 * 4 + lane_id() / 8));
    }
  }
};

template <class T, WeightFormat kFormat, int kFragments, int kRows>
SAMEBITS_DEVICE void multiply_chunk(Sums<kFragments, kRows>& sums, const StagedFragment<T, kFormat>& reader,
                                    const StagedRows<kRows>& rows, uint32_t stage) {
  uint32_t x[kRows / 8][2][4];
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) load_matrices(x[i / 2][i % 2], stage + rows.offsets[i / 2][i % 2]);
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    HalfChunk weights[2];
    reader.read(weights, stage + fragment * staged_fragment_bytes(kFormat));
#pragma unroll
    for (int i = 0; i < 4 * (kRows / 8); ++i) {
      const int f = i % (kRows / 8), step = i / (kRows / 8), h = step / 2;
      mma<T>(sums[fragment][f], weights[h][step % 2], x[f][h][step % 2 * 2], x[f][h][step % 2 * 2 + 1]);
    }
  }
}

// Each warp leaves its slice's sums [row][output] at the start of its ring, and a thread adds up two outputs.
template <class T, int kFragments, int kRows>
SAMEBITS_DEVICE void add_slices(const LinearParams& p, const Sums<kFragments, kRows>& sums, char* rings, int ring_bytes,
                                int first_row, int rows, int first_output) {
  constexpr int kOutputs = kFragments * kFragment, kPitch = kOutputs + 4;  // padded, against bank conflicts
  const auto slice_sums = [&](int slice) { return reinterpret_cast<float*>(rings + slice * ring_bytes); };
#pragma unroll
  for (int i = 0; i < kFragments * kRows / 2; ++i) {
    const int fragment = i / (kRows / 2), f = i % (kRows / 2) / 4, row = 8 * f + lane_id() % 4 * 2 + i % 2;
    const int output = fragment * kFragment + lane_id() / 4 + i / 2 % 2 * 8;
    if (row < rows) slice_sums(warp_id())[row * kPitch + output] = sums[fragment][f][i % 4];
  }
  __syncthreads();
  const int column = threadIdx.x % (kOutputs / 2) * 2, output = first_output + column;
#pragma unroll 1
  for (int row = threadIdx.x / (kOutputs / 2); row < rows; row += kThreads / (kOutputs / 2)) {
    float2 total{};
#pragma unroll
    for (int slice = 0; slice < kMaxSlices; ++slice) {
      const float2 v = *reinterpret_cast<const float2*>(slice_sums(slice) + row * kPitch + column);
      total.x += v.x, total.y += v.y;
    }
    T* const out = p.out.row<T>(first_row + row);
    if (output < p.outputs) out[output] = finish_output<T>(p, output, total.x);
    if (output + 1 < p.outputs) out[output + 1] = finish_output<T>(p, output + 1, total.y);
  }
}

template <class T, WeightFormat kFormat, int kFragments, int kRows>
__global__ void __launch_bounds__(kThreads, kFragments* kRows > 32 && kRows > 16 ? 1 : 2)
    few_rows_kernel(const __grid_constant__ LinearParams p, Divisor row_tiles, unsigned first_wave) {
  constexpr int kWeightBytes = kFragments * staged_fragment_bytes(kFormat);
  extern __shared__ __align__(128) char rings[];
  const FewRowsTiling& t = p.portable.few_rows;
  let_next_kernel_start();
  const int block = blockIdx.x, first_row = block % row_tiles * kRows, rows = lesser(p.rows - first_row, kRows);
  const int first_output = block / row_tiles * kFragments * kFragment;
  const int first = uniform_warp_id() * chunks_per_slice(p.inputs);
  const int end = lesser(first + chunks_per_slice(p.inputs), ceil_div(p.inputs, kInputChunk));
  const int stage_bytes = t.stage_bytes(kFormat), ring_bytes = t.stages * stage_bytes;
  const uint32_t ring = shared_address(rings) + uniform_warp_id() * ring_bytes;

  const StagedFragment<T, kFormat> weights(p, first_output);
  const RowCopier<kRows> x(rows, p.inputs, [&](int i) { return p.x.row<T>(first_row + i); });
  const StagedRows<kRows> staged_rows(kWeightBytes, rows);
  const auto load_weights = [&](int chunk, uint32_t stage) { weights.template copy<kFragments>(p, stage, chunk); };
  const auto load_x = [&](int chunk, uint32_t stage) { x.copy_chunk(p.aligned, stage + kWeightBytes, chunk); };

  const int at_first = lesser(end - first, t.stages);
#pragma unroll 1
  for (int i = 0; i < at_first; ++i) {
    if (p.constant_weight) {
      load_weights(first + i, ring + i * stage_bytes);
    } else if (blockIdx.x < first_wave) {
      weights.template prefetch<kFragments>(p, first + i);
    }
  }
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int i = 0; i < t.stages; ++i) {
    if (i < at_first) load_x(first + i, ring + i * stage_bytes);
    if (i < at_first && !p.constant_weight) load_weights(first + i, ring + i * stage_bytes);
    commit_copies();
  }

  Sums<kFragments, kRows> sums = {};
  uint32_t stage = ring;
#pragma unroll 1
  for (int chunk = first; chunk < end; ++chunk) {
    wait_for_copies<kMaxFewRowsStages - 1>(t.stages - 1);
    __syncwarp();
    multiply_chunk<T, kFormat, kFragments>(sums, weights, staged_rows, stage);
    __syncwarp();
    if (chunk + t.stages < end) load_weights(chunk + t.stages, stage), load_x(chunk + t.stages, stage);
    commit_copies();
    if ((stage += stage_bytes) == ring + ring_bytes) stage = ring;
  }
  add_slices<T, kFragments, kRows>(p, sums, rings, ring_bytes, first_row, rows, first_output);
}

template <class T, WeightFormat kFormat, int kFragments, int kRows>
void launch_instance(const Backend& backend, const LinearParams& p) {
  const FewRowsTiling& t = p.portable.few_rows;
  constexpr bool kDense = kFormat == WeightFormat::kDense;
  if constexpr (kFragments < (kDense ? 1 : kMaxFewRowsFragments)) {
    if (t.fragments > kFragments) return launch_instance<T, kFormat, 2 * kFragments, kRows>(backend, p);
  }
  if constexpr (kRows < (kDense ? kFewRows : kMaxFewRowsTile)) {
    if (t.rows > kRows) return launch_instance<T, kFormat, kFragments, 2 * kRows>(backend, p);
  }
  const int row_tiles = ceil_div(p.rows, kRows);  // neighbouring blocks share weights through L2
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, t.outputs()), kThreads, t.shared_bytes(kFormat),
                  Carveout::kLargest};
  launch_kernel<few_rows_kernel<T, kFormat, kFragments, kRows>>("linear", backend, grid, p, Divisor::of(row_tiles),
                                                                4u * backend.sm_count);
}

}  // namespace

void launch_few_rows(const Backend& backend, const LinearParams& p) {
  with_weight_type(p,
                   [&](auto element, auto format) { launch_instance<decltype(element), format(), 1, 8>(backend, p); });
}

}  // namespace samebits::cuda
