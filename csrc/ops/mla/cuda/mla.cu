// Launches the kernels that MLA's plan names.
#include "ops/mla/cuda/kernels.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const MlaParams& p) {
  if (p.launch.kernel == MlaKernel::kFma) return launch_mla_float32(backend, p);
  if (p.rows.launch.schedule == AttentionSchedule::kBalanced) launch_mla_plan(backend, p);
  if (p.launch.kernel == MlaKernel::kMma) {
    launch_mla_mma(backend, p);
  } else {
    p.launch.narrow ? launch_mla_narrow(backend, p) : launch_mla_wide(backend, p);
  }
  if (p.rows.launch.queue.pool_rows > 0) launch_mla_fold(backend, p);
}

}  // namespace samebits::cuda
