#pragma once

#include <string>

#include "ops/mla/params.h"
#include "samebits/mla.h"

namespace samebits {

// The part of plan_mla_attention() that a launch needs.
struct MlaChoice {
  std::string problem;  // why the call is unsupported, or empty
  AttentionLaunch rows;
  MlaLaunch launch;

  int64_t workspace_bytes = 0;  // that the call asks for

  int64_t used_bytes() const {
    return rows.workspace_bytes() + int64_t{4} * launch.total_rows * partial_row_floats(rows.queue.columns);
  }
};

MlaChoice choose_mla_launch(const MlaProblem& problem, const DeviceFacts& facts);

AttentionOptions as_attention_options(const MlaOptions& options);

// Fills in the plan's FLOPs, bytes and time.
void estimate_mla_cost(const MlaProblem& problem, const DeviceFacts& facts, const MlaChoice& choice,
                       AttentionPlan& plan);

}  // namespace samebits
