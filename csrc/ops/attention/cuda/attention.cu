// Launches the kernels that attention's plan names.
#include "core/cuda/element.cuh"
#include "ops/attention/cuda/kernels.cuh"

namespace samebits::cuda {
namespace {

// A workspace may hold anything. Meanwhile the queue kernel plans, and asks L2 for its first keys.
__global__ void reset_queue_kernel(const __grid_constant__ AttentionParams p) {
  int4* const counters = reinterpret_cast<int4*>(p.launch.queue.counters());
  take_turn();
  for (int i = lane_id(); i < sizeof(WorkQueue::Counters) / sizeof(int4); i += kWarp) counters[i] = {};
}

template <class T, class Stored>
void launch_kernels(const Backend& backend, const AttentionParams& p) {
  if (!on_queue_kernel(p.launch.schedule)) {
    launch_decode<T, Stored>(backend, p);
    if (p.launch.pool.slots > 0) launch_fold(backend, p);
  } else if constexpr (sizeof(T) == 2) {
    if (p.launch.queue.counter_bytes > 0)
      launch_kernel<reset_queue_kernel>("attention", backend, {1, kWarp, 0, Carveout::kLargest}, p);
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
