// rope_kv_write, for few rows or any layout. A warp owns one head of q, k or v of one token, and keeps it in shared
// memory between the steps.
//
// Order of sums: rmsnorm's. A thread's two chunks of 8 columns are those of one thread in each of that kernel's two
// warps.
#include "core/cuda/launch.cuh"
#include "ops/cache/cuda/rope_kv_write_bulk.h"
#include "ops/cache/cuda/write_row.cuh"
#include "ops/cache/rope_kv_write.h"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kChunks = RopeKvWriteParams::kMaxHeadDim / (kWarp * kColumns);

template <class T>
using HeadPart = Columns<T>[kChunks];

SAMEBITS_DEVICE int first_column(int chunk) { return (chunk * kWarp + lane_id()) * kColumns; }

template <class T>
SAMEBITS_DEVICE void load_head(HeadPart<T>& part, const T* head, int width) {
#pragma unroll
  for (int c = 0; c < kChunks; ++c) part[c] = Columns<T>::load(head + first_column(c), width - first_column(c));
}

template <class T>
SAMEBITS_DEVICE void normalize_head(const RopeKvWriteParams& p, HeadPart<T>& part, const HeadPart<T>& weight) {
  float squares = 0;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) squares += warp_sum(add_squares(0.0f, part[c]));
  const float root = root_mean(squares, p.rope.head_dim, p.eps);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (first_column(c) < p.rope.head_dim) normalize(part[c], root, weight[c], p.weight_offset);
  }
}

// A thread's next two frequencies, which are all that it has for a head of 128.
struct Frequencies {
  float next, after;

  SAMEBITS_DEVICE static float load(const RopeParams& p, int pair) { return pair < p.pairs ? p.inv_freq[pair] : 0; }
};

template <class T>
SAMEBITS_DEVICE void turn_head(const RopeParams& p, int64_t position, Frequencies frequencies, T* head) {
#pragma unroll 1
  for (int pair = lane_id(); pair < p.pairs; pair += kWarp) {
    const Rotation rotation = Rotation::of(p, position, frequencies.next);
    frequencies = {frequencies.after, Frequencies::load(p, pair + 2 * kWarp)};
    T &first = head[p.first_column(pair)], &second = head[p.second_column(pair)];
    const float a = widen(first), b = widen(second);
    first = narrow<T>(rotation.first(a, b));
    second = narrow<T>(rotation.second(a, b));
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) rope_kv_write_kernel(const __grid_constant__ RopeKvWriteParams p) {
  __shared__ Columns<T> held[kWarps][kChunks * kWarp];
  __shared__ uint32_t sink;
  const CacheView& cache = p.write.cache;
  const int q_heads = static_cast<int>(p.rope.heads), kv_heads = cache.heads;
  const int task = blockIdx.x * kWarps + warp_id(), token = task / (q_heads + 2 * kv_heads);
  const int index = task % (q_heads + 2 * kv_heads), batch = token / p.write.rows, row = token % p.write.rows;
  const bool is_q = index < q_heads, is_v = index >= q_heads + kv_heads;
  const int width = is_v ? cache.v.width : p.rope.head_dim;
  const int head = is_q ? index : is_v ? index - q_heads - kv_heads : index - q_heads;
  const T* source = (is_q ? p.rope.x : is_v ? p.write.v : p.write.k).row<T>(batch, head, row);
  const T* weights = static_cast<const T*>(is_q ? p.q_weight : is_v ? nullptr : p.k_weight);
  touch_arguments(p, sink);
  take_turn();
  if (batch >= p.write.batch) return;

  // Every load starts before any is used: one after another, they would be most of the kernel's time.
  const Frequencies frequencies{Frequencies::load(p.rope, lane_id()), Frequencies::load(p.rope, lane_id() + kWarp)};
  const IndexWords position = p.rope.positions.fetch(batch, row);
  HeadPart<T> part, weight = {};
  load_head<T>(part, source, width);
  if (weights) load_head<T>(weight, weights, width);
  const Place place = is_q ? Place{} : p.write.destination(batch, row);
  if (!is_q && place.page < 0) return;

  if (weights) normalize_head<T>(p, part, weight);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) held[warp_id()][c * kWarp + lane_id()] = part[c];
  T* values = reinterpret_cast<T*>(held[warp_id()]);
  __syncwarp();
  if (!is_v) turn_head(p.rope, p.rope.positions.from(position, row), frequencies, values);
  __syncwarp();
  if (is_q) {
    copy_row(p.rope.out.row<T>(batch, head, row), values, width);
  } else {
    write_row(cache, is_v ? cache.v : cache.k, place, head, values);
  }
}

}  // namespace

void launch(const Backend& backend, const RopeKvWriteParams& p) {
  if (suits_bulk(p)) return launch_bulk(backend, p);
  const int64_t tasks = int64_t{p.write.batch} * p.write.rows * (p.rope.heads + 2 * p.write.cache.heads.value);
  const Grid grid{ceil_div<int64_t>(tasks, kWarps), kWarps * kWarp, 0, Carveout::kLargest};
  with_element(p.rope.dtype, [&](auto element) {
    launch_kernel<rope_kv_write_kernel<decltype(element)>>("rope_kv_write", backend, grid, p);
  });
}

}  // namespace samebits::cuda
