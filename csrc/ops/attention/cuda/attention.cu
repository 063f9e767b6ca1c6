// Launches the kernels that attention's plan names.
#include "core/cuda/element.cuh"
#include "ops/attention/cuda/kernels.cuh"

namespace samebits::cuda {
namespace {

template <class T, class Stored>
void launch_kernels(const Backend& backend, const AttentionParams& p) {
  if (!on_queue_kernel(p.launch.schedule)) {
    launch_decode<T, Stored>(backend, p);
    if (p.launch.pool.slots > 0) launch_fold(backend, p);
  } else if constexpr (sizeof(T) == 2) {
    launch_plan(backend, p);
    launch_queue<T, Stored>(backend, p);
  }
}

}  // namespace

void launch(const Backend& backend, const AttentionParams& p) {
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    p.cache.dtype == DType::kFloat8E4M3 ? launch_kernels<T, float8>(backend, p) : launch_kernels<T, T>(backend, p);
  });
}

}  // namespace samebits::cuda
