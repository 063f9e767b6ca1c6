#include "ops/mla/checks.h"

#include "core/tensor_views.h"

namespace samebits {
namespace {

LatentPart part_of(const Tensor& tensor, DType dtype, int64_t first_byte = 0) {
  const int bytes = element_bytes(tensor.dtype);
  char* data = static_cast<char*>(tensor.data);
  return {data ? data + first_byte : nullptr, tensor.stride(0) * bytes, tensor.stride(1) * bytes, dtype};
}

// Only the page stride says where anything is: a page's tokens lie 576 bytes apart, and their scales follow them.
void view_v4_pages(const Call& call, const char* name, const Tensor& kv, LatentView& view) {
  const int64_t page_size = kv.size(1);
  call.require(page_size <= 1 || kv.numel() == 0 || kv.stride(1) == kV4TokenBytes, name,
               " has 584-byte tokens, so each page needs to be ", page_size,
               " * 584 consecutive bytes, got a token stride of ", kv.stride(1));
  view.content = part_of(kv, DType::kFloat8E4M3);
  view.rotary = part_of(kv, DType::kBFloat16, kV4ContentColumns);
  view.scales = part_of(kv, DType::kUInt8, page_size * kV4RowBytes);
  view.content.row_stride = view.rotary.row_stride = kV4RowBytes;
  view.scales.row_stride = kV4ScaleBytes;
  view.content_columns = kV4ContentColumns;
  view.group_columns = kV4ScaleColumns;
  view.exponent_scales = true;
  view.aligned = reinterpret_cast<uintptr_t>(kv.data) % 16 == 0 && (kv.size(0) <= 1 || kv.stride(0) % 16 == 0);
}

void view_packed_tokens(const Tensor& kv, LatentView& view) {
  view.content = part_of(kv, DType::kFloat8E4M3);
  view.scales = part_of(kv, DType::kFloat32, kMaxContentColumns);
  view.rotary = part_of(kv, DType::kBFloat16, kPackedTokenBytes - 2 * kRotaryColumns);
  view.group_columns = kPackedScaleColumns;
}

}  // namespace

std::string why_invalid_latent(int64_t key_dim, int64_t value_dim) {
  if (value_dim != 256 && value_dim != kMaxContentColumns) {
    return join_text("value_dim needs to be 256 or 512, got ", value_dim);
  }
  if (key_dim != value_dim && key_dim != value_dim + kRotaryColumns) {
    return join_text("q needs a head size of ", value_dim, " or ", value_dim + kRotaryColumns, " with value_dim ",
                     value_dim, ", got ", key_dim);
  }
  return {};
}

LatentView check_latent_cache(Call& call, const LatentCache& cache, const LatentNames& names, const LatentRows& rows,
                              CacheUse use) {
  const auto declare = [&](const char* name, const auto& tensor, bool written) -> const Argument& {
    return written && use == CacheUse::kWrite ? call.output(name, tensor) : call.input(name, tensor);
  };
  const Tensor& kv = cache.kv;
  const Argument& tokens = declare(names.kv, kv, true)
                               .dtype({rows.dtype, DType::kFloat8E4M3, DType::kUInt8})
                               .rank(3, "[B or pages, capacity or page_size, D]")
                               .dense_rows();
  const int64_t pages = kv.size(0), page_size = kv.size(1), columns = rows.content_columns + rows.rotary_columns;
  LatentView view;
  view.page_size = Divisor::of(call.at_most("the cache's capacity", page_size, kMaxPositions));
  view.slots = static_cast<int>(lesser<int64_t>(pages * page_size, INT32_MAX));
  view.aligned = rows_aligned(kv);
  view.content_columns = static_cast<int>(rows.content_columns);

  const int64_t bytes = kv.size(2);
  const bool v4 = bytes == kV4TokenBytes, holds_scales = v4 || bytes == kPackedTokenBytes;
  if (kv.dtype == DType::kUInt8 || (kv.dtype == DType::kFloat8E4M3 && holds_scales)) {
    call.require(holds_scales, names.kv, " is uint8, so it needs 656 or 584 bytes a token, got shape ", Shape(kv));
    const char* needed = use != CacheUse::kWrite
                             ? (v4 ? "q of 512 columns and value_dim 512" : "q of 576 columns and value_dim 512")
                         : v4 ? "whole keys of 512 columns as content, and no rotary"
                              : "content of 512 columns and rotary of 64";
    call.require(rows.content_columns == kMaxContentColumns && rows.rotary_columns == (v4 ? 0 : kRotaryColumns),
                 names.kv, " has ", bytes, "-byte tokens, which need ", needed, ", got ", rows.content_columns, " + ",
                 rows.rotary_columns, " columns");
    call.require(!cache.scale && !cache.rotary, names.kv, " has ", bytes, "-byte tokens, which need no ",
                 cache.scale ? names.scale : names.rotary, ", got one");
    view.scaling = LatentScales::kPerGroup;
    v4 ? view_v4_pages(call, names.kv, kv, view) : view_packed_tokens(kv, view);
    return view;
  }

  tokens.shape({pages, page_size, cache.rotary ? rows.content_columns : columns});
  view.content = part_of(kv, kv.dtype);
  if (const auto& rotary = cache.rotary) {
    call.require(rows.rotary_columns > 0, names.rotary, " needs keys with 64 rotary columns, got none");
    declare(names.rotary, rotary, true)
        .dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32})
        .shape({pages, page_size, kRotaryColumns})
        .dense_rows();
    call.require(rotary->dtype == rows.dtype || (rows.dtype == DType::kFloat32 && view.content.is_float8()),
                 names.rotary, " needs dtype ", rows.dtype, ", got ", rotary->dtype);
    view.rotary = part_of(*rotary, rotary->dtype);
    view.aligned &= rows_aligned(*rotary);
  } else if (rows.rotary_columns > 0) {
    view.rotary = part_of(kv, kv.dtype, rows.content_columns * element_bytes(kv.dtype));
  }

  if (const auto& scale = cache.scale) {
    call.require(view.content.is_float8(), names.scale, " needs a float8_e4m3fn cache, got a ", kv.dtype, " one");
    const Shape per_token{pages, page_size};
    const bool own = per_token.matches(*scale);
    declare(names.scale, scale, own).dtype(DType::kFloat32);
    call.require(own || scale->numel() == 1, names.scale, " needs one element, or shape ", per_token, ", got ",
                 Shape(*scale));
    view.scales =
        own ? part_of(*scale, DType::kFloat32) : LatentPart{static_cast<char*>(scale->data), 0, 0, scale->dtype};
    view.scaling = own ? LatentScales::kPerToken : LatentScales::kShared;
  }
  return view;
}

CacheView check_latent_pool(Call& call, const Tensor& kv, const OptionalTensor& block_table, int64_t sequences) {
  const Shape needed{block_table ? Shape::kAny : sequences, Shape::kAny, Shape::kAny};
  call.require(needed.matches(kv), "kv_cache needs shape ", needed, " or a block_table, got ", Shape(kv));
  CacheView view = check_pool(call, kv.size(0), kv.size(1), block_table, sequences);
  view.heads = Divisor::of(1);
  return view;
}

}  // namespace samebits
