// kv_accept. A block owns the keys or the values of one sequence and head. A thread owns the same bytes of every token,
// so its moves are ordered without a barrier.
#include "core/cuda/launch.cuh"
#include "core/cuda/ptx.cuh"
#include "ops/cache/params.h"

namespace samebits::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) kv_accept_kernel(const __grid_constant__ KvAcceptParams p) {
  take_turn();
  const int task = blockIdx.x / 2;
  p.move_path(blockIdx.x % 2 ? p.cache.v : p.cache.k, task / p.cache.heads, task % p.cache.heads, threadIdx.x,
              kThreads);
}

}  // namespace

void launch(const Backend& backend, const KvAcceptParams& p) {
  launch_kernel<kv_accept_kernel>("kv_accept", backend, {int64_t{2} * p.batch * p.cache.heads, kThreads}, p);
}

}  // namespace samebits::cuda
