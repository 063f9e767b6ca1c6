// Chooses linear's kernel and its tiles on the host, from the shapes and the device. No choice changes a bit.
#pragma once

#include <optional>
#include <string>

#include "ops/linear/geometry.h"

namespace samebits {

struct LinearChoice {
  LinearKernel kernel;
  FewRowsTiling few_rows;  // each for its own kernel
  WgmmaTiling tiling;
};

// The fastest by the cost model, or `schedule`. Throws for a schedule that the problem does not have. `facts` must be a
// device's own, since its address keys a cache.
LinearChoice choose_linear(const char* op, const LinearProblem& problem, const DeviceFacts& facts,
                           const std::optional<std::string>& schedule);

double linear_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice);
double linear_weight_bytes(const LinearProblem& problem);

// How many clusters of this many blocks the device runs at once, with one block on each SM.
int clusters_at_once(const DeviceFacts& facts, int cluster_blocks);

}  // namespace samebits
