#include "ops/attention/cuda/queue.cuh"

namespace samebits::cuda {

template void launch_queue<bfloat16, bfloat16>(const Backend&, const AttentionParams&);

}  // namespace samebits::cuda
