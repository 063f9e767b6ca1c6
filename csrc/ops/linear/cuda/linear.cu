// Starts the planned kernel, or for a layout that it cannot read the next best. In 16 bits, all give the same bits.
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const LinearParams& p) {
  LinearKernel kernel = p.kernel;
  FewRowsTiling few_rows = p.few_rows;
  if (kernel == LinearKernel::kFloat32) return launch_float32(backend, p);
  if (kernel == LinearKernel::kWgmma || kernel == LinearKernel::kResident) {
    bool launched = false;
    if (kernel == LinearKernel::kWgmma)
      with_weight_type(p, [&](auto, auto format) { launched = launch_wgmma<format()>(backend, p); });
    if (launched || launch_resident(backend, p)) return;
    kernel = portable_kernel(p.rows, p.outputs, backend.sm_count);
    few_rows = FewRowsTiling::plain(p.rows, p.outputs, p.inputs);
  }
  kernel == LinearKernel::kFewRows ? launch_few_rows(backend, p, few_rows) : launch_many_rows(backend, p);
}

}  // namespace samebits::cuda
