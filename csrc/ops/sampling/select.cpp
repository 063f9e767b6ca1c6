#include "ops/sampling/select.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "samebits/sampling.h"

namespace samebits {

void select(const Context& context, const RowPick& out, const Tensor& logits) {
  Call call("select", context, "logits", logits);
  call.input("logits", logits).floating().min_rank(1).dense_rows();
  call.require(logits.size(-1) > 0, "logits needs 1 or more columns, got 0");
  const Shape rows = Shape(logits).without_last();
  call.output("max", out.max).dtype(DType::kFloat32).shape(rows);
  call.output("second", out.second).dtype(DType::kFloat32).shape(rows);
  call.output("first", out.first).dtype(DType::kInt32).shape(rows);
  call.output("last", out.last).dtype(DType::kInt32).shape(rows);
  call.output("nan", out.nan).dtype(DType::kBool).shape(rows);
  call.run(SelectParams{logits.dtype, rows_of(logits), elements_of(out.max), elements_of(out.second),
                        elements_of(out.first), elements_of(out.last), elements_of(out.nan),
                        call.at_most("logits' row count", row_count(logits), INT32_MAX),
                        call.at_most("logits' width", logits.size(-1), 1 << 30)});
}

}  // namespace samebits
