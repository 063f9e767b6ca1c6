#pragma once

#include "samebits/tensor.h"

namespace samebits {

// Bytes from the start of the first element to the end of the last.
int64_t span_bytes(const Tensor& tensor);

// Whether two views share a byte. Interleaved slices of one buffer do not.
bool overlap(const Tensor& a, const Tensor& b);

// Whether each stride fails to clear the dimensions below it, as with a stride of 0.
bool overlaps_itself(const Tensor& tensor);

// Whether both views address the same elements in the same order.
bool same_view(const Tensor& a, const Tensor& b);

}  // namespace samebits
