#include "ops/linear/cuda/wgmma.cuh"

namespace samebits::cuda {

template bool launch_wgmma<WeightFormat::kInt4>(const Backend&, const LinearParams&);

}  // namespace samebits::cuda
