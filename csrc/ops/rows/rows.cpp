#include "samebits/rows.h"

#include <cfloat>
#include <cmath>

#include "core/call.h"
#include "core/tensor_views.h"
#include "core/value_check.h"
#include "ops/rows/checks.h"
#include "ops/rows/params.h"

namespace samebits {
namespace {

// A row is a block on the GPU, and a grid has fewer than 2^31.
constexpr int kMaxRows = INT32_MAX;

// The kernels take options as float32, where a large double would be infinite.
bool fits_float(double value) { return std::abs(value) <= FLT_MAX; }

void check_ids(const Call& call, const Tensor& ids, const EmbedParams& p) {
  ValueCheck check(call);
  const Rows host = elements_of(check.on_host(ids));
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t id = read_index(host.data, host.offset(row), p.wide_ids);
    if (id >= 0) check.in_range("ids", id, 0, p.table_rows - 1);  // a negative id is padding
  }
}

void run_rmsnorm(const char* op, const Context& context, const Tensor& out, const OptionalTensor& residual,
                 const Tensor& x, const Tensor& weight, double eps, double weight_offset) {
  Call call(op, context, "x", x);
  call.input("x", x).floating().min_rank(1).dense_rows();
  call.input("weight", weight).dtype(x.dtype).shape({x.size(-1)}).dense_rows();
  call.output("out", out).like(x);
  call.output("residual", residual).like(x);
  call.allow_in_place(out);
  check_norm_options(call, eps, weight_offset);
  call.run(RmsnormParams{x.dtype, rows_of(out), rows_of(x), residual ? rows_of(*residual) : Rows{}, weight.data,
                         call.at_most("x's row count", row_count(x), kMaxRows), x.size(-1), static_cast<float>(eps),
                         static_cast<float>(weight_offset)});
}

void run_gated(const char* op, const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up,
               GatedParams::Kind kind) {
  Call call(op, context, "gate", gate);
  call.input("gate", gate).floating().min_rank(1).dense_rows();
  const bool one_gate = kind == GatedParams::kSigmoid && gate.size(-1) == 1;
  const Shape shape = one_gate ? Shape(gate).without_last().with_last(Shape::kAny) : Shape(gate);
  call.input("up", up).dtype(gate.dtype).shape(shape).dense_rows();
  call.output("out", out).like(up);
  call.allow_in_place(out);
  call.run(GatedParams{gate.dtype, rows_of(out), rows_of(gate), rows_of(up),
                       call.at_most("gate's row count", row_count(gate), kMaxRows), up.size(-1), kind, one_gate});
}

}  // namespace

void check_norm_options(const Call& call, double eps, double weight_offset) {
  call.require(fits_float(eps) && eps >= 0, "eps needs to be finite and not negative, got ", eps);
  call.require(fits_float(weight_offset), "weight_offset needs to be finite, got ", weight_offset);
}

RopeParams check_rope(Call& call, const char* name, const Tensor& out, const Tensor& x, const Tensor& positions,
                      const Tensor& inv_freq, bool interleaved, double attention_factor) {
  call.input(name, x).floating().rank(4, "[B, heads, n, D]").dense_rows();
  const int64_t batch = x.size(0), rows = x.size(2);
  const int head_dim = call.at_most("the head size", x.size(3), INT32_MAX);
  call.at_most("the row count", batch * rows, kMaxRows);
  call.input("positions", positions).index().shape_either({batch}, {batch, rows});
  call.input("inv_freq", inv_freq).dtype(DType::kFloat32).rank(1, "[rotary_dim / 2]").dense_rows();
  const int pairs = call.at_most("inv_freq's length", inv_freq.size(0), head_dim / 2);
  call.output("out", out).like(x);
  call.allow_in_place(out);
  call.require(fits_float(attention_factor), "attention_factor needs to be finite, got ", attention_factor);
  return {x.dtype,
          head_rows_of(out),
          head_rows_of(x),
          positions_of(positions),
          static_cast<const float*>(inv_freq.data),
          batch,
          x.size(1),
          rows,
          head_dim,
          pairs,
          interleaved,
          static_cast<float>(attention_factor)};
}

void embed(const Context& context, const Tensor& out, const Tensor& table, const Tensor& ids, double scale) {
  Call call("embed", context, "table", table);
  call.input("table", table).floating().rank(2, "[vocabulary, width]").dense_rows();
  call.input("ids", ids).index();
  call.output("out", out).dtype(table.dtype).shape(Shape(ids).with_last(table.size(1))).dense_rows();
  call.require(fits_float(scale), "scale needs to be finite, got ", scale);
  const EmbedParams params{table.dtype,
                           rows_of(out),
                           rows_of(table),
                           elements_of(ids),
                           ids.dtype == DType::kInt64,
                           call.at_most("the number of ids", ids.numel(), kMaxRows),
                           table.size(1),
                           table.size(0),
                           static_cast<float>(scale)};
  if (ValueCheck::wanted(call)) check_ids(call, ids, params);
  call.run(params);
}

void rmsnorm(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight, double eps,
             double weight_offset) {
  run_rmsnorm("rmsnorm", context, out, {}, x, weight, eps, weight_offset);
}

void add_rmsnorm(const Context& context, const Tensor& out, const Tensor& residual, const Tensor& x,
                 const Tensor& weight, double eps, double weight_offset) {
  run_rmsnorm("add_rmsnorm", context, out, residual, x, weight, eps, weight_offset);
}

void gated_silu(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up) {
  run_gated("gated_silu", context, out, gate, up, GatedParams::kSilu);
}

void gated_gelu(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up) {
  run_gated("gated_gelu", context, out, gate, up, GatedParams::kGelu);
}

void gated_sigmoid(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up) {
  run_gated("gated_sigmoid", context, out, gate, up, GatedParams::kSigmoid);
}

void tanh(const Context& context, const Tensor& out, const Tensor& x) {
  Call call("tanh", context, "x", x);
  call.input("x", x).floating().min_rank(1).dense_rows();
  call.output("out", out).like(x);
  call.allow_in_place(out);
  call.run(GatedParams{x.dtype, rows_of(out), rows_of(x), rows_of(x),
                       call.at_most("x's row count", row_count(x), kMaxRows), x.size(-1), GatedParams::kTanh});
}

void rope(const Context& context, const Tensor& out, const Tensor& x, const Tensor& positions, const Tensor& inv_freq,
          bool interleaved, double attention_factor) {
  Call call("rope", context, "x", x);
  call.run(check_rope(call, "x", out, x, positions, inv_freq, interleaved, attention_factor));
}

}  // namespace samebits
