#pragma once

#include "core/backends.h"
#include "core/views.h"

namespace samebits {

struct EmbedParams {
  DType dtype;
  Rows out, table, ids;
  bool wide_ids;
  int64_t rows, width, table_rows;
  float scale;  // 1 copies bits

  // The table row that output row `row` copies, or null for zeros.
  template <class T>
  SAMEBITS_INLINE const T* source(int64_t row) const {
    const int64_t id = read_index(ids.data, ids.offset(row), wide_ids);
    return id >= 0 && id < table_rows ? table.row<const T>(id) : nullptr;
  }
};

struct RmsnormParams {
  DType dtype;
  Rows out, x;
  Rows residual;  // null data for the plain norm
  const void* weight;
  int64_t rows, width;
  float eps, weight_offset;
};

// GELU's tanh form is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)), which does not cancel below zero.
inline constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = 0.07135481627260025f;

struct GatedParams {
  DType dtype;
  Rows out, gate, up;
  int64_t rows, width;
  enum Kind { kSilu, kGelu, kSigmoid, kTanh } kind;  // tanh takes `gate` alone
  bool one_gate = false;                             // for each row
};

struct RopeParams {
  DType dtype;
  HeadRows out, x;
  Positions positions;
  const float* inv_freq;
  int64_t batch, heads, rows;
  int head_dim, pairs;
  bool interleaved;
  float attention_factor;

  SAMEBITS_INLINE int first_column(int pair) const { return interleaved ? 2 * pair : pair; }
  SAMEBITS_INLINE int second_column(int pair) const { return interleaved ? 2 * pair + 1 : pair + pairs; }
  // The angle in whole turns. In float32 it would be off by up to 0.004 radians at position 131,072.
  SAMEBITS_INLINE static double turns(int64_t position, float inv_freq) {
    return static_cast<double>(position) * inv_freq * 0.15915494309189535;
  }
};

SAMEBITS_DECLARE_LAUNCHERS(EmbedParams)
SAMEBITS_DECLARE_LAUNCHERS(RmsnormParams)
SAMEBITS_DECLARE_LAUNCHERS(GatedParams)
SAMEBITS_DECLARE_LAUNCHERS(RopeParams)

}  // namespace samebits
