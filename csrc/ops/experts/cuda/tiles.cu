// experts for sorted pairs, on any GPU and in any layout. A block runs linear's loop for many rows on one Tile.
#include "ops/experts/cuda/tile.cuh"
#include "ops/linear/cuda/many_rows.cuh"

namespace samebits::cuda {
namespace {

using namespace many_rows;
constexpr int kRows = kPortableTileRows;
static_assert(kThreads == kTileThreads);

template <class T, WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads, kFormat == WeightFormat::kDense ? 2 : 1)
    tiles_kernel(const __grid_constant__ ExpertsParams p, Stage stage) {
  extern __shared__ __align__(128) char stages[];
  take_turn();
  if (blockIdx.x / output_tiles(p, stage) >= *p.scratch.tile_count) return;
  const Tile tile(p, stage, blockIdx.x, kRows);
  const auto row_at = [&](int i) {  // rows past the last repeat it
    const int place = tile.first_row + lesser(i, tile.rows - 1);
    return stage == Stage::kGated ? wide_row<T>(p, place) : inner_row<T>(p, place);
  };
  Sums<kRows> totals = {};
  const int copied = warp_id() / 4, group = first_warp_output() / kGroupOutputs;
  multiply_tile<T, kFormat, kRows>(totals, tile.matrix(p, copied),
                                   tile.first_output(copied) + warp_id() % 4 * kFragment, row_at, [] {});

  __syncthreads();  // the stages now serve for the results
  const ExpertMatrix own = tile.matrix(p, group);
#pragma unroll
  for (int o = 0; o < 4; ++o) {
    const int column = first_warp_output() + 8 * o + lane_id() % 4 * 2;
    const int output = tile.first_output(group) + column % kGroupOutputs;
    const float biases[2] = {bias_of<T>(own, output), bias_of<T>(own, output + 1)};
#pragma unroll
    for (int r = 0; r < kRows / 16; ++r) {
      const float* const pair = totals[r / 2][o] + r % 2 * 2;
      const int row = first_warp_row<kRows>() + 8 * r + lane_id() / 4;
      store_shared_4(shared_address(stages) + row * kStagingPitch + 2 * column,
                     pack_pair<T>(pair[0] + biases[0], pair[1] + biases[1]));
    }
  }
  __syncthreads();
  tile.store<T>(p, shared_address(stages));
}

}  // namespace

void launch_tiles(const Backend& backend, const ExpertsParams& p) {
  launch_sorting(backend, p, kRows);
  with_expert_type(p, [&](auto element, auto format) {
    for (const Stage stage : {Stage::kGated, Stage::kDown}) {
      const Grid grid{int64_t{most_tiles(p.pairs(), p.experts, kRows)} * output_tiles(p, stage), kThreads,
                      kSharedBytes};
      launch_kernel<tiles_kernel<decltype(element), format()>>("experts", backend, grid, p, stage);
    }
  });
}

}  // namespace samebits::cuda
