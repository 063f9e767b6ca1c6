#pragma once

#include <cmath>

#include "core/backends.h"
#include "core/views.h"

namespace samebits {

// What select knows about part of a row. Parts may be joined in any order: nothing here rounds.
struct Pick {
  float max = -INFINITY, second = -INFINITY;
  int first = -1, last = -1;  // -1 until a number is seen
  int nan = 0;

  SAMEBITS_INLINE void join(const Pick& other) {
    nan |= other.nan;
    if (other.first < 0) return;
    second = greater(second, other.second);
    if (first < 0 || other.max > max) {
      second = greater(second, max);
      max = other.max;
      first = other.first;
      last = other.last;
    } else if (other.max == max) {
      first = lesser(first, other.first);
      last = greater(last, other.last);
    } else {
      second = greater(second, other.max);
    }
  }

  SAMEBITS_INLINE void add(float value, int index) {
    if (value < second) return;  // nearly always
    if (value != value) {
      nan = 1;
    } else {
      join({value, -INFINITY, index, index, 0});
    }
  }
};

struct SelectParams {
  DType dtype;
  Rows logits, max, second, first, last, nan;
  int64_t rows;
  int width;

  SAMEBITS_INLINE void store(int64_t row, const Pick& pick) const {
    *max.row<float>(row) = pick.max + 0.0f;  // -0 and +0 tie, so neither may show
    *second.row<float>(row) = pick.second + 0.0f;
    *first.row<int32_t>(row) = pick.first;
    *last.row<int32_t>(row) = pick.last;
    *nan.row<bool>(row) = pick.nan != 0;
  }
};

SAMEBITS_DECLARE_LAUNCHERS(SelectParams)

}  // namespace samebits
