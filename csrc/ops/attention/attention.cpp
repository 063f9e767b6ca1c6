#include "samebits/attention.h"

#include <cmath>

#include "core/tensor_views.h"
#include "ops/attention/checks.h"
#include "ops/attention/geometry.h"
#include "ops/attention/plan.h"
#include "ops/cache/checks.h"

namespace samebits {
namespace {

void check_values(const Call& call, const AttentionArgs& args, AttentionParams p) {
  ValueCheck check(call);
  p = check_sequence_values(check, {args.seq_lens, args.key_starts, args.row_offsets, args.cache.block_table}, p);
  p.parents = check.indices(args.parents);
  for (int index = 0; p.parents && index < p.sequences; ++index) {
    const Sequence s = read_sequence(p, index);
    for (int row = 0; row < s.rows; ++row) {
      const int64_t parent = p.parents.at(s.batch, s.first_row + row);
      check.in_range("parents", parent, s.tree ? -1 : row - 1, row - 1);  // too many rows for a tree: a chain
    }
  }
}

void check_score_options(Call& call, const AttentionArgs& args, double scale, AttentionParams& p) {
  const int64_t q_heads = args.q.size(1);
  call.input("alibi_slopes", args.alibi_slopes).dtype(DType::kFloat32).shape_either({q_heads}, {p.sequences, q_heads});
  if (const auto& slopes = args.alibi_slopes) {
    p.alibi_slopes = {slopes->data, slopes->rank == 2 ? slopes->stride(0) : 0, slopes->stride(-1), 0};
  }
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
          p.cache.k.width,
          p.cache.capacity,
          p.dtype,
          p.cache.dtype,
          args.row_offsets.has_value(),
          args.parents.has_value(),
          p.aligned,
          args.options,
          p.cache.v.width};
}

}  // namespace

void attention(const Context& context, const AttentionArgs& args) {
  const Tensor& q = args.q;
  Call call("attention", context, "q", q);
  call.input("q", q).floating().rank(4, "[B, heads, n, D]").dense_rows();

  AttentionParams p{};
  p.dtype = q.dtype;
  p.sequences = check_sequences(call, "q", q, args.row_offsets);
  p.cache = check_cache(call, args.cache, CacheUse::kRead, p.sequences);
  call.require(p.cache.k.width == q.size(3), "k_cache needs q's head size ", q.size(3), ", got ", p.cache.k.width);
  call.output("out", args.out).dtype(q.dtype).shape({q.size(0), q.size(1), q.size(2), p.cache.v.width}).dense_rows();
  call.input("parents", args.parents).index().shape({q.size(0), q.size(2)});
  p.aligned = rows_are_whole_pieces(q) && rows_are_whole_pieces(args.cache.k) && rows_are_whole_pieces(args.cache.v);

  p.aligned_out = rows_are_whole_pieces(args.out);

  const AttentionChoice choice = choose_attention_launch(problem_of(args, p), call.facts());
  call.require(choice.problem.empty(), choice.problem);
  const double scale = args.scale.value_or(1 / std::sqrt(static_cast<double>(p.cache.k.width)));
  check_query_rows(call, {args.out, q, args.seq_lens, args.key_starts, args.row_offsets, args.sinks, args.lse}, scale,
                   args.options, p);
  check_score_options(call, args, scale, p);
  p.parents = indices_of(args.parents);
  p.launch = choice.launch;
  p.launch.pool.data = p.launch.queue.data = call.workspace(args.workspace, p.launch.workspace_bytes());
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
