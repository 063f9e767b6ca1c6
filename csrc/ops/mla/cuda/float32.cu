// MLA for float32 results, without tensor cores. A block owns one packed row, and each of its warps runs one chain at a
// time. The row touches only the keys that it sees.
//
// Order of sums: a dot product deals its columns to 32 chains of fused multiply-adds, then warp_sum(). A tile's values
// and weights are chains over ascending keys, which start at zero and are then added to the rescaled state.
#include "ops/attention/cuda/output.cuh"
#include "ops/mla/cuda/kernels.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kLaneColumns = kMaxContentColumns / kWarp, kLaneRotary = kRotaryColumns / kWarp;

// Thread t's columns of a query or a key: t, t + 32 and so on. Those that do not exist are zeros.
struct Columns {
  float content[kLaneColumns] = {}, rotary[kLaneRotary] = {};

  template <class Content, class Rotary>
  SAMEBITS_DEVICE void read(const MlaParams& p, Content content_at, Rotary rotary_at) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      content[i] = i * kWarp < p.value_dim() ? content_at(i * kWarp + lane_id()) : 0;
#pragma unroll
    for (int i = 0; i < kLaneRotary; ++i) rotary[i] = p.key_dim > p.value_dim() ? rotary_at(i * kWarp + lane_id()) : 0;
  }
};

// Called for every column, so its several types are kept out of line.
__device__ __noinline__ float real_value(const LatentView& cache, const LatentPart& part, Place place, int column) {
  return read_element(part.row(place), part.dtype, column) * cache.scale_of(part, place, column);
}

SAMEBITS_DEVICE Columns read_key(const MlaParams& p, const LatentView& cache, Place place) {
  const auto from = [&](const LatentPart& part) {
    return [&, row = reinterpret_cast<const float*>(part.row(place))](int column) {
      return part.dtype == DType::kFloat32 ? row[column] : real_value(cache, part, place, column);
    };
  };
  Columns key;
  if (place.page >= 0) key.read(p, from(cache.content), from(cache.rotary));
  return key;
}

struct ChainState {
  float max = -INFINITY, sum = 0, values[kLaneColumns] = {};
};

SAMEBITS_DEVICE void attend_tile(const MlaParams& p, const MlaUnit& unit, const ChainWalk& walk, const Columns& q,
                                 float scale, Place* places, float* scores, ChainState& state) {
  const LatentView& cache = p.sources[walk.source].cache;
  const int first = walk.tile * kKeyTile;
  for (int key = lane_id(); key < kKeyTile; key += kWarp) places[key] = find_key(p, unit, walk.source, first + key);
  __syncwarp();
  const auto sees = [&](int key) { return p.sparse ? places[key].page >= 0 : unit.keys.holds(first + key); };
  float top = state.max;
#pragma unroll 1
  for (int key = 0; key < kKeyTile; ++key) {
    if (!sees(key)) continue;
    const Columns k = read_key(p, cache, places[key]);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) dot = fmaf(k.content[i], q.content[i], dot);
#pragma unroll
    for (int i = 0; i < kLaneRotary; ++i) dot = fmaf(k.rotary[i], q.rotary[i], dot);
    const float score = warp_sum(dot) * scale;
    if (lane_id() == 0) scores[key] = score;
    top = fmaxf(top, score);
  }
  __syncwarp();
  const Weigher weigh = Weigher::under(top);
  ChainState tile;
#pragma unroll 1
  for (int key = 0; key < kKeyTile; ++key) {
    if (!sees(key)) continue;
    const Columns k = read_key(p, cache, places[key]);
    const float weight = weigh(scores[key]);
    tile.sum += weight;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) tile.values[i] = fmaf(k.content[i], weight, tile.values[i]);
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
  clear_unowned_rows<float>(p.rows);
  if (blockIdx.x >= p.rows.launch.units) return;
  const MlaUnit unit = read_mla_unit(p, blockIdx.x);
  if (unit.count == 0) return;

  const RowIndex index = RowIndex::of_folded(p.rows, unit.sequence.batch, unit.sequence.first_row, 0, unit.first);
  const auto query = [&](int column) {
    return p.q_dtype == DType::kFloat32 ? index.in<float>(p.rows.q)[column] : widen(index.in<float8>(p.rows.q)[column]);
  };
  Columns q;
  q.read(p, query, [&](int column) { return query(p.value_dim() + column); });
  const float scale = row_score_scale(p, unit.sequence, unit.first);

  float max = -INFINITY, sum = 0, totals[kMaxContentColumns / kThreads] = {};
  for (int first = 0; first < unit.chains; first += kWarps) {
    if (const int warp = warp_id(); first + warp < unit.chains) {
      ChainState state;
      for (ChainWalk walk(p, unit, first + warp); !walk.done(); walk.advance(p, unit))
        attend_tile(p, unit, walk, q, scale, places[warp], scores[warp], state);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) values[warp][i * kWarp + lane_id()] = state.values[i];
      if (lane_id() == 0) headers[warp] = {state.max, state.sum};
    }
    __syncthreads();
    for (int warp = 0; warp < lesser(kWarps, unit.chains - first); ++warp) {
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
  if (threadIdx.x == 0) out.store_lse();
}

}  // namespace

void launch_mla_float32(const Backend& backend, const MlaParams& p) {
  launch_kernel<float32_kernel>("mla_attention", backend, {greater(p.rows.launch.blocks, 1), kThreads}, p);
}

}  // namespace samebits::cuda
