#include "samebits/mla.h"

#include <cmath>

#include "core/tensor_views.h"
#include "ops/attention/checks.h"
#include "ops/attention/plan.h"
#include "ops/mla/checks.h"
#include "ops/mla/geometry.h"
#include "ops/mla/plan.h"

namespace samebits {
namespace {

struct SourceNames {
  LatentNames cache;
  const char *indices, *counts, *positions;
};
constexpr SourceNames kSourceNames[] = {{{}, "indices", "index_counts", "index_positions"},
                                        {{"extra_cache", "extra_scale", "extra_rope_cache"},
                                         "extra_indices",
                                         "extra_index_counts",
                                         "extra_index_positions"}};

RowIndices row_indices_of(const OptionalTensor& tensor) {
  if (!tensor) return {};
  return {{tensor->data, {tensor->stride(1), tensor->stride(2)}, tensor->dtype == DType::kInt64},
          tensor->stride(0) * element_bytes(tensor->dtype)};
}

KeySource check_source(Call& call, const SourceNames& names, const LatentCache& cache, const KeyIndices& keys,
                       const MlaArgs& args, const MlaParams& p) {
  const int64_t batch = args.q.size(0), rows = args.q.size(2), value_dim = args.out.size(3);
  KeySource source;
  source.cache =
      check_latent_cache(call, cache, names.cache, {p.rows.dtype, value_dim, p.key_dim - value_dim}, CacheUse::kRead);
  if (!keys.indices) {
    call.require(!keys.counts && !keys.positions, keys.counts ? names.counts : names.positions, " needs ",
                 names.indices, ", got none");
    return source;
  }
  call.at_most("a sparse cache's slot count", cache.kv.size(0) * cache.kv.size(1), INT32_MAX);
  call.input(names.indices, keys.indices).index().shape({batch, rows, Shape::kAny});
  call.input(names.counts, keys.counts).index().shape_either({p.rows.sequences}, {batch, rows});
  call.input(names.positions, keys.positions).index().shape(Shape(*keys.indices));
  call.require(!keys.positions || args.seq_lens, names.positions, " needs seq_lens, got none");
  source.topk = call.at_most("the width of the indices", keys.indices->size(2), kMaxPositions);
  source.indices = row_indices_of(keys.indices);
  source.positions = row_indices_of(keys.positions);
  source.counts = indices_of(keys.counts);
  source.counts_per_row = keys.counts && keys.counts->rank == 2;
  return source;
}

void check_keys(Call& call, const MlaArgs& args, MlaParams& p) {
  p.sparse = args.keys.indices.has_value();
  p.sources[0] = check_source(call, kSourceNames[0], args.cache, args.keys, args, p);
  const KeyIndices& extra = args.extra_keys;
  if (args.extra_cache) {
    call.require(p.sparse && extra.indices, "extra_cache needs ", p.sparse ? "extra_indices" : "indices", ", got none");
    p.sources[1] = check_source(call, kSourceNames[1], *args.extra_cache, extra, args, p);
  } else {
    call.require(!extra.indices && !extra.counts && !extra.positions,
                 "extra_indices, their counts and their positions need extra_cache, got none");
  }
  if (p.sparse) {
    call.require(!args.block_table && !args.key_starts, "indices name flat slots, so they need no ",
                 args.block_table ? "block_table" : "key_starts", ", got one");
    call.require(!args.options.window || args.keys.positions || extra.positions,
                 "window needs index_positions in a sparse call, got none");
    p.rows.cache.heads = Divisor::of(1);
    p.rows.cache.capacity = kMaxPositions;
  } else {
    p.rows.cache = check_latent_pool(call, args.cache.kv, args.block_table, p.rows.sequences);
  }
  p.rows.cache.v.width = static_cast<int>(args.out.size(3));
}

HeadRows check_query_scale(Call& call, const Tensor& q, const OptionalTensor& scale) {
  if (!scale) return {};
  call.require(q.dtype == DType::kFloat8E4M3, "q_scale needs float8_e4m3fn queries, got ", q.dtype, " ones");
  call.input("q_scale", scale).dtype(DType::kFloat32);
  const Shape per_token{q.size(0), q.size(2)}, per_head = Shape(q).without_last();
  if (per_head.matches(*scale)) return head_rows_of(*scale);
  if (per_token.matches(*scale)) return {scale->data, scale->stride(0), 0, scale->stride(1)};
  call.require(scale->numel() == 1, "q_scale needs one element, or shape ", per_token, " or ", per_head, ", got ",
               Shape(*scale));
  return {scale->data, 0, 0, 0};
}

void check_sparse_values(ValueCheck& check, const SourceNames& names, const KeyIndices& keys, KeySource source,
                         const AttentionParams& rows) {
  if (!keys.indices) return;
  source.indices = row_indices_of(check.on_host(*keys.indices));
  source.counts = check.indices(keys.counts);
  for (int index = 0; index < rows.sequences; ++index) {
    const Sequence s = read_sequence(rows, index);
    for (int query = 0; query < s.rows; ++query) {
      if (source.counts) check.in_range(names.counts, index_count(source, s, query), 0, source.topk);
      for (int key = 0; key < used_indices(source, s, query); ++key) {
        const int64_t slot = source.indices.of_batch(s.batch).at(s.first_row + query, key);
        if (slot >= 0) check.in_range(names.indices, slot, 0, source.cache.slots - 1);
      }
    }
  }
}

void check_values(const Call& call, const MlaArgs& args, const MlaParams& p) {
  ValueCheck check(call);
  const AttentionParams rows =
      check_sequence_values(check, {args.seq_lens, args.key_starts, args.row_offsets, args.block_table}, p.rows);
  check_sparse_values(check, kSourceNames[0], args.keys, p.sources[0], rows);
  check_sparse_values(check, kSourceNames[1], args.extra_keys, p.sources[1], rows);
}

MlaProblem problem_of(const MlaArgs& args, const MlaParams& p) {
  MlaProblem problem{p.rows.sequences,
                     args.q.size(2),
                     args.q.size(1),
                     0,
                     p.key_dim,
                     p.value_dim(),
                     p.rows.dtype,
                     args.cache.kv.dtype,
                     args.row_offsets.has_value(),
                     {},
                     args.options};
  if (p.sparse) problem.topk = greater(p.sources[0].topk, p.sources[1].topk);
  return problem;
}

}  // namespace

void mla_attention(const Context& context, const MlaArgs& args) {
  const Tensor &q = args.q, &out = args.out;
  Call call("mla_attention", context, "q", q);
  const Argument& queries = call.input("q", q).rank(4, "[B, heads, n, D]").dense_rows();
  queries.dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3});
  const Argument& result =
      call.output("out", out).floating().shape(Shape(q).without_last().with_last(Shape::kAny)).dense_rows();
  if (q.dtype != DType::kFloat8E4M3) result.dtype(q.dtype);
  const std::string why = why_invalid_latent(q.size(3), out.size(3));
  call.require(why.empty(), why);

  MlaParams p{};
  AttentionParams& rows = p.rows;
  rows.dtype = out.dtype;
  p.q_dtype = q.dtype;
  p.key_dim = static_cast<int>(q.size(3));
  rows.sequences = check_sequences(call, "q", q, args.row_offsets);
  check_keys(call, args, p);
  const MlaChoice choice = choose_mla_launch(problem_of(args, p), call.facts());
  call.require(choice.problem.empty(), choice.problem);

  check_query_rows(call, {out, q, args.seq_lens, args.key_starts, args.row_offsets, args.sinks, args.lse}, args.scale,
                   as_attention_options(args.options), rows);
  rows.lens_omit_rows = !args.lens_include_rows;
  rows.aligned = rows_aligned(q);
  rows.aligned_out = rows_aligned(out);
  p.q_scale = check_query_scale(call, q, args.q_scale);
  call.output("max_logits", args.max_logits).dtype(DType::kFloat32).shape(Shape(q).without_last());
  if (args.max_logits) p.max_logits = head_rows_of(*args.max_logits);
  p.lse_omits_sink = args.lse_omits_sink;
  rows.launch = choice.rows;
  p.launch = choice.launch;
  rows.launch.pool.data = rows.launch.queue.data = call.workspace(args.workspace, choice.workspace_bytes);
  if (ValueCheck::wanted(call)) check_values(call, args, p);
  call.run(p);
}

}  // namespace samebits
