#include "samebits/cache.h"

#include "core/tensor_views.h"
#include "ops/cache/checks.h"
#include "ops/cache/rope_kv_write.h"
#include "ops/rows/checks.h"

namespace samebits {
namespace {

void check_accept_values(const Call& call, const KvCache& cache, const Tensor& starts, const Tensor& path,
                         KvAcceptParams p) {
  ValueCheck check(call);
  p.cache.block_table = check.indices(cache.block_table);
  p.starts = check.indices(starts);
  p.path = check.indices(path);
  for (int sequence = 0; sequence < p.batch; ++sequence) {
    const int64_t start = p.starts.at(sequence);
    for (int depth = 0; depth < p.path_length && p.path.at(sequence, depth) >= 0; ++depth) {
      const int64_t node = p.path.at(sequence, depth);
      check.in_range("starts", start, 0, p.cache.capacity - 1);
      check.in_range("path", node, depth ? p.path.at(sequence, depth - 1) + 1 : 0, p.cache.capacity - 1 - start);
      check_pages(check, p.cache, sequence, start, start + node + 1);
    }
  }
}

KvWriteParams check_write(Call& call, const KvCache& cache, const Tensor& k, const Tensor& v,
                          const KvPlacement& placement) {
  const Argument& new_keys = call.input("k", k).floating().rank(4, "[B, Hkv, n, D]").dense_rows();

  KvWriteParams p{};
  p.sequences = check_sequences(call, "k", k, placement.row_offsets);
  p.cache = check_cache(call, cache, CacheUse::kWrite, placement.slots ? Shape::kAny : p.sequences);
  new_keys.shape({Shape::kAny, p.cache.heads, Shape::kAny, p.cache.k.width});
  if (p.cache.dtype != DType::kFloat8E4M3) new_keys.dtype(p.cache.dtype);
  call.input("v", v).dtype(k.dtype).shape({k.size(0), k.size(1), k.size(2), p.cache.v.width}).dense_rows();
  call.at_most("k's row count", row_count(k), kMaxPositions);
  p.batch = static_cast<int>(k.size(0));
  p.rows = call.at_most("k's rows per sequence", k.size(2), kMaxPositions);
  p.dtype = k.dtype;
  p.k = head_rows_of(k);
  p.v = head_rows_of(v);
  check_placement(call, placement, cache.block_table, p);
  return p;
}

}  // namespace

void kv_write(const Context& context, const KvCache& cache, const Tensor& k, const Tensor& v,
              const KvPlacement& placement) {
  Call call("kv_write", context, "k_cache", cache.k);
  call.run(check_write(call, cache, k, v, placement));
}

void rope_kv_write(const Context& context, const Tensor& out, const KvCache& cache, const Tensor& q, const Tensor& k,
                   const Tensor& v, const Tensor& positions, const Tensor& inv_freq,
                   const RopeKvWriteOptions& options) {
  Call call("rope_kv_write", context, "q", q);
  RopeKvWriteParams p{};
  p.rope = check_rope(call, "q", out, q, positions, inv_freq, options.interleaved, options.attention_factor);
  call.require(q.size(1) > 0, "q needs 1 or more heads, got 0");
  call.at_most("q's head size", q.size(3), RopeKvWriteParams::kMaxHeadDim);
  call.at_most("q's row count", row_count(q), kMaxPositions);
  call.input("k", k).dtype(q.dtype).shape({q.size(0), Shape::kAny, q.size(2), q.size(3)});
  if (options.row_offsets) call.input("positions", positions).rank(2, "[1, total rows] with row_offsets");
  const KvPlacement placement{options.slots ? OptionalTensor{} : positions, options.slots, options.row_offsets};
  p.write = check_write(call, cache, k, v, placement);
  call.at_most("v's head size", v.size(3), RopeKvWriteParams::kMaxHeadDim);
  call.input("q_weight", options.q_weight).dtype(q.dtype).shape({q.size(3)}).dense_rows();
  call.input("k_weight", options.k_weight).dtype(q.dtype).shape({q.size(3)}).dense_rows();
  check_norm_options(call, options.eps, options.weight_offset);
  p.q_weight = options.q_weight ? options.q_weight->data : nullptr;
  p.k_weight = options.k_weight ? options.k_weight->data : nullptr;
  p.eps = static_cast<float>(options.eps);
  p.weight_offset = static_cast<float>(options.weight_offset);
  call.run(p);
}

void kv_accept(const Context& context, const KvCache& cache, const Tensor& starts, const Tensor& path) {
  Call call("kv_accept", context, "k_cache", cache.k);
  call.input("starts", starts).index().rank(1, "[B]");
  call.input("path", path).index().shape({starts.size(0), Shape::kAny});

  KvAcceptParams p{};
  p.cache = check_cache(call, cache, CacheUse::kWrite, starts.size(0));
  call.at_most("the batch size times the head count", starts.size(0) * p.cache.heads, kMaxPositions);
  p.starts = indices_of(starts);
  p.path = indices_of(path);
  p.batch = static_cast<int>(starts.size(0));
  p.path_length = call.at_most("path's length", path.size(1), kMaxPositions);
  p.element_bytes = element_bytes(p.cache.dtype);
  if (ValueCheck::wanted(call)) check_accept_values(call, cache, starts, path, p);
  call.run(p);
}

}  // namespace samebits
