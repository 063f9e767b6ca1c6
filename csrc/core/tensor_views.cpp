#include "core/tensor_views.h"

namespace samebits {
namespace {

Rows merge_dimensions(const Tensor& tensor, int rank) {
  Rows rows;
  rows.data = tensor.data;
  int dims = 0;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (tensor.sizes[dim] == 1) continue;
    if (dims > 0 && tensor.strides[dim] == rows.strides[dims - 1] * rows.sizes[dims - 1]) {
      rows.sizes[dims - 1] *= tensor.sizes[dim];
    } else {
      rows.sizes[dims] = tensor.sizes[dim];
      rows.strides[dims++] = tensor.strides[dim];
    }
  }
  rows.dims = greater(dims, 1);
  return rows;
}

}  // namespace

Rows rows_of(const Tensor& tensor) { return merge_dimensions(tensor, tensor.rank - 1); }

Rows elements_of(const Tensor& tensor) { return merge_dimensions(tensor, tensor.rank); }

int64_t row_count(const Tensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) count *= tensor.sizes[dim];
  return count;
}

HeadRows head_rows_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

Indices indices_of(const Tensor& tensor) {
  return {tensor.data, {tensor.strides[0], tensor.rank > 1 ? tensor.strides[1] : 0}, tensor.dtype == DType::kInt64};
}

Indices indices_of(const OptionalTensor& tensor) { return tensor ? indices_of(*tensor) : Indices{}; }

Positions positions_of(const Tensor& tensor) { return {indices_of(tensor), tensor.rank == 2}; }

bool rows_aligned(const Tensor& tensor, int bytes) {
  if (reinterpret_cast<uintptr_t>(tensor.data) % bytes != 0) return false;
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) {
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] * element_bytes(tensor.dtype) % bytes != 0) return false;
  }
  return true;
}

bool rows_are_whole_pieces(const Tensor& tensor) {
  return rows_aligned(tensor) && tensor.size(-1) * element_bytes(tensor.dtype) % 16 == 0;
}

}  // namespace samebits
