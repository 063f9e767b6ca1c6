// The launchers of MLA's kernels.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/mla/params.h"

namespace samebits::cuda {

void launch_mla_mma(const Backend& backend, const MlaParams& p);
void launch_mla_wide(const Backend& backend, const MlaParams& p);
void launch_mla_narrow(const Backend& backend, const MlaParams& p);
void launch_mla_float32(const Backend& backend, const MlaParams& p);

// Before the balanced schedule.
void launch_mla_plan(const Backend& backend, const MlaParams& p);
// After any schedule that may cut jobs.
void launch_mla_fold(const Backend& backend, const MlaParams& p);

}  // namespace samebits::cuda
