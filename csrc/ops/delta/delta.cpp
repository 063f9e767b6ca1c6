#include "samebits/delta.h"

#include <cmath>

#include "core/call.h"
#include "core/tensor_views.h"
#include "core/value_check.h"
#include "ops/delta/params.h"

namespace samebits {
namespace {

constexpr int kMaxWidth = 1 << 20, kMaxValueDim = 512;

SequenceList checked_sequences(Call& call, const Sequences& s, int64_t batch, int64_t rows,
                               const OptionalTensor& pool) {
  call.input("row_offsets", s.row_offsets).index().rank(1, "[B + 1]");
  call.require(!s.row_offsets || (batch == 1 && s.row_offsets->size(0) > 0),
               "row_offsets needs 1 or more entries, and rows with a batch of 1");
  const int count = call.at_most("the batch size", s.row_offsets ? s.row_offsets->size(0) - 1 : batch, kMaxDeltaExtent);
  call.input("slots", s.slots).index().shape({count});
  call.input("positions", s.positions).index().shape({count});
  call.at_most("the row count", batch * rows, kMaxDeltaExtent);
  call.require(s.positions || !pool, "positions needs to be given, to say what a slot holds");
  const int slot_count = call.at_most("the number of slots", pool ? pool->size(0) : 0, INT32_MAX);
  call.require(s.slots || !pool || slot_count >= count, "slots needs to be given, since ", count,
               " sequences have only ", slot_count, " of them");
  const SequenceList list{indices_of(s.slots),       indices_of(s.positions),
                          indices_of(s.row_offsets), count,
                          static_cast<int>(rows),    slot_count};
  if (ValueCheck::wanted(call)) {
    ValueCheck check(call);
    const Indices slots = check.indices(s.slots), positions = check.indices(s.positions);
    if (s.row_offsets) check.row_offsets(check.indices(s.row_offsets), count, list.rows);
    for (int i = 0; i < count; ++i) {
      if (slots && slots.at(i) >= 0) check.in_range("slots", slots.at(i), 0, slot_count - 1);  // negative is padding
      if (positions && positions.at(i) >= 0) check.in_range("positions", positions.at(i), 0, kMaxDeltaExtent);
    }
  }
  return list;
}

HeadRows without_heads(const Tensor& t) { return {t.data, t.stride(0), 0, t.stride(1)}; }

}  // namespace

void causal_conv(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                 const OptionalTensor& history, const Sequences& sequences) {
  Call call("causal_conv", context, "x", x);
  call.input("x", x).floating().rank(3, "[B, n, C]").dense_rows();
  const int channels = call.at_most("x's width", x.size(2), kMaxWidth);
  call.input("weight", weight).dtype(x.dtype).shape({channels, Shape::kAny}).dense_rows();
  const int taps = call.at_most("weight's width", weight.size(1), kMaxTaps);
  call.output("out", out).like(x);
  call.output("history", history).dtype(x.dtype).shape({Shape::kAny, Shape::kAny, channels}).dense_rows();
  const int ring = call.at_most("history's length", history ? history->size(1) : 0, kMaxDeltaExtent);
  call.require(!history || ring >= greater(taps - 1, 1), "history needs room for ", greater(taps - 1, 1),
               " or more rows, got ", ring);
  call.run(ConvParams{x.dtype, without_heads(out), without_heads(x), history ? without_heads(*history) : HeadRows{},
                      weight.data, weight.stride(0), checked_sequences(call, sequences, x.size(0), x.size(1), history),
                      static_cast<int>(x.size(0)), channels, taps, ring});
}

void gated_delta(const Context& context, const DeltaArguments& a) {
  Call call("gated_delta", context, "q", a.q);
  call.input("q", a.q).floating().rank(4, "[B, Hk, n, Dk]").dense_rows();
  const int64_t batch = a.q.size(0), key_heads = a.q.size(1), rows = a.q.size(2);
  call.input("k", a.k).like(a.q);
  call.input("v", a.v).dtype(a.q.dtype).shape({batch, Shape::kAny, rows, Shape::kAny}).dense_rows();
  DeltaParams p{};
  p.key_dim = call.at_most("the keys' head size", a.q.size(3), kMaxDeltaKey);
  p.value_dim = call.at_most("the values' head size", a.v.size(3), kMaxValueDim);
  p.heads = call.at_most("the number of heads", a.v.size(1), kMaxWidth);
  call.require(key_heads > 0 && p.key_dim > 0, "q needs 1 or more heads and columns, got shape ", Shape(a.q));
  call.require(p.heads % key_heads == 0, "v needs a multiple of q's ", key_heads, " heads, got ", p.heads);
  call.input("g", a.g).dtype({a.q.dtype, DType::kFloat32}).shape({batch, p.heads, rows});
  call.input("beta", a.beta).dtype(a.g.dtype).shape({batch, p.heads, rows});
  call.input("a_log", a.a_log).dtype(a.q.dtype).shape({p.heads}).dense_rows();
  call.input("dt_bias", a.dt_bias).dtype(a.q.dtype).shape({p.heads}).dense_rows();
  call.require(a.a_log.has_value() == a.dt_bias.has_value(), "a_log and dt_bias need to be given together");
  call.output("out", a.out).like(a.v);
  call.output("states", a.states)
      .dtype(DType::kFloat32)
      .shape({Shape::kAny, p.heads, p.value_dim, p.key_dim})
      .dense_rows();
  call.require(a.recent || !(a.held || a.settled),
               "held and settled need recent, for the tokens that a state leaves out");
  call.require(a.states || !a.recent, "recent needs states");
  call.output("recent", a.recent)
      .dtype(DType::kFloat32)
      .shape({a.states ? a.states->size(0) : 0, p.heads, Shape::kAny, p.key_dim + p.value_dim + 2})
      .dense_rows();
  p.sequences = checked_sequences(call, a.sequences, batch, rows, a.states);
  call.input("held", a.held).index().shape({p.sequences.count});
  call.input("settled", a.settled).index().shape({p.sequences.count});
  call.at_most("sequences times heads", int64_t{p.sequences.count} * p.heads, kMaxDeltaExtent / 4);

  p.dtype = a.q.dtype;
  p.out = head_rows_of(a.out), p.q = head_rows_of(a.q), p.k = head_rows_of(a.k), p.v = head_rows_of(a.v);
  p.g = head_rows_of(a.g), p.beta = head_rows_of(a.beta), p.wide_gates = a.g.dtype == DType::kFloat32;
  if (a.a_log) p.a_log = a.a_log->data, p.dt_bias = a.dt_bias->data;
  if (a.states) p.states = head_rows_of(*a.states);
  if (a.recent)
    p.recent = head_rows_of(*a.recent), p.ring = call.at_most("recent's length", a.recent->size(2), kMaxWidth);
  p.held = indices_of(a.held), p.settled = indices_of(a.settled);
  p.group = greater<int>(p.heads / key_heads, 1);
  p.whole = p.key_dim == kMaxDeltaKey && p.value_dim % 64 == 0 && rows_are_whole_pieces(a.q) &&
            rows_are_whole_pieces(a.k) && (!a.states || rows_are_whole_pieces(*a.states));
  p.q_scale = static_cast<float>(1 / std::sqrt(p.key_dim));
  call.run(p);
}

}  // namespace samebits
