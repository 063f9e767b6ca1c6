// Turns checked tensors into the views that launch structs hold.
#pragma once

#include "core/views.h"

namespace samebits {

Rows rows_of(const Tensor& tensor);      // each row is the last dimension
Rows elements_of(const Tensor& tensor);  // each row is one element
int64_t row_count(const Tensor& tensor);
HeadRows head_rows_of(const Tensor& tensor);
Indices indices_of(const Tensor& tensor);
Indices indices_of(const OptionalTensor& tensor);
Positions positions_of(const Tensor& tensor);

// Whether every row starts on a multiple of `bytes`.
bool rows_aligned(const Tensor& tensor, int bytes = 16);
// Whether every row starts and ends on a multiple of 16 bytes, as the fast loaders need.
bool rows_are_whole_pieces(const Tensor& tensor);

}  // namespace samebits
