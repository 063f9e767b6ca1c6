#pragma once

#include <string>

#include "params/attention.h"
#include "samebits/attention.h"

namespace samebits {

// The part of plan_attention() that a launch needs.
struct AttentionChoice {
  std::string problem;  // why the call is unsupported, or empty
  AttentionLaunch launch;
};

AttentionChoice choose_attention_launch(const AttentionProblem& problem, const DeviceFacts& facts);

// How far a row sees before and after its own position.
int keys_before(const AttentionOptions& options);
int keys_after(const AttentionOptions& options);

// Fills in the plan's FLOPs, bytes and time.
void estimate_attention_cost(const AttentionProblem& problem, const DeviceFacts& facts, const AttentionLaunch& launch,
                             AttentionPlan& plan);

}  // namespace samebits
