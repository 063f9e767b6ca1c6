// The checks of a quantised matrix, for every op that takes one.
#pragma once

#include "core/call.h"
#include "ops/linear/packing.h"

namespace samebits {

inline WeightFormat packed_format(DType codes) {
  return codes == DType::kFloat8E4M3 ? WeightFormat::kFloat8
         : codes == DType::kInt8     ? WeightFormat::kMxfp4
                                     : WeightFormat::kInt4;
}
inline DType packed_dtype(WeightFormat format) {
  return format == WeightFormat::kFloat8  ? DType::kFloat8E4M3
         : format == WeightFormat::kMxfp4 ? DType::kInt8
                                          : DType::kUInt8;
}

struct DeclaredTensor {
  const char* name;
  const Argument& checks;
  const Tensor& tensor;
};

struct PackedMatrix {
  DType dtype;  // of x
  WeightFormat format;
  int outputs, inputs;
};

// With a `stack`, both tensors have a first axis of that size, and the result is its first matrix.
PackedWeight checked_packing(const Call& call, DeclaredTensor codes, DeclaredTensor scales, PackedMatrix matrix,
                             std::optional<int> stack = {});

}  // namespace samebits
