#include "ops/attention/cuda/decode.cuh"

namespace samebits::cuda {

template void launch_decode<float, float>(const Backend&, const AttentionParams&);
template void launch_decode<float, float8>(const Backend&, const AttentionParams&);

}  // namespace samebits::cuda
