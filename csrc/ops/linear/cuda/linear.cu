// Starts the planned kernel, or for a layout that it cannot read the next best. In 16 bits, all give the same bits.
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const LinearParams& p) {
  if (p.kernel == LinearKernel::kFloat32) return launch_float32(backend, p);
  if (p.needs_hopper()) {
    bool launched = p.kernel == LinearKernel::kResidentInt4 && launch_resident_int4(backend, p);
    if (p.kernel == LinearKernel::kWgmma)
      with_weight_type(p, [&](auto, auto format) { launched = launch_wgmma<format()>(backend, p); });
    if (launched || launch_resident(backend, p)) return;
  }
  p.portable.many_rows ? launch_many_rows(backend, p) : launch_few_rows(backend, p);
}

}  // namespace samebits::cuda
