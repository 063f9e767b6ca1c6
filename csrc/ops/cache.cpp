#include "samebits/cache.h"

#include "ops/cache_check.h"
#include "ops/views.h"

namespace samebits {
namespace {

void check_slot(const ValueCheck& check, const char* name, const CacheView& cache, int sequence, int64_t slot) {
  if (slot < 0) return;  // padding
  check.in_range(name, slot, 0, cache.capacity - 1);
  check_pages(check, cache, sequence, slot, slot + 1);
}

void check_write_values(const Call& call, const KvCache& cache, const KvPlacement& placement, KvWriteParams p) {
  ValueCheck check(call);
  p.cache.block_table = check.indices(cache.block_table);
  p.positions.values = check.indices(placement.positions);
  p.slots = check.indices(placement.slots);
  p.row_offsets = check.indices(placement.row_offsets);
  check.row_offsets(p.row_offsets, p.sequences, p.rows);
  for (int sequence = 0; sequence < p.sequences; ++sequence) {
    const int batch = p.row_offsets ? 0 : sequence;
    const int64_t first = p.row_offsets ? p.row_offsets.at(sequence) : 0;
    const int64_t end = p.row_offsets ? p.row_offsets.at(sequence + 1) : p.rows;
    for (int64_t row = first; row < end; ++row) {
      if (!p.slots) {
        check_slot(check, "positions", p.cache, sequence, p.positions.at(batch, row, sequence, row - first));
      } else if (const int64_t slot = p.slots.at(batch, row); slot >= 0) {
        check.in_range("slots", slot, 0, int64_t{p.cache.pages} * p.cache.page_size - 1);
      }
    }
  }
}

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
  call.require(placement.positions.has_value() != placement.slots.has_value(), "needs positions or slots, got ",
               placement.slots ? "both" : "neither");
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
  call.input("positions", placement.positions).index().shape_either({p.sequences}, {p.batch, p.rows});
  call.input("slots", placement.slots).index().shape({p.batch, p.rows});

  p.dtype = k.dtype;
  p.k = head_rows_of(k);
  p.v = head_rows_of(v);
  if (placement.positions) p.positions = positions_of(*placement.positions);
  p.slots = indices_of(placement.slots);
  p.row_offsets = indices_of(placement.row_offsets);
  if (ValueCheck::wanted(call)) check_write_values(call, cache, placement, p);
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
