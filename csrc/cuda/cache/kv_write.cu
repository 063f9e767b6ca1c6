// kv_write. A warp owns the key or the value of one token and head.
#include "cuda/common/element.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "params/cache.h"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;

template <class T>
SAMEBITS_DEVICE void copy_row(T* target, const T* source, int width) {
  constexpr int kStep = 16 / sizeof(T);
  for (int i = lane_id() * kStep; i < width; i += kWarp * kStep)
    Chunk<T>::load(source + i, width - i).store(target + i, width - i);
}

template <class T>
SAMEBITS_DEVICE void quantize_row(const CacheSide& side, Place place, int head, const T* source, int width) {
  float scale = side.head_scale(head);
  if (side.token_scales) {
    float largest = 0;
    for (int i = lane_id(); i < width; i += kWarp) {
      const float magnitude = fabsf(widen(source[i]));
      if (magnitude < INFINITY) largest = fmaxf(largest, magnitude);
    }
    scale = token_scale_for(warp_max(largest));
    if (lane_id() == 0) *side.scale_address(place, head) = scale;
  }
  float8* target = side.rows.row<float8>(place.page, head, place.offset);
  for (int i = lane_id(); i < width; i += kWarp) target[i] = narrow<float8>(widen(source[i]) / scale);
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) kv_write_kernel(const __grid_constant__ KvWriteParams p) {
  const int task = blockIdx.x * kWarps + warp_id();
  const bool values = task % 2;
  const int head = task / 2 % p.cache.heads, token = task / 2 / p.cache.heads;
  const int batch = token / p.rows, row = token % p.rows;
  take_turn();
  if (batch >= p.batch) return;

  const Place place = p.destination(batch, row);
  if (place.page < 0) return;
  const CacheSide& side = values ? p.cache.v : p.cache.k;
  const T* source = (values ? p.v : p.k).row<T>(batch, head, row);
  if (p.cache.dtype == DType::kFloat8E4M3) {
    quantize_row(side, place, head, source, p.cache.head_dim);
  } else {
    copy_row(side.rows.row<T>(place.page, head, place.offset), source, p.cache.head_dim);
  }
}

}  // namespace

void launch(const Backend& backend, const KvWriteParams& p) {
  const int64_t tasks = int64_t{2} * p.batch * p.rows * p.cache.heads;
  with_element(p.dtype, [&](auto element) {
    launch_kernel<kv_write_kernel<decltype(element)>>("kv_write", backend,
                                                      {ceil_div<int64_t>(tasks, kWarps), kWarps * kWarp}, p);
  });
}

}  // namespace samebits::cuda
