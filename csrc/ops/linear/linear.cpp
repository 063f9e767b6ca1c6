#include "samebits/linear.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "ops/linear/checks.h"
#include "ops/linear/params.h"
#include "ops/linear/plan.h"

namespace samebits {
namespace {

// All but the weights. Packed ones do not hold their row count, so it is then read from `out`.
LinearParams checked_operands(Call& call, const Tensor& out, const Tensor& x, const OptionalTensor& bias,
                              std::optional<int64_t> weight_rows) {
  const auto& result = call.output("out", out).dtype(x.dtype).min_rank(1);
  const int64_t outputs = weight_rows.value_or(out.size(-1));
  call.input("bias", bias).dtype(x.dtype).shape({outputs}).dense_rows();
  result.shape(Shape(x).without_last().with_last(outputs)).dense_rows();
  LinearParams p{};
  p.dtype = x.dtype;
  p.out = rows_of(out);
  p.x = rows_of(x);
  p.bias = bias ? bias->data : nullptr;
  p.rows = call.at_most("x's row count", row_count(x), kMaxLinearExtent);
  p.outputs = call.at_most("weight's row count", outputs, kMaxLinearExtent);
  p.inputs = call.at_most("x's width", x.size(-1), kMaxLinearExtent);
  p.aligned = rows_are_whole_pieces(x);
  p.out_aligned = rows_are_whole_pieces(out);
  return p;
}

void plan_and_run(const char* op, const Call& call, LinearParams& p, const std::optional<std::string>& schedule) {
  static_cast<LinearChoice&>(p) = choose_linear(
      op, {p.rows, p.outputs, p.inputs, p.dtype, p.format, p.aligned, p.constant_weight || p.next.rows > 0},
      call.facts(), schedule);
  call.run(p);
}

}  // namespace

void linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
            const OptionalTensor& bias, bool constant_weight, const OptionalTensor& next_weight,
            const std::optional<std::string>& schedule) {
  Call call("linear", context, "x", x);
  call.input("x", x).floating().min_rank(1).dense_rows();
  call.input("weight", weight).dtype(x.dtype).shape({Shape::kAny, x.size(-1)}).dense_rows();
  call.input("next_weight", next_weight).dtype(x.dtype).rank(2, "[N, K]").dense_rows();
  LinearParams p = checked_operands(call, out, x, bias, weight.size(0));
  p.format = WeightFormat::kDense;
  p.weight = weight.data;
  p.weight_stride = weight.stride(0);
  p.aligned &= rows_are_whole_pieces(weight);
  p.constant_weight = constant_weight;
  if (next_weight && rows_are_whole_pieces(*next_weight)) {
    const int bytes = element_bytes(x.dtype);
    p.next = {static_cast<const char*>(next_weight->data), next_weight->size(0), bytes * next_weight->size(1),
              bytes * next_weight->stride(0)};
  }
  plan_and_run("linear", call, p, schedule);
}

void quantized_linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& codes,
                      const Tensor& scales, const OptionalTensor& bias, bool constant_weight,
                      const std::optional<std::string>& schedule) {
  Call call("quantized_linear", context, "x", x);
  call.input("x", x).dtype({DType::kFloat16, DType::kBFloat16}).min_rank(1).dense_rows();
  LinearParams p = checked_operands(call, out, x, bias, std::nullopt);
  p.format = packed_format(codes.dtype);
  const auto& checked_codes = call.input("codes", codes).dtype({DType::kUInt8, DType::kFloat8E4M3});
  p.packed = checked_packing(call, {"codes", checked_codes, codes}, {"scales", call.input("scales", scales), scales},
                             {p.dtype, p.format, p.outputs, p.inputs});
  p.constant_weight = constant_weight;
  plan_and_run("quantized_linear", call, p, schedule);
}

void head_linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight) {
  Call call("head_linear", context, "x", x);
  call.input("x", x).floating().rank(3, "[n, H, K]").dense_rows();
  call.input("weight", weight).dtype(x.dtype).shape({x.size(1), Shape::kAny, x.size(2)}).dense_rows();
  call.output("out", out).dtype(x.dtype).shape({x.size(0), x.size(1), weight.size(1)}).dense_rows();
  const auto heads_at = [](const Tensor& t, int axis) {
    return HeadRows{t.data, 0, t.stride(axis), t.stride(1 - axis)};
  };
  call.run(HeadLinearParams{x.dtype, heads_at(out, 1), heads_at(x, 1), heads_at(weight, 0),
                            call.at_most("the number of heads", x.size(1), kMaxLinearExtent),
                            call.at_most("x's row count", x.size(0), kMaxLinearExtent),
                            call.at_most("weight's row count", weight.size(1), kMaxLinearExtent),
                            call.at_most("x's width", x.size(2), kMaxLinearExtent),
                            rows_are_whole_pieces(x) && rows_are_whole_pieces(weight), rows_are_whole_pieces(out)});
}

}  // namespace samebits
