#include "core/tensor_views.h"
#include "ops/mla/checks.h"

namespace samebits {
namespace {

HeadRows as_one_head(const Tensor& rows) { return {rows.data, rows.stride(0), 0, rows.stride(1)}; }

}  // namespace

void mla_write(const Context& context, const LatentCache& cache, const Tensor& content, const OptionalTensor& rotary,
               const OptionalTensor& block_table, const KvPlacement& placement) {
  Call call("mla_write", context, "kv_cache", cache.kv);
  call.input("content", content).floating().rank(3, "[B, n, 256 or 512]").dense_rows();
  const int64_t batch = content.size(0), rows = content.size(1), columns = content.size(2);
  call.require(why_invalid_latent(columns, columns).empty(), "content needs 256 or 512 columns, got ", columns,
               columns == kV4ContentColumns ? ". A 584-byte cache takes whole keys as content, and no rotary" : "");
  call.input("rotary", rotary).dtype(content.dtype).shape({batch, rows, kRotaryColumns}).dense_rows();

  MlaWriteParams p{};
  p.rotary_columns = rotary ? kRotaryColumns : 0;
  p.cache = check_latent_cache(call, cache, {}, {content.dtype, columns, p.rotary_columns}, CacheUse::kWrite);
  p.rows.sequences = check_sequences(call, "content", content, placement.row_offsets);
  p.rows.cache = check_latent_pool(call, cache.kv, block_table, placement.slots ? Shape::kAny : p.rows.sequences);
  call.at_most("content's row count", row_count(content), kMaxPositions);
  p.rows.batch = static_cast<int>(batch);
  p.rows.rows = call.at_most("content's rows per sequence", rows, kMaxPositions);
  p.rows.dtype = content.dtype;
  p.rows.k = as_one_head(content);
  if (rotary) p.rows.v = as_one_head(*rotary);
  if (p.cache.content_columns < columns) {  // the cache keeps the content's last columns as its rotary part
    p.rotary_columns = kRotaryColumns;
    p.rows.v = p.rows.k;
    if (content.data)
      p.rows.v.data = static_cast<char*>(content.data) + p.cache.content_columns * element_bytes(content.dtype);
  }
  check_placement(call, placement, block_table, p.rows);
  call.run(p);
}

}  // namespace samebits
