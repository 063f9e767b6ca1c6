// MLA for float32 results, without tensor cores. A block owns one packed row, and each of its warps runs one run at a
// time. The row touches only the keys that it sees.
//
// Order of sums: a dot product deals its columns to 32 chains of fused multiply-adds, then warp_sum(). A tile's values
// and weights are chains over ascending keys, which start at zero and are then added to the rescaled state.
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/partials.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kLaneColumns = kMaxContentColumns / kWarp, kLaneRotary = kRotaryColumns / kWarp;

// Thread t's columns of a query or a key: t, t + 32 and so on. Those that do not exist are zeros.
struct Columns {
  float value[kLaneColumns] = {}, rest[kLaneRotary] = {};

  template <class At>
  SAMEBITS_DEVICE void read(const MlaParams& p, At at) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) value[i] = i * kWarp < p.value_dim() ? at(i * kWarp + lane_id()) : 0;
#pragma unroll
    for (int i = 0; i < kLaneRotary; ++i)
      rest[i] = p.key_dim > p.value_dim() ? at(p.value_dim() + i * kWarp + lane_id()) : 0;
  }
};

// Called for every column, so its several types are kept out of line.
__device__ __noinline__ float real_value(const LatentView& cache, const LatentPart& part, Place place, int column) {
  return read_element(part.row(place), part.dtype, column) * cache.scale_of(part, place, column);
}

SAMEBITS_DEVICE Columns read_key(const MlaParams& p, const LatentView& cache, Place place) {
  Columns key;
  if (place.page < 0) return key;
  key.read(p, [&](int column) {
    const bool rotary = column >= cache.content_columns;
    const LatentPart& part = rotary ? cache.rotary : cache.content;
    if (rotary) column -= cache.content_columns;
    return part.dtype == DType::kFloat32 ? reinterpret_cast<const float*>(part.row(place))[column]
                                         : real_value(cache, part, place, column);
  });
  return key;
}

struct RunState {
  float max = -INFINITY, sum = 0, values[kLaneColumns] = {};
};

SAMEBITS_DEVICE void attend_tile(const MlaParams& p, const MlaUnit& unit, int source, int first, const Columns& q,
                                 float scale, Place* places, float* scores, RunState& state) {
  const LatentView& cache = p.sources[source].cache;
  for (int key = lane_id(); key < kKeyTile; key += kWarp) places[key] = find_key(p, unit, source, first + key);
  __syncwarp();
  const auto sees = [&](int key) { return p.sparse ? places[key].page >= 0 : unit.keys.holds(first + key); };
  float top = state.max;
#pragma unroll 1
  for (int key = 0; key < kKeyTile; ++key) {
    if (!sees(key)) continue;
    const Columns k = read_key(p, cache, places[key]);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) dot = fmaf(k.value[i], q.value[i], dot);
#pragma unroll
    for (int i = 0; i < kLaneRotary; ++i) dot = fmaf(k.rest[i], q.rest[i], dot);
    const float score = warp_sum(dot) * scale;
    if (lane_id() == 0) scores[key] = score;
    top = fmaxf(top, score);
  }
  __syncwarp();
  const Weigher weigh = Weigher::under(top);
  RunState tile;
#pragma unroll 1
  for (int key = 0; key < kKeyTile; ++key) {
    if (!sees(key)) continue;
    const Columns k = read_key(p, cache, places[key]);
    const float weight = weigh(scores[key]);
    tile.sum += weight;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) tile.values[i] = fmaf(k.value[i], weight, tile.values[i]);
  }
  __syncwarp();
  const float rescale = weigh(state.max);
  state.max = top;
  state.sum = fmaf(state.sum, rescale, tile.sum);
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) state.values[i] = fmaf(state.values[i], rescale, tile.values[i]);
}

__global__ void __launch_bounds__(kThreads, 1) float32_kernel(const __grid_constant__ MlaParams p) {
  __shared__ Place places[kWarps][kKeyTile];
  __shared__ float scores[kWarps][kKeyTile], values[kWarps][kMaxContentColumns];
  __shared__ float2 headers[kWarps];
  take_turn();
  clear_unowned_rows<float>(p, blockIdx.x * kWarps + warp_id(), gridDim.x * kWarps);
  if (blockIdx.x >= p.rows.launch.units) return;
  const MlaUnit unit = read_mla_unit(p, blockIdx.x);
  if (unit.count == 0) return;

  const RowIndex index = RowIndex::of_folded(p.rows, unit.sequence.batch, unit.sequence.first_row, 0, unit.first);
  const auto query = [&](int column) {
    return p.q_dtype == DType::kFloat32 ? index.in<float>(p.rows.q)[column] : widen(index.in<float8>(p.rows.q)[column]);
  };
  Columns q;
  q.read(p, query);
  const float scale = row_score_scale(p, unit.sequence, unit.first);

  float max = -INFINITY, sum = 0, totals[kMaxContentColumns / kThreads] = {};
  const MlaRuns runs = p.launch.runs;
  const UnitTiles tiles(p, unit);
  const TileSpan span = UnitTiles::walked(p, unit);
  for (int first = runs.run_of(span.begin), end_run = runs.run_of(span.end - 1) + 1; first < end_run; first += kWarps) {
    if (const int warp = warp_id(); first + warp < end_run) {
      RunState state;
      const int end = lesser(runs.first_tile(first + warp + 1), span.end);
      for (int tile = greater(runs.first_tile(first + warp), span.begin); tile < end; tile = tiles.after(tile))
        attend_tile(p, unit, tiles.source_of(tile), tiles.first_key(tile), q, scale, places[warp], scores[warp], state);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) values[warp][i * kWarp + lane_id()] = state.values[i];
      if (lane_id() == 0) headers[warp] = {state.max, state.sum};
    }
    __syncthreads();
    for (int warp = 0; warp < lesser(kWarps, end_run - first); ++warp) {
      const Fold fold(max, headers[warp].x);
      max = fold.max;
      sum = fold(sum, headers[warp].y);
#pragma unroll
      for (int i = 0; i < kMaxContentColumns / kThreads; ++i)
        totals[i] = fold(totals[i], values[warp][i * kThreads + threadIdx.x]);
    }
    __syncthreads();
  }
  const OutputRow<float> out(p.rows, index, 0, max, sum);
#pragma unroll
  for (int i = 0; i < kMaxContentColumns / kThreads; ++i) out.store(i * kThreads + threadIdx.x, totals[i]);
  if (threadIdx.x == 0) report_row<float>(p, index, {max, sum, max});
}

}  // namespace

void launch_mla_float32(const Backend& backend, const MlaParams& p) {
  launch_kernel<float32_kernel>("mla_attention", backend, {greater(p.rows.launch.blocks, 1), kThreads}, p);
}

}  // namespace samebits::cuda
