#include "samebits/cache.h"

#include "ops/cache_check.h"
#include "ops/views.h"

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

}  // namespace

void kv_write(const Context& context, const KvCache& cache, const Tensor& k, const Tensor& v,
              const KvPlacement& placement) {
  Call call("kv_write", context, "k_cache", cache.k);
  const Argument& new_keys = call.input("k", k).floating().rank(4, "[B, Hkv, n, D]").dense_rows();

  KvWriteParams p{};
  p.sequences = check_sequences(call, "k", k, placement.row_offsets);
  p.cache = check_cache(call, cache, CacheUse::kWrite, placement.slots ? Shape::kAny : p.sequences);
  new_keys.shape({Shape::kAny, p.cache.heads, Shape::kAny, p.cache.head_dim});
  if (p.cache.dtype != DType::kFloat8E4M3) new_keys.dtype(p.cache.dtype);
  call.input("v", v).like(k);
  call.at_most("k's row count", row_count(k), kMaxPositions);
  p.batch = static_cast<int>(k.size(0));
  p.rows = call.at_most("k's rows per sequence", k.size(2), kMaxPositions);
  p.dtype = k.dtype;
  p.k = head_rows_of(k);
  p.v = head_rows_of(v);
  check_placement(call, placement, cache.block_table, p);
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
