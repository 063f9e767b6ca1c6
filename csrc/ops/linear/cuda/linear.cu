// Picks linear's kernel. The 16-bit kernels give the same bits, so the choice is free to follow the shape.
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

void launch(const Backend& backend, const LinearParams& p) {
  if (p.dtype == DType::kFloat32) return launch_float32(backend, p);
  if (backend.has_wgmma && (p.rows <= kFewRows ? launch_resident(backend, p) : launch_wgmma(backend, p))) return;
  // The many-row kernel has one block walk the whole input axis, so it needs enough blocks to fill the device.
  const int64_t tiles = int64_t{ceil_div(p.outputs, kManyRowsOutputs)} * ceil_div(p.rows, 64);
  if (p.rows > kFewRows && 2 * tiles >= backend.sm_count) return launch_many_rows(backend, p);
  launch_few_rows(backend, p);
}

}  // namespace samebits::cuda
