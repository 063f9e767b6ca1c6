// Chooses linear's kernel and its tiles on the host, from the shapes and the device.
#pragma once

#include <optional>
#include <string>

#include "ops/linear/geometry.h"

namespace samebits {

// The fastest by the cost model, or `schedule`. Throws for a schedule that the problem does not have. `facts` must be a
// device's own, since its address keys a cache.
LinearChoice choose_linear(const char* op, const LinearProblem& problem, const DeviceFacts& facts,
                           const std::optional<std::string>& schedule);

double linear_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice);
double linear_step_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice);
double linear_weight_bytes(const LinearProblem& problem);

}  // namespace samebits
