// mla_write. A block owns a token, and a thread one of its columns.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/mla/latent_cache.h"

namespace samebits::cuda {
namespace {

// At any alignment.
template <class T>
SAMEBITS_DEVICE void store_value(const LatentPart& part, Place place, int column, T value, float scale) {
  const auto store_as = [&](auto stored) { memcpy(part.row(place) + column * sizeof stored, &stored, sizeof stored); };
  if (part.is_float8()) return store_as(narrow<float8>(widen(value) / scale));
  if (part.element_bytes() == sizeof(T) && (part.dtype == DType::kFloat16) == std::is_same_v<T, half>)
    return store_as(value);
  // Through a whole word: nvcc 13.0 takes the low byte of a freshly rounded 16-bit value by converting it to an
  // integer.
  const uint32_t word =
      part.dtype == DType::kFloat16 ? pack_pair<half>(0, widen(value)) : pack_pair<bfloat16>(0, widen(value));
  store_as(uchar2{static_cast<uint8_t>(word >> 16), static_cast<uint8_t>(word >> 24)});
}

template <class T>
__global__ void __launch_bounds__(kMaxLatentColumns) mla_write_kernel(const __grid_constant__ MlaWriteParams p) {
  __shared__ float warp_largest[kMaxLatentColumns / kWarp];
  const LatentView& cache = p.cache;
  const int batch = blockIdx.x / p.rows.rows, row = blockIdx.x % p.rows.rows;
  const bool content = threadIdx.x < cache.content_columns;
  const int column = threadIdx.x - (content ? 0 : cache.content_columns);
  const LatentPart& part = content ? cache.content : cache.rotary;
  take_turn();
  const T value = (content ? p.rows.k : p.rows.v).row<T>(batch, 0, row)[column];
  const Place place = p.rows.destination(batch, row);
  if (place.page < 0) return;
  if (cache.scaling == LatentScales::kShared)
    return store_value(part, place, column, value, cache.scale_of(part, place, column));

  const float magnitude = fabsf(widen(value)), own_largest = warp_max(magnitude < INFINITY ? magnitude : 0);
  if (lane_id() == 0) warp_largest[warp_id()] = own_largest;
  __syncthreads();
  float scale = 1;
  if (part.is_float8()) {
    const int first = threadIdx.x / p.group_columns() * p.group_columns();
    float largest = 0;
    for (int i = 0; i < p.group_columns(); i += kWarp) largest = fmaxf(largest, warp_largest[(first + i) / kWarp]);
    scale = cache.scale_for(largest);
    if (threadIdx.x == first) cache.store_scale_for(largest, place, first);
  }
  store_value(part, place, column, value, scale);
}

}  // namespace

void launch(const Backend& backend, const MlaWriteParams& p) {
  const Grid grid{int64_t{p.rows.batch} * p.rows.rows, p.cache.content_columns + p.rotary_columns};
  with_element(p.rows.dtype, [&](auto element) {
    launch_kernel<mla_write_kernel<decltype(element)>>("mla_write", backend, grid, p);
  });
}

}  // namespace samebits::cuda
