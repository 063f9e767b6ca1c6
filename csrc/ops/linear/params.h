#pragma once

#include "core/backends.h"
#include "core/views.h"
#include "ops/linear/geometry.h"

namespace samebits {

// A matrix that a later call will read. Its rows start and end on multiples of 16 bytes; it may have none.
struct NextWeight {
  const char* data;
  int64_t rows, row_bytes, stride_bytes;
};

struct LinearParams : LinearChoice {
  DType dtype;
  Rows out, x;
  WeightFormat format;
  const void* weight;   // if dense
  PackedWeight packed;  // if not
  const void* bias;     // may be null
  int64_t weight_stride;
  int rows, outputs, inputs;
  bool aligned;      // every row of x, and of a dense weight, starts and ends on a multiple of 16 bytes
  bool out_aligned;  // and of out
  bool constant_weight;
  NextWeight next;

  template <class T>
  SAMEBITS_INLINE const T* weight_row(int output) const {
    return static_cast<const T*>(weight) + output * weight_stride;
  }
};

struct HeadLinearParams {
  DType dtype;
  HeadRows out, x, weight;  // with a batch of 1
  int heads, rows, outputs, inputs;
  bool aligned, out_aligned;
};

SAMEBITS_DECLARE_LAUNCHERS(LinearParams)
SAMEBITS_DECLARE_LAUNCHERS(HeadLinearParams)

}  // namespace samebits
