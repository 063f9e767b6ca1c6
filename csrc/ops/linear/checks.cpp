#include "ops/linear/checks.h"

namespace samebits {
namespace {

void require_contiguous(const Call& call, DeclaredTensor declared) {
  const Tensor& t = declared.tensor;
  const bool rows_touch = t.size(-2) == 1 || t.stride(t.rank - 2) == t.size(-1);
  const bool tiles_touch = t.size(-3) == 1 || t.stride(t.rank - 3) == t.size(-2) * t.size(-1);
  call.require(t.numel() == 0 || (rows_touch && tiles_touch), declared.name, " needs to be contiguous");
}

}  // namespace

// The size of a group follows from their number. Where two sizes give the same number, they mean the same.
PackedWeight checked_packing(const Call& call, DeclaredTensor codes, DeclaredTensor scales, PackedMatrix m,
                             std::optional<int> stack) {
  const bool nibbles = has_nibbles(m.format);
  const int tiles = ceil_div(m.outputs, kPackedTile), chunks = ceil_div(m.inputs, kInputChunk);
  const auto shape = [&](int64_t middle, int64_t last) {
    return stack ? Shape{*stack, tiles, middle, last} : Shape{tiles, middle, last};
  };
  codes.checks.shape(shape(chunks, block_bytes(m.format))).dense_rows().aligned(16);
  scales.checks.dtype(nibbles ? m.dtype : DType::kFloat32)
      .shape_either(shape(Shape::kAny, 64), shape(Shape::kAny, m.format == WeightFormat::kMxfp4 ? 64
                                                               : nibbles                        ? 128
                                                                                                : 4))
      .dense_rows()
      .aligned(16);
  require_contiguous(call, codes);
  require_contiguous(call, scales);

  PackedWeight packed{static_cast<const char*>(codes.tensor.data),
                      static_cast<const char*>(scales.tensor.data),
                      tiles,
                      chunks,
                      0,
                      0,
                      static_cast<int>(scales.tensor.size(-1)) * element_bytes(scales.tensor.dtype)};
  for (const int shift : {0, 1, 2, 30}) {
    packed.group_shift = shift;
    packed.groups = ceil_div<int64_t>(2 * chunks, int64_t{1} << shift);
    if ((nibbles ? shift <= 2 : shift >= 2) && packed.groups == scales.tensor.size(-2)) return packed;
  }
  call.fail(scales.name, " needs a record for each ", nibbles ? "32, 64 or 128" : "128, or all,", " of the ",
            int64_t{chunks} * kInputChunk, " stored inputs, got ", scales.tensor.size(-2));
}

}  // namespace samebits
