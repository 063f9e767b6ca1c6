#include "samebits/candidate_head.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "ops/candidate_head/plan.h"
#include "samebits/linear.h"

namespace samebits {
namespace {

constexpr const char* kOp = "candidate_head";

ByteRows byte_rows(const Tensor& tensor, int64_t first_row = 0) {
  const ByteRows all{tensor.data, tensor.stride(0) * element_bytes(tensor.dtype)};
  return {all.row(first_row), all.stride};
}

void check_up_scale(Call& call, const CandidateHeadArgs& args, int64_t vocab, int64_t rank) {
  const UpFormat format = up_format(args.up.dtype);
  const Argument& up_scale = call.input("up_scale", args.up_scale).dtype(args.hidden.dtype);
  if (format == UpFormat::kPlain) {
    call.require(!args.up_scale, "up_scale needs an up of dtype int8 or uint8, got ", args.up.dtype);
    return;
  }
  call.require(args.up_scale.has_value(), "up of dtype ", args.up.dtype, " needs up_scale, got none");
  if (format == UpFormat::kInt8) {
    up_scale.shape({vocab});
    return;
  }
  up_scale.shape({vocab, ceil_div<int64_t>(rank, kInt4Group), 2}).dense_rows().aligned(4);
  call.require(args.up_scale->size(1) == 1 || args.up_scale->stride(1) == 2,
               "up_scale needs stride 2 from group to group, got ", args.up_scale->stride(1));
}

void project(const Context& context, const CandidateHeadArgs& args, const CandidateHeadParams& p) {
  const auto rows_at = [&](const ByteRows& rows, int width) {
    Tensor tensor = args.hidden;
    tensor.data = rows.data;
    tensor.sizes[0] = p.rows, tensor.sizes[1] = width, tensor.strides[0] = rows.stride / element_bytes(p.dtype);
    return tensor;
  };
  linear(context, rows_at(p.projected, p.rank), rows_at(p.hidden, p.hidden_size), *args.down, {});
}

}  // namespace

void candidate_head(const Context& context, const CandidateHeadArgs& args) {
  const Tensor& hidden = args.hidden;
  Call call(kOp, context, "hidden", hidden);
  const Argument& hidden_argument = call.input("hidden", hidden).floating().rank(2, "[R, H]").dense_rows();
  const int64_t rows = hidden.size(0), width = hidden.size(1);
  const Argument& down = call.input("down", args.down).dtype(hidden.dtype).shape({Shape::kAny, width}).dense_rows();
  const Argument& lm_head = call.input("lm_head", args.lm_head).dtype(hidden.dtype).shape({Shape::kAny, width});
  call.output("ids", args.ids).dtype(DType::kInt32).shape({rows, Shape::kAny}).dense_rows();
  call.output("log_probs", args.log_probs).dtype(DType::kFloat32).shape(Shape(args.ids)).dense_rows();

  CandidateHeadProblem problem{rows,          width, args.lm_head.size(0), {}, args.ids.size(1), hidden.dtype,
                               args.up.dtype, {}};
  if (args.down) problem.rank = args.down->size(0);
  const HeadPlanner planner(kOp, problem, call.facts());

  CandidateHeadParams p{};
  p.dtype = hidden.dtype;
  p.format = up_format(args.up.dtype);
  p.hidden_size = static_cast<int>(width);
  p.vocab = static_cast<int>(problem.vocab_size);
  p.rank = static_cast<int>(problem.rank.value_or(width));
  p.candidates = static_cast<int>(problem.candidates);

  // Alignment comes after the sizes, since a bad size breaks it too.
  const bool packed = p.format == UpFormat::kInt4;
  hidden_argument.aligned(16);
  down.aligned(16);
  lm_head.dense_rows().aligned(16);
  call.input("up", args.up).shape({p.vocab, packed ? p.rank / 2 : p.rank}).dense_rows().aligned(packed ? 8 : 16);
  check_up_scale(call, args, p.vocab, p.rank);
  p.up = byte_rows(args.up);
  p.up_aligned = rows_aligned(args.up);
  p.lm_head = byte_rows(args.lm_head);
  if (args.down) p.down = byte_rows(*args.down);
  if (args.up_scale) p.up_scale = byte_rows(*args.up_scale);

  const int64_t needed = args.workspace ? planner.min_workspace_bytes() : planner.workspace_bytes(INT64_MAX);
  p.workspace = static_cast<char*>(call.workspace(args.workspace, rows > 0 ? needed : 0));
  const int64_t limit = args.workspace ? args.workspace->size(0) : needed;

  for (int64_t first = 0; first < rows; first += planner.rows_per_pass()) {
    p.rows = static_cast<int>(lesser<int64_t>(rows - first, planner.rows_per_pass()));
    p.launch = planner.launch(p.rows, limit);
    p.ids = byte_rows(args.ids, first);
    p.log_probs = byte_rows(args.log_probs, first);
    p.hidden = byte_rows(hidden, first);
    p.projected = args.down ? ByteRows{p.workspace, int64_t{p.rank} * element_bytes(p.dtype)} : p.hidden;
    if (p.launch.by_linear) project(context, args, p);
    call.run(p);
  }
}

}  // namespace samebits
