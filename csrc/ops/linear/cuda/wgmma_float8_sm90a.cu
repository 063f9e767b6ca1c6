#include "ops/linear/cuda/wgmma.cuh"

namespace samebits::cuda {

template bool launch_wgmma<WeightFormat::kFloat8>(const Backend&, const LinearParams&);

}  // namespace samebits::cuda
