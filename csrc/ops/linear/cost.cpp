// linear's cost model.
#include "ops/linear/plan.h"
#include "ops/linear/schedules.h"

namespace samebits {

double linear_weight_bytes(const LinearProblem& problem) {
  const double each = problem.format == WeightFormat::kDense  ? element_bytes(problem.dtype)
                      : problem.format == WeightFormat::kInt4 ? 0.53
                                                              : 1;
  return each * problem.outputs * problem.inputs;
}

double linear_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice) {
  if (choice.kernel == LinearKernel::kResident) return 0;
  if (choice.kernel != LinearKernel::kWgmma)
    return (choice.kernel == LinearKernel::kFewRows) == (problem.rows < 64) ? 1e15 : 2e15;
  const WgmmaTiling& t = choice.tiling;
  const double waves = ceil_div(t.row_tiles * t.output_tiles, clusters_at_once(facts, t.cluster_blocks()));
  return waves * (problem.inputs / 64.0 / t.split + 4) * greater(2 * t.rows * t.groups, 2 * (t.rows + t.outputs()));
}

}  // namespace samebits
