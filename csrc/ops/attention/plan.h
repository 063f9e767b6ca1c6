#pragma once

#include <string>

#include "ops/attention/params.h"
#include "samebits/attention.h"

namespace samebits {

inline constexpr int64_t kWorkspaceLimit = 60'000'000;
inline constexpr int kCpuSplitBelow = 64;  // units times heads: with fewer, a large CPU has idle cores

// The part of plan_attention() that a launch needs.
struct AttentionChoice {
  std::string problem;  // why the call is unsupported, or empty
  AttentionLaunch launch;
};

AttentionChoice choose_attention_launch(const AttentionProblem& problem, const DeviceFacts& facts);

// Why the device, the shapes or the options are unsupported, or an empty string.
std::string why_invalid_attention(const AttentionProblem& problem, const DeviceFacts& facts);

inline int64_t value_dim_of(const AttentionProblem& problem) { return problem.value_dim.value_or(problem.head_dim); }
// head_bucket() of the larger of the two head sizes.
inline int head_bucket(const AttentionProblem& problem) {
  return head_bucket(static_cast<int>(greater(problem.head_dim, value_dim_of(problem))));
}

const char* name_of(AttentionSchedule schedule);
std::optional<AttentionSchedule> schedule_named(const std::string& name);

// The fields of a plan that follow from its launch; or an unsupported plan, if `problem` is not empty.
AttentionPlan plan_of_launch(const std::string& problem, const AttentionLaunch& launch);

// How far a row sees before and after its own position.
int keys_before(const AttentionOptions& options);
int keys_after(const AttentionOptions& options);

// Pairs of a query row and a key that it sees, in one sequence.
double visible_pairs(const AttentionOptions& options, double rows, double keys);

// The time that streaming `bytes` from memory takes.
double reading_us(double bytes, const DeviceFacts& facts);

void set_tile_times(const AttentionProblem& problem, const DeviceFacts& facts, WorkQueue& queue);

// Fills in the plan's FLOPs, bytes and time.
void estimate_attention_cost(const AttentionProblem& problem, const DeviceFacts& facts, const AttentionLaunch& launch,
                             AttentionPlan& plan);

}  // namespace samebits
