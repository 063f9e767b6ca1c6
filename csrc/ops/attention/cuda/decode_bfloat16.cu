#include "ops/attention/cuda/decode.cuh"

namespace samebits::cuda {

template void launch_decode<bfloat16, bfloat16>(const Backend&, const AttentionParams&);
template void launch_decode<bfloat16, float8>(const Backend&, const AttentionParams&);

}  // namespace samebits::cuda
