#include "samebits/linear.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "ops/linear/params.h"

namespace samebits {

void linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
            const OptionalTensor& bias, bool constant_weight, const OptionalTensor& next_weight) {
  constexpr int kMaxExtent = 1 << 28;  // byte offsets within a row fit an int
  Call call("linear", context, "x", x);
  call.input("x", x).floating().min_rank(1).dense_rows();
  call.input("weight", weight).dtype(x.dtype).shape({Shape::kAny, x.size(-1)}).dense_rows();
  call.input("bias", bias).dtype(x.dtype).shape({weight.size(0)}).dense_rows();
  call.input("next_weight", next_weight).dtype(x.dtype).rank(2, "[N, K]").dense_rows();
  call.output("out", out).dtype(x.dtype).shape(Shape(x).without_last().with_last(weight.size(0))).dense_rows();

  LinearParams p{};
  p.dtype = x.dtype;
  p.out = rows_of(out);
  p.x = rows_of(x);
  p.weight = weight.data;
  p.bias = bias ? bias->data : nullptr;
  p.weight_stride = weight.stride(0);
  p.rows = call.at_most("x's row count", row_count(x), kMaxExtent);
  p.outputs = call.at_most("weight's row count", weight.size(0), kMaxExtent);
  p.inputs = call.at_most("x's width", x.size(-1), kMaxExtent);
  p.aligned = rows_are_whole_pieces(x) && rows_are_whole_pieces(weight);
  p.constant_weight = constant_weight;
  if (next_weight && rows_are_whole_pieces(*next_weight)) {
    const int bytes = element_bytes(x.dtype);
    p.next = {static_cast<const char*>(next_weight->data), next_weight->size(0), bytes * next_weight->size(1),
              bytes * next_weight->stride(0)};
  }
  call.run(p);
}

}  // namespace samebits
