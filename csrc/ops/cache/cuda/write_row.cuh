// A warp stores one head of one token.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/cache/params.h"

namespace samebits::cuda {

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
SAMEBITS_DEVICE void write_row(const CacheView& cache, const CacheSide& side, Place place, int head, const T* source) {
  if (cache.dtype == DType::kFloat8E4M3) {
    quantize_row(side, place, head, source, side.width);
  } else {
    copy_row(side.rows.row<T>(place.page, head, place.offset), source, side.width);
  }
}

}  // namespace samebits::cuda
