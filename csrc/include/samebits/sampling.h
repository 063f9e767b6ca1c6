#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

// One entry for each row of logits. NaN is skipped.
struct RowPick {
  Tensor max;     // float32
  Tensor second;  // float32: the largest value strictly below `max`, or -inf
  Tensor first;   // int32: the lowest index of `max`; -1 for a row of NaN
  Tensor last;    // int32: the highest
  Tensor nan;     // bool: the row holds a NaN
};

SAMEBITS_API void select(const Context& context, const RowPick& out, const Tensor& logits);

}  // namespace samebits
