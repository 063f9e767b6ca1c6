// The ways in which linear's kernels can run a problem. No choice among them changes a bit.
#pragma once

#include <string>
#include <vector>

#include "ops/linear/geometry.h"

namespace samebits {

// On a GPU, in 16 bits, the portable kernels come first.
std::vector<LinearChoice> linear_choices(const LinearProblem& problem, const DeviceFacts& facts);

// The kernel, the tile and the grid, and the name that stands for them. It leaves the plan's costs out.
LinearPlan describe_choice(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice);

inline constexpr int kReservedBytes = 1024;  // of shared memory, which the driver takes for each block

// How many clusters of this many blocks the device runs at once, with one block on each SM. A cluster lies within one
// GPC, and those have an even number of SMs, but not the same one: 120 of an H200's 132 can be had in fours or eights.
inline int clusters_at_once(const DeviceFacts& facts, int cluster_blocks) {
  return greater((cluster_blocks > 2 ? facts.sm_count * 10 / 11 : facts.sm_count) / cluster_blocks, 1);
}

}  // namespace samebits
