#include "samebits/attention.h"

#include <cmath>

#include "ops/attention_plan.h"
#include "ops/cache_check.h"
#include "ops/views.h"
#include "params/attention_geometry.h"

namespace samebits {
namespace {

void check_values(const Call& call, const AttentionArgs& args, AttentionParams p) {
  ValueCheck check(call);
  p.cache.block_table = check.indices(args.cache.block_table);
  p.seq_lens = check.indices(args.seq_lens);
  p.key_starts = check.indices(args.key_starts);
  p.row_offsets = check.indices(args.row_offsets);
  p.parents = check.indices(args.parents);
  check.row_offsets(p.row_offsets, p.sequences, p.rows);
  for (int index = 0; index < p.sequences; ++index) {
    if (p.seq_lens) check.in_range("seq_lens", p.seq_lens.at(index), 0, p.cache.capacity);
    if (p.key_starts) check.in_range("key_starts", p.key_starts.at(index), -kMaxPositions, p.cache.capacity);
    const Sequence s = read_sequence(p, index);
    if (s.rows == 0) continue;
    const KeyRange keys = visible_keys(p, s, 0, s.rows - 1);
    check_pages(check, p.cache, index, s.start + keys.begin, s.start + keys.end);
    for (int row = 0; p.parents && row < s.rows; ++row) {
      const int64_t parent = p.parents.at(s.batch, s.first_row + row);
      check.in_range("parents", parent, s.tree ? -1 : row - 1, row - 1);  // too many rows for a tree: a chain
    }
  }
}

void check_score_options(Call& call, const AttentionArgs& args, AttentionParams& p) {
  const int64_t q_heads = args.q.size(1);
  call.input("sinks", args.sinks).dtype({DType::kFloat32, p.dtype}).shape({q_heads});
  call.input("alibi_slopes", args.alibi_slopes).dtype(DType::kFloat32).shape_either({q_heads}, {p.sequences, q_heads});
  if (const auto& sinks = args.sinks) {
    p.sinks = {sinks->data, 0, sinks->stride(0), 0};
    p.float_sinks = sinks->dtype == DType::kFloat32;
  }
  if (const auto& slopes = args.alibi_slopes) {
    p.alibi_slopes = {slopes->data, slopes->rank == 2 ? slopes->stride(0) : 0, slopes->stride(-1), 0};
  }
  const double scale = args.scale.value_or(1 / std::sqrt(static_cast<double>(p.cache.head_dim)));
  p.score_scale = static_cast<float>(scale * M_LOG2E);
  call.require(std::isfinite(p.score_scale), "scale needs to be finite, got ", scale);
  if (args.softcap) {
    p.score_cap = static_cast<float>(*args.softcap * M_LOG2E);
    call.require(std::isfinite(p.score_cap) && p.score_cap > 0, "softcap needs to be finite and above 0, got ",
                 *args.softcap);
    p.score_scale = static_cast<float>(scale / *args.softcap);
  }
}

AttentionProblem problem_of(const AttentionArgs& args, const AttentionParams& p) {
  return {p.sequences,
          args.q.size(2),
          args.q.size(1),
          p.cache.heads,
          p.cache.head_dim,
          p.cache.capacity,
          p.dtype,
          p.cache.dtype,
          args.row_offsets.has_value(),
          args.parents.has_value(),
          p.aligned,
          args.options};
}

}  // namespace

void attention(const Context& context, const AttentionArgs& args) {
  const Tensor& q = args.q;
  Call call("attention", context, "q", q);
  call.input("q", q).floating().rank(4, "[B, heads, n, D]").dense_rows();
  call.output("out", args.out).like(q);
  call.output("lse", args.lse).dtype(DType::kFloat32).shape(Shape(q).without_last());

  AttentionParams p{};
  p.dtype = q.dtype;
  p.sequences = check_sequences(call, "q", q, args.row_offsets);
  p.cache = check_cache(call, args.cache, CacheUse::kRead, p.sequences);
  call.require(p.cache.head_dim == q.size(3), "k_cache needs q's head size ", q.size(3), ", got ", p.cache.head_dim);
  call.input("seq_lens", args.seq_lens).index().shape({p.sequences});
  call.input("key_starts", args.key_starts).index().shape({p.sequences});
  call.input("parents", args.parents).index().shape({q.size(0), q.size(2)});
  p.aligned = rows_are_whole_pieces(q) && rows_are_whole_pieces(args.cache.k) && rows_are_whole_pieces(args.cache.v);

  const AttentionChoice choice = choose_attention_launch(problem_of(args, p), call.facts());
  call.require(choice.problem.empty(), choice.problem);
  check_score_options(call, args, p);
  p.launch = choice.launch;
  p.launch.pool.data = call.workspace(args.workspace, p.launch.pool.bytes());
  p.out = head_rows_of(args.out);
  p.q = head_rows_of(q);
  if (args.lse) p.lse = head_rows_of(*args.lse);
  p.seq_lens = indices_of(args.seq_lens);
  p.key_starts = indices_of(args.key_starts);
  p.row_offsets = indices_of(args.row_offsets);
  p.parents = indices_of(args.parents);
  p.rows = static_cast<int>(q.size(2));
  p.group = Divisor::of(q.size(1) / p.cache.heads.value);
  p.keys_before = keys_before(args.options);
  p.keys_after = keys_after(args.options);
  if (ValueCheck::wanted(call)) check_values(call, args, p);
  call.run(p);
}

void merge_attention(const Context& context, const Tensor& out, const Tensor& lse, const std::vector<Tensor>& outs,
                     const std::vector<Tensor>& lses) {
  Call call("merge_attention", context, "out", out);
  call.require(!outs.empty() && outs.size() <= kMaxMergeParts, "outs needs 1 to ", kMaxMergeParts, " parts, got ",
               outs.size());
  call.require(lses.size() == outs.size(), "lses needs ", outs.size(), " parts like outs, got ", lses.size());

  MergeAttentionParams p{};
  p.parts = static_cast<int>(outs.size());
  for (int part = 0; part < p.parts; ++part) {
    call.input("outs", outs[part]).floating().rank(4, "[B, heads, n, D]").like(outs[0]);
    call.input("lses", lses[part]).dtype(DType::kFloat32).shape(Shape(outs[0]).without_last());
    p.outs[part] = head_rows_of(outs[part]);
    p.lses[part] = head_rows_of(lses[part]);
  }
  call.output("out", out).like(outs[0]);
  call.output("lse", lse).dtype(DType::kFloat32).shape(Shape(out).without_last());
  call.require(out.size(3) > 0, "outs needs a head size of 1 or more, got 0");
  call.at_most("outs' row count", row_count(out), kMaxPositions);
  p.dtype = out.dtype;
  p.out = head_rows_of(out);
  p.lse = head_rows_of(lse);
  p.batch = out.size(0);
  p.heads = out.size(1);
  p.rows = out.size(2);
  p.head_dim = call.at_most("outs' head size", out.size(3), kMaxPositions);
  call.run(p);
}

}  // namespace samebits
