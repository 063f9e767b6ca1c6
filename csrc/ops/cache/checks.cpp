#include "ops/cache/checks.h"

#include "core/tensor_views.h"

namespace samebits {
namespace {

CacheSide check_side(Call& call, const char* scale_name, const Tensor& rows, const OptionalTensor& scale,
                     CacheUse use) {
  CacheSide side{head_rows_of(rows), {}, static_cast<int>(rows.size(3)), false};
  if (!scale) return side;
  call.require(rows.dtype == DType::kFloat8E4M3, scale_name, " needs a float8_e4m3fn cache, got a ", rows.dtype,
               " one");
  const Shape per_token = Shape(rows).without_last(), per_head{rows.size(1)};
  side.token_scales = per_token.matches(*scale);
  const bool written = side.token_scales && use == CacheUse::kWrite;
  (written ? call.output(scale_name, scale) : call.input(scale_name, scale)).dtype(DType::kFloat32);
  if (side.token_scales) {
    side.scales = head_rows_of(*scale);
  } else if (scale->numel() == 1) {
    side.scales = {scale->data, 0, 0, 0};
  } else {
    call.require(per_head.matches(*scale), scale_name, " needs one element, or shape ", per_head, " or ", per_token,
                 ", got ", Shape(*scale));
    side.scales = {scale->data, 0, scale->stride(0), 0};
  }
  return side;
}

void check_slot(const ValueCheck& check, const char* name, const CacheView& cache, int sequence, int64_t slot) {
  if (slot < 0) return;  // padding
  check.in_range(name, slot, 0, cache.capacity - 1);
  check_pages(check, cache, sequence, slot, slot + 1);
}

void check_write_values(const Call& call, const OptionalTensor& block_table, const KvPlacement& placement,
                        KvWriteParams p) {
  ValueCheck check(call);
  p.cache.block_table = check.indices(block_table);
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

}  // namespace

CacheView check_cache(Call& call, const KvCache& cache, CacheUse use, int64_t sequences) {
  const auto declare = [&](const char* name, const Tensor& tensor) -> const Argument& {
    return use == CacheUse::kWrite ? call.output(name, tensor) : call.input(name, tensor);
  };
  declare("k_cache", cache.k)
      .dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3})
      .rank(4, "[B or pages, Hkv, capacity or page_size, D]")
      .shape({cache.block_table ? Shape::kAny : sequences, Shape::kAny, Shape::kAny, Shape::kAny})
      .dense_rows();
  declare("v_cache", cache.v)
      .dtype(cache.k.dtype)
      .shape({cache.k.size(0), cache.k.size(1), cache.k.size(2), Shape::kAny})
      .dense_rows();
  call.at_most("k_cache's head size", cache.k.size(3), kMaxPositions);
  call.at_most("v_cache's head size", cache.v.size(3), kMaxPositions);

  CacheView view = check_pool(call, cache.k.size(0), cache.k.size(2), cache.block_table, sequences);
  view.dtype = cache.k.dtype;
  view.k = check_side(call, "k_scale", cache.k, cache.k_scale, use);
  view.v = check_side(call, "v_scale", cache.v, cache.v_scale, use);
  view.heads = Divisor::of(call.at_most("k_cache's head count", cache.k.size(1), kMaxPositions));
  return view;
}

CacheView check_pool(Call& call, int64_t pages, int64_t page_size, const OptionalTensor& block_table,
                     int64_t sequences) {
  call.input("block_table", block_table).index().shape({sequences, Shape::kAny});
  CacheView view{};
  view.block_table = indices_of(block_table);
  view.pages = call.at_most("the cache's first size", pages, INT32_MAX);
  view.page_size = Divisor::of(call.at_most("the cache's capacity", page_size, kMaxPositions));
  const int64_t pages_each = block_table ? block_table->size(1) : 1;
  view.capacity = call.at_most("the capacity that block_table spans", pages_each * view.page_size, kMaxPositions);
  return view;
}

int check_sequences(Call& call, const char* rows_name, const Tensor& rows, const OptionalTensor& row_offsets) {
  if (!row_offsets) return call.at_most("the batch size", rows.size(0), kMaxPositions);
  call.input("row_offsets", row_offsets).index().rank(1, "[B + 1]");
  call.require(row_offsets->size(0) > 0, "row_offsets needs shape [B + 1], got [0]");
  call.require(rows.size(0) == 1, rows_name, " needs shape [1, ", rows.rank == 4 ? "heads, " : "",
               "total rows, D] with row_offsets, got ", Shape(rows));
  return call.at_most("the batch size", row_offsets->size(0) - 1, kMaxPositions);
}

void check_placement(Call& call, const KvPlacement& placement, const OptionalTensor& block_table, KvWriteParams& p) {
  call.require(placement.positions.has_value() != placement.slots.has_value(), "needs positions or slots, got ",
               placement.slots ? "both" : "neither");
  call.input("positions", placement.positions).index().shape_either({p.sequences}, {p.batch, p.rows});
  call.input("slots", placement.slots).index().shape({p.batch, p.rows});
  if (placement.positions) p.positions = positions_of(*placement.positions);
  p.slots = indices_of(placement.slots);
  p.row_offsets = indices_of(placement.row_offsets);
  if (ValueCheck::wanted(call)) check_write_values(call, block_table, placement, p);
}

void check_pages(const ValueCheck& check, const CacheView& cache, int sequence, int64_t begin, int64_t end) {
  if (!cache.block_table || end <= begin) return;
  for (int64_t page = begin / cache.page_size.value; page * cache.page_size < end; ++page) {
    check.in_range("block_table", cache.block_table.at(sequence, page), 0, cache.pages - 1);
  }
}

}  // namespace samebits
