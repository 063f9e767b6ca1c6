#include "ops/attention/cuda/queue.cuh"

namespace samebits::cuda {

template void launch_queue<half, float8>(const Backend&, const AttentionParams&);

}  // namespace samebits::cuda
