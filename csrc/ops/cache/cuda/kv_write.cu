// kv_write. A warp owns the key or the value of one token and head.
#include "core/cuda/launch.cuh"
#include "ops/cache/cuda/write_row.cuh"

namespace samebits::cuda {
namespace {

constexpr int kWarps = 4;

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
  write_row(p.cache, values ? p.cache.v : p.cache.k, place, head, (values ? p.v : p.k).row<const T>(batch, head, row));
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
