// embed. A block copies one row.
#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "ops/rows/params.h"

namespace samebits::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) embed_kernel(const __grid_constant__ EmbedParams p) {
  constexpr int kStep = 16 / sizeof(T);
  T* out = p.out.row<T>(blockIdx.x);
  take_turn();
  const T* source = p.source<T>(blockIdx.x);
  for (int64_t i = threadIdx.x * kStep; i < p.width; i += kThreads * kStep) {
    Chunk<T> chunk = Chunk<T>::load(source + i, source ? p.width - i : 0);
    if (source && p.scale != 1) {
#pragma unroll
      for (int j = 0; j < kStep; ++j) chunk.values[j] = narrow<T>(chunk[j] * p.scale);
    }
    chunk.store(out + i, p.width - i);
  }
}

}  // namespace

void launch(const Backend& backend, const EmbedParams& p) {
  with_element(p.dtype, [&](auto element) {
    launch_kernel<embed_kernel<decltype(element)>>("embed", backend, {p.rows, kThreads}, p);
  });
}

}  // namespace samebits::cuda
