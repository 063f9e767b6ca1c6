// linear for prefill and large batches, on any GPU and in any layout.
//
// A block owns 128 outputs and 64 or 128 rows; a warp owns 32 outputs and half the rows. It walks the slices in turn,
// adding each finished slice to a second set of accumulators. geometry.h has the order of sums.
#include "ops/linear/cuda/staged_weights.cuh"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = kManyRowsOutputs;
constexpr int kWarps = kOutputs / kFragment, kThreads = kWarps * kWarp;  // each warp copies one fragment
constexpr int kSharedBytes = 96 * 1024;                                  // what every supported device allows

template <int kRows>
using Sums = float[kRows / 2 / 16][4][4];

SAMEBITS_DEVICE int first_warp_output() { return warp_id() % 4 * 32; }
template <int kRows>
SAMEBITS_DEVICE int first_warp_row() {
  return warp_id() / 4 * (kRows / 2);
}

// Here x is the tensor core's long side, and a fragment of weights is two of its short ones.
template <class T, int kRows>
SAMEBITS_DEVICE void multiply_chunk(Sums<kRows>& sums, const HalfChunk (&weights)[2][2], uint32_t staged_x) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int f = 0; f < kRows / 2 / 16; ++f) {
      uint32_t x[4];
      const int row = first_warp_row<kRows>() + 16 * f + lane_id() % 16;
      load_matrices(x, staged_x + swizzled<kChunkBytes>(row, 2 * step + lane_id() / 16));
#pragma unroll
      for (int o = 0; o < 4; ++o) {
        const uint32_t (&own)[4] = weights[o / 2][step / 2][step % 2];
        mma<T>(sums[f][o], x, own[o % 2], own[o % 2 + 2]);
      }
    }
  }
}

template <class T, int kRows>
SAMEBITS_DEVICE void store_tile(const LinearParams& p, const Sums<kRows>& totals, int first_row, int first_output) {
#pragma unroll
  for (int r = 0; r < kRows / 16; ++r) {
    const int row = first_row + first_warp_row<kRows>() + 8 * r + lane_id() / 4;
    if (row >= p.rows) continue;
    T* out = p.out.row<T>(row);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int output = first_output + first_warp_output() + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if (output < p.outputs) out[output] = finish_output<T>(p, output, totals[r / 2][i / 2][r % 2 * 2 + i % 2]);
    }
  }
}

template <class T, WeightFormat kFormat, int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 64 && kFormat == WeightFormat::kDense ? 2 : 1)
    many_rows_kernel(const __grid_constant__ LinearParams p, unsigned row_tiles) {
  using Weights = StagedFragment<T, kFormat>;
  constexpr int kWeightBytes = kWarps * staged_fragment_bytes(kFormat),
                kStageBytes = kWeightBytes + kRows * kChunkBytes;
  constexpr int kStages = lesser(kSharedBytes / kStageBytes, 4), kWarpRows = kRows / kWarps;
  extern __shared__ __align__(128) char stages[];
  const int first_row = blockIdx.x % row_tiles * kRows, first_output = blockIdx.x / row_tiles * kOutputs;
  const int chunks = ceil_div(p.inputs, kInputChunk);

  // Rows past the edge repeat the last real one; their results are never stored.
  const RowCopier<kWarpRows> x(kWarpRows, p.inputs, [&](int i) {
    return p.x.row<T>(lesser(first_row + warp_id() * kWarpRows + i, p.rows - 1));
  });
  const Weights copied(p, first_output + warp_id() * kFragment);
  const auto stage_of = [&](int chunk) { return shared_address(stages) + chunk % kStages * kStageBytes; };
  const auto load_chunk = [&](int chunk) {
    if (chunk < chunks) {
      copied.template copy<1>(p, stage_of(chunk) + warp_id() * staged_fragment_bytes(kFormat), chunk);
      x.copy_chunk(p.aligned, stage_of(chunk) + kWeightBytes + warp_id() * kWarpRows * kChunkBytes, chunk);
    }
    commit_copies();
  };

  take_turn();
  for (int chunk = 0; chunk < kStages - 1; ++chunk) load_chunk(chunk);

  Sums<kRows> totals = {};
  for (int chunk = 0; chunk < chunks;) {
    Sums<kRows> sums = {};
    for (const int end = lesser(chunk + chunks_per_slice(p.inputs), chunks); chunk < end; ++chunk) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      load_chunk(chunk + kStages - 1);
      HalfChunk weights[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        copied.read(weights[i],
                    stage_of(chunk) + (first_warp_output() / kFragment + i) * staged_fragment_bytes(kFormat));
      multiply_chunk<T, kRows>(sums, weights, stage_of(chunk) + kWeightBytes);
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) totals[i / 16][i / 4 % 4][i % 4] += sums[i / 16][i / 4 % 4][i % 4];
  }
  store_tile<T, kRows>(p, totals, first_row, first_output);
}

template <class T, WeightFormat kFormat, int kRows>
void launch_instance(const Backend& backend, const LinearParams& p) {
  const unsigned row_tiles = ceil_div(p.rows, kRows);
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, kOutputs), kThreads, kSharedBytes};
  launch_kernel<many_rows_kernel<T, kFormat, kRows>>("linear", backend, grid, p, row_tiles);
}

}  // namespace

void launch_many_rows(const Backend& backend, const LinearParams& p) {
  with_weight_type(p, [&](auto element, auto format) {
    p.portable.many_rows == 128 ? launch_instance<decltype(element), format(), 128>(backend, p)
                                : launch_instance<decltype(element), format(), 64>(backend, p);
  });
}

}  // namespace samebits::cuda
