// linear for prefill and large batches, on any GPU and in any layout.
//
// A block owns 128 outputs and 64 or 128 rows; a warp owns 32 outputs and half the rows. It walks the slices in turn,
// adding each finished slice to a second set of accumulators. linear.cuh has the order of sums.
#include "core/cuda/staging.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = kManyRowsOutputs;
constexpr int kThreads = 8 * kWarp;
constexpr int kChunkBytes = 2 * kInputChunk;
constexpr int kSharedBytes = 96 * 1024;  // what every supported device allows
constexpr int kRowsPerSweep = kThreads / 8;

template <int kRows>
struct Tile {
  static constexpr int kStageBytes = (kOutputs + kRows) * kChunkBytes;  // weights, then x
  static constexpr int kStages = kSharedBytes / kStageBytes;
  static constexpr int kRowFragments = kRows / 2 / 16;
  static constexpr int kSweeps = (kOutputs + kRows) / kRowsPerSweep;
  using Sums = float[kRowFragments][4][4];
};

SAMEBITS_DEVICE int first_warp_output() { return warp_id() % 4 * 32; }
template <int kRows>
SAMEBITS_DEVICE int first_warp_row() {
  return warp_id() / 4 * (kRows / 2);
}

template <class T, int kRows>
SAMEBITS_DEVICE void multiply_chunk(typename Tile<kRows>::Sums& sums, uint32_t stage) {
  const int lane = lane_id();
#pragma unroll
  for (int step = 0; step < kInputChunk / 16; ++step) {
    uint32_t weights[2][4], x[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int output = first_warp_output() + 16 * i + lane / 16 * 8 + lane % 8;
      load_matrices(weights[i], stage + swizzled<kChunkBytes>(output, 2 * step + lane / 8 % 2));
    }
#pragma unroll
    for (int f = 0; f < Tile<kRows>::kRowFragments; ++f) {
      const int row = kOutputs + first_warp_row<kRows>() + 16 * f + lane % 16;
      load_matrices(x, stage + swizzled<kChunkBytes>(row, 2 * step + lane / 16));
#pragma unroll
      for (int o = 0; o < 4; ++o) mma<T>(sums[f][o], x, weights[o / 2][o % 2 * 2], weights[o / 2][o % 2 * 2 + 1]);
    }
  }
}

template <class T, int kRows>
SAMEBITS_DEVICE void store_tile(const LinearParams& p, const typename Tile<kRows>::Sums& totals, int first_row,
                                int first_output) {
#pragma unroll
  for (int r = 0; r < 2 * Tile<kRows>::kRowFragments; ++r) {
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

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads)
    many_rows_kernel(const __grid_constant__ LinearParams p, unsigned row_tiles) {
  using Shape = Tile<kRows>;
  extern __shared__ __align__(128) char stages[];
  const int first_row = blockIdx.x % row_tiles * kRows, first_output = blockIdx.x / row_tiles * kOutputs;
  const int chunks = ceil_div(p.inputs, kInputChunk), piece = threadIdx.x % 8;

  // Rows and outputs past the edge repeat the last real one; their results are never stored.
  const T* sources[Shape::kSweeps];
#pragma unroll
  for (int i = 0; i < Shape::kSweeps; ++i) {
    const int row = i * kRowsPerSweep + threadIdx.x / 8;
    sources[i] = i < kOutputs / kRowsPerSweep ? p.weight_row<T>(lesser(first_output + row, p.outputs - 1))
                                              : p.x.row<T>(lesser(first_row + row - kOutputs, p.rows - 1));
  }
  const auto stage_of = [&](int chunk) { return shared_address(stages) + chunk % Shape::kStages * Shape::kStageBytes; };
  const auto load_chunk = [&](int chunk) {
    const int column = chunk * kInputChunk + piece * 8, bytes = piece_bytes(2 * p.inputs, 2 * column);
    if (chunk < chunks) {
      copy_pieces<T, Shape::kSweeps>(p.aligned, [&](int i) {
        return Piece{stage_of(chunk) + swizzled<kChunkBytes>(i * kRowsPerSweep + threadIdx.x / 8, piece),
                     sources[i] + column, bytes};
      });
    }
    commit_copies();
  };

  take_turn();
  for (int chunk = 0; chunk < Shape::kStages - 1; ++chunk) load_chunk(chunk);
  typename Shape::Sums totals = {};
  for (int chunk = 0; chunk < chunks;) {
    typename Shape::Sums sums = {};
    for (const int end = lesser(chunk + chunks_per_slice(p.inputs), chunks); chunk < end; ++chunk) {
      wait_for_copies<Shape::kStages - 2>();
      __syncthreads();
      load_chunk(chunk + Shape::kStages - 1);
      multiply_chunk<T, kRows>(sums, stage_of(chunk));
    }
#pragma unroll
    for (int i = 0; i < 16 * Shape::kRowFragments; ++i)
      totals[i / 16][i / 4 % 4][i % 4] += sums[i / 16][i / 4 % 4][i % 4];
  }
  store_tile<T, kRows>(p, totals, first_row, first_output);
}

template <class T, int kRows>
void launch_instance(const Backend& backend, const LinearParams& p) {
  const unsigned row_tiles = ceil_div(p.rows, kRows);
  const Grid grid{int64_t{row_tiles} * ceil_div(p.outputs, kOutputs), kThreads, kSharedBytes};
  launch_kernel<many_rows_kernel<T, kRows>>("linear", backend, grid, p, row_tiles);
}

template <class T>
void launch_for_rows(const Backend& backend, const LinearParams& p) {
  const bool tall = p.rows > 64 && int64_t{ceil_div(p.rows, 128)} * ceil_div(p.outputs, kOutputs) >= backend.sm_count;
  tall ? launch_instance<T, 128>(backend, p) : launch_instance<T, 64>(backend, p);
}

}  // namespace

void launch_many_rows(const Backend& backend, const LinearParams& p) {
  p.dtype == DType::kFloat16 ? launch_for_rows<half>(backend, p) : launch_for_rows<bfloat16>(backend, p);
}

}  // namespace samebits::cuda
