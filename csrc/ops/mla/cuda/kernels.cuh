// The launchers of MLA's kernels.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/mla/params.h"

namespace samebits::cuda {

void launch_mla_mma(const Backend& backend, const MlaParams& p);
void launch_mla_wgmma(const Backend& backend, const MlaParams& p);
void launch_mla_float32(const Backend& backend, const MlaParams& p);

// Before the balanced schedule.
void launch_mla_queue(const Backend& backend, const MlaParams& p);
// After the split schedule.
void launch_mla_fold(const Backend& backend, const MlaParams& p);

}  // namespace samebits::cuda
