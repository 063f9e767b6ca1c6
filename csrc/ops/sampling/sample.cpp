#include "ops/sampling/params.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "core/value_check.h"
#include "samebits/sampling.h"

namespace samebits {
namespace {

// What an option's values need to be.
struct Rule {
  const char *name, *needed;
  bool (*holds)(double);
};

constexpr Rule kTemperature{"temperature", "finite and not negative", is_temperature};
constexpr Rule kPositiveTemperature{"temperature", "finite and above 0",
                                    [](double value) { return is_temperature(value) && value > 0; }};
constexpr Rule kTopP{"top_p", "above 0 and at most 1", is_top_p};
constexpr Rule kMinP{"min_p", "from 0 to 1", is_min_p};

FloatOption check_option(Call& call, const Rule& rule, const RowOption<double>& option, const Shape& rows) {
  call.require(rule.holds(option.value), rule.name, " needs to be ", rule.needed, ", got ", option.value);
  call.input(rule.name, option.per_row).dtype(DType::kFloat32).shape(rows);
  if (option.per_row && ValueCheck::wanted(call)) {
    ValueCheck check(call);
    const Rows host = elements_of(check.on_host(*option.per_row));
    for (int64_t row = 0; row < option.per_row->numel(); ++row) {
      const float value = *host.row<float>(row);
      call.require(rule.holds(value), rule.name, " needs to be ", rule.needed, ", got ", value, " (SAMEBITS_CHECK)");
    }
  }
  // A value above 0 must not round to 0, which has another meaning.
  const float value = option.value > 0 ? greater(static_cast<float>(option.value), FLT_MIN) : 0;
  return {option.per_row ? elements_of(*option.per_row) : Rows{}, value};
}

IntegerOption integers_of(const Tensor& tensor) { return {elements_of(tensor), tensor.dtype == DType::kInt64, 0}; }

IdLists lists_of(const Tensor& tensor) { return {rows_of(tensor), tensor.stride(-1), tensor.dtype == DType::kInt64}; }

// With `padding`, a negative value is no error.
void check_values(const Call& call, const char* name, const Tensor& tensor, int64_t most, bool padding) {
  if (!ValueCheck::wanted(call)) return;
  ValueCheck check(call);
  const IntegerOption host = integers_of(check.on_host(tensor));
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    if (host.at(i) >= 0 || !padding) check.in_range(name, host.at(i), 0, most);
  }
}

LogitRows check_logits(Call& call, const Tensor& logits) {
  call.input("logits", logits).floating().min_rank(1).dense_rows();
  call.require(logits.size(-1) > 0, "logits needs 1 or more columns, got 0");
  LogitRows in{};
  in.dtype = logits.dtype;
  in.logits = rows_of(logits);
  in.rows = call.at_most("logits' row count", row_count(logits), INT32_MAX);
  in.width = call.at_most("logits' width", logits.size(-1), kMaxSampleWidth);
  in.ranking.dropped_bits = logits.dtype == DType::kBFloat16 ? 16 : logits.dtype == DType::kFloat16 ? 13 : 0;
  while (1 << in.ranking.id_bits < in.width) ++in.ranking.id_bits;
  return in;
}

}  // namespace

void sample(const Context& context, const Tensor& out, const Tensor& logits, const Tensor& seeds,
            const Tensor& positions, const SampleOptions& options) {
  Call call("sample", context, "logits", logits);
  SampleParams p{};
  p.in = check_logits(call, logits);
  const Shape rows = Shape(logits).without_last();
  call.output("out", out).dtype(DType::kInt32).shape(rows);
  call.input("seeds", seeds).index().shape(rows);
  call.input("positions", positions).index().shape(rows);
  p.out = elements_of(out);
  p.seeds = integers_of(seeds);
  p.positions = integers_of(positions);

  p.temperature = check_option(call, kTemperature, options.temperature, rows);
  p.top_p = check_option(call, kTopP, options.top_p, rows);
  p.min_p = check_option(call, kMinP, options.min_p, rows);
  call.require(options.top_k.value >= 0, "top_k needs to be 0 or more, got ", options.top_k.value);
  call.input("top_k", options.top_k.per_row).index().shape(rows);
  p.top_k.value = options.top_k.value;
  if (options.top_k.per_row) {
    check_values(call, "top_k", *options.top_k.per_row, INT64_MAX, false);
    p.top_k = integers_of(*options.top_k.per_row);
  }

  call.input("token_ids", options.token_ids).index().shape_either({p.in.width}, Shape(logits));
  if (options.token_ids) {
    check_values(call, "token_ids", *options.token_ids, INT32_MAX, true);
    p.in.token_ids = lists_of(*options.token_ids);
    p.in.ranking.id_bits = 31;
  }
  call.run(p);
}

void log_probs(const Context& context, const Tensor& out, const Tensor& logits, const Tensor& ids,
               const RowOption<double>& temperature) {
  Call call("log_probs", context, "logits", logits);
  LogProbsParams p{};
  p.in = check_logits(call, logits);
  const Shape rows = Shape(logits).without_last();
  call.input("ids", ids).index().shape_either(rows, rows.with_last(Shape::kAny));
  const Argument& result = call.output("out", out).dtype(DType::kFloat32).shape(Shape(ids));
  if (ids.rank == logits.rank) {
    result.dense_rows();
    p.out = rows_of(out);
    p.ids = lists_of(ids);
    p.ids_per_row = ids.size(-1);
  } else {
    p.out = elements_of(out);
    p.ids = {elements_of(ids), 0, ids.dtype == DType::kInt64};
    p.ids_per_row = 1;
  }
  p.temperature = check_option(call, kPositiveTemperature, temperature, rows);
  check_values(call, "ids", ids, p.in.width - 1, true);
  call.run(p);
}

void top_tokens(const Context& context, const Tensor& out, const Tensor& logits) {
  Call call("top_tokens", context, "logits", logits);
  const LogitRows in = check_logits(call, logits);
  call.output("out", out).dtype(DType::kInt32).shape(Shape(logits).without_last().with_last(Shape::kAny)).dense_rows();
  call.run(TopTokensParams{in, rows_of(out), call.at_most("the count", out.size(-1), TopTokensParams::kMost)});
}

}  // namespace samebits
