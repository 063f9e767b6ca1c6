#include "ops/linear/plan.h"

#include <map>
#include <tuple>

#include "core/call.h"
#include "ops/linear/schedules.h"

namespace samebits {
namespace {

constexpr size_t kRememberedProblems = 4096;

LinearChoice choose(const char* op, const LinearProblem& problem, const DeviceFacts& facts,
                    const std::optional<std::string>& schedule) {
  const std::vector<LinearChoice> choices = linear_choices(problem, facts);
  const LinearChoice *chosen = nullptr, *fastest = nullptr, *portable = nullptr;
  const auto cost_us = problem.constant_weight ? linear_step_cost_us : linear_cost_us;
  double least = 0;
  for (const LinearChoice& choice : choices) {
    if (const double cost = cost_us(problem, facts, choice); !fastest || cost < least) fastest = &choice, least = cost;
    if (!choice.needs_hopper()) portable = fastest;  // those come first
    if (schedule && !chosen && describe_choice(problem, facts, choice).schedule == *schedule) chosen = &choice;
  }
  if (schedule && !chosen) {
    throw Error(
        join_text(op, ": schedule needs to be one that linear_schedules gives for this call, got \"", *schedule, "\""));
  }
  LinearChoice result = schedule ? *chosen : *fastest;
  if (result.needs_hopper()) result.portable = portable->portable;
  return result;
}

LinearProblem checked(const char* op, LinearProblem problem, const DeviceFacts& facts) {
  const auto require = [op](bool condition, const auto&... parts) {
    if (!condition) throw Error(join_text(op, ": ", parts...));
  };
  require(why_unsupported(facts).empty(), why_unsupported(facts));
  for (const auto& [name, size] :
       {std::pair{"rows", problem.rows}, {"outputs", problem.outputs}, {"inputs", problem.inputs}})
    require(size >= 0 && size <= kMaxLinearExtent, name, " needs to be from 0 to ", kMaxLinearExtent, ", got ", size);
  require(problem.format != WeightFormat::kMxfp4, "format needs to be dense, int4 or float8");
  const bool is_dense = problem.format == WeightFormat::kDense;
  require(problem.dtype == DType::kFloat16 || problem.dtype == DType::kBFloat16 ||
              (is_dense && problem.dtype == DType::kFloat32),
          "dtype needs to be float16 or bfloat16", is_dense ? " or float32" : "", ", got ", problem.dtype);
  problem.aligned &= problem.inputs * element_bytes(problem.dtype) % 16 == 0;
  return problem;
}

}  // namespace

// Weighing every choice takes longer than a small call does, and a model repeats a few shapes.
LinearChoice choose_linear(const char* op, const LinearProblem& problem, const DeviceFacts& facts,
                           const std::optional<std::string>& schedule) {
  if (!facts.is_cuda()) return choose(op, problem, facts, schedule);
  std::tuple key{problem.rows,    problem.outputs,         problem.inputs, problem.dtype, problem.format,
                 problem.aligned, problem.constant_weight, &facts,         schedule};
  thread_local std::map<decltype(key), LinearChoice> remembered;
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kRememberedProblems) remembered.clear();
  return remembered[key] = choose(op, problem, facts, schedule);
}

LinearPlan plan_linear(const LinearProblem& given, const DeviceFacts& facts,
                       const std::optional<std::string>& schedule) {
  const LinearProblem problem = checked("plan_linear", given, facts);
  const LinearChoice choice = choose("plan_linear", problem, facts, schedule);
  LinearPlan plan = describe_choice(problem, facts, choice);
  plan.flops = 2.0 * problem.rows * problem.outputs * problem.inputs;
  plan.bytes_moved = linear_weight_bytes(problem) +
                     1.0 * element_bytes(problem.dtype) * problem.rows * (problem.inputs + problem.outputs);
  plan.estimated_us = linear_cost_us(problem, facts, choice);
  return plan;
}

std::vector<std::string> linear_schedules(const LinearProblem& given, const DeviceFacts& facts) {
  const LinearProblem problem = checked("linear_schedules", given, facts);
  std::vector<std::string> names;
  for (const LinearChoice& choice : linear_choices(problem, facts))
    names.push_back(describe_choice(problem, facts, choice).schedule);
  return names;
}

}  // namespace samebits
