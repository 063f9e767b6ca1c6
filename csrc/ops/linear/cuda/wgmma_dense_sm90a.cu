#include "ops/linear/cuda/wgmma.cuh"

namespace samebits::cuda {

template bool launch_wgmma<WeightFormat::kDense>(const Backend&, const LinearParams&);

}  // namespace samebits::cuda
