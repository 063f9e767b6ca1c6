#include "ops/cache_check.h"

#include "ops/views.h"

namespace samebits {
namespace {

CacheSide check_side(Call& call, const char* scale_name, const Tensor& rows, const OptionalTensor& scale,
                     CacheUse use) {
  CacheSide side{head_rows_of(rows), {}, false};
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
  declare("v_cache", cache.v).like(cache.k);
  call.input("block_table", cache.block_table).index().shape({sequences, Shape::kAny});

  CacheView view{};
  view.dtype = cache.k.dtype;
  view.k = check_side(call, "k_scale", cache.k, cache.k_scale, use);
  view.v = check_side(call, "v_scale", cache.v, cache.v_scale, use);
  view.block_table = indices_of(cache.block_table);
  view.pages = call.at_most("k_cache's first size", cache.k.size(0), INT32_MAX);
  view.heads = Divisor::of(call.at_most("k_cache's head count", cache.k.size(1), kMaxPositions));
  view.page_size = Divisor::of(call.at_most("k_cache's capacity", cache.k.size(2), kMaxPositions));
  view.head_dim = call.at_most("k_cache's head size", cache.k.size(3), kMaxPositions);
  const int64_t pages_each = cache.block_table ? cache.block_table->size(1) : 1;
  view.capacity = call.at_most("the capacity that block_table spans", pages_each * view.page_size, kMaxPositions);
  return view;
}

int check_sequences(Call& call, const char* rows_name, const Tensor& rows, const OptionalTensor& row_offsets) {
  if (!row_offsets) return call.at_most("the batch size", rows.size(0), kMaxPositions);
  call.input("row_offsets", row_offsets).index().rank(1, "[B + 1]");
  call.require(row_offsets->size(0) > 0, "row_offsets needs shape [B + 1], got [0]");
  call.require(rows.size(0) == 1, rows_name, " needs shape [1, heads, total rows, D] with row_offsets, got ",
               Shape(rows));
  return call.at_most("the batch size", row_offsets->size(0) - 1, kMaxPositions);
}

void check_pages(const ValueCheck& check, const CacheView& cache, int sequence, int64_t begin, int64_t end) {
  if (!cache.block_table || end <= begin) return;
  for (int64_t page = begin / cache.page_size.value; page * cache.page_size < end; ++page) {
    check.in_range("block_table", cache.block_table.at(sequence, page), 0, cache.pages - 1);
  }
}

}  // namespace samebits
