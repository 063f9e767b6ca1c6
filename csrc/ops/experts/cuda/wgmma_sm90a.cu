#include "ops/experts/cuda/wgmma.cuh"

namespace samebits::cuda {

template bool launch_wgmma<WeightFormat::kDense>(const Backend&, const ExpertsParams&);
template bool launch_wgmma<WeightFormat::kInt4>(const Backend&, const ExpertsParams&);
template bool launch_wgmma<WeightFormat::kFloat8>(const Backend&, const ExpertsParams&);
template bool launch_wgmma<WeightFormat::kMxfp4>(const Backend&, const ExpertsParams&);

}  // namespace samebits::cuda
