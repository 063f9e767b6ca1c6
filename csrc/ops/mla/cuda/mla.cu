// Launches the kernels that MLA's plan names.
#include "ops/mla/cuda/kernels.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const MlaParams& p) {
  if (p.launch.kernel == MlaKernel::kFma) return launch_mla_float32(backend, p);
  if (p.launch.workspace.queue_bytes > 0) launch_mla_queue(backend, p);
  p.launch.kernel == MlaKernel::kWgmma ? launch_mla_wgmma(backend, p) : launch_mla_mma(backend, p);
  if (p.rows.launch.schedule == AttentionSchedule::kSplit && p.launch.max_chains > 1) launch_mla_fold(backend, p);
}

}  // namespace samebits::cuda
