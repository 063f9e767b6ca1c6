// Launches the kernels that attention's plan names.
#include "core/cuda/element.cuh"
#include "ops/attention/cuda/kernels.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const AttentionParams& p) {
  if (p.launch.schedule == AttentionSchedule::kPrefill) return launch_prefill(backend, p);
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    p.cache.dtype == DType::kFloat8E4M3 ? launch_decode<T, float8>(backend, p) : launch_decode<T, T>(backend, p);
  });
  if (p.launch.pool.slots > 0) launch_fold(backend, p);
}

}  // namespace samebits::cuda
