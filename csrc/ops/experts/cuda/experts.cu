// Starts the chosen kernels, or on another GPU or layout the next best. In 16 bits, all give the same bits.
#include "ops/experts/cuda/experts.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const ExpertsParams& p) {
  if (p.dtype == DType::kFloat32) {
    launch_float32(backend, p);
  } else if (p.kernel == ExpertsKernel::kLone) {
    return launch_lone(backend, p);
  } else {
    bool launched = false;
    if (p.kernel == ExpertsKernel::kWgmma && backend.has_wgmma)
      with_expert_type(p, [&](auto, auto format) { launched = launch_wgmma<format()>(backend, p); });
    if (!launched) launch_tiles(backend, p);
  }
  launch_combining(backend, p);
}

}  // namespace samebits::cuda
