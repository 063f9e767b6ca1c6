#pragma once

#include "core/views.h"

namespace samebits::cpu {

struct Span {
  int begin, end;

  SAMEBITS_INLINE int size() const { return end - begin; }
};

// Part `index` of [0, size) cut into `parts`, at multiples of `step`.
SAMEBITS_INLINE Span even_part(int size, int step, int64_t index, int parts) {
  const auto cut = [&](int64_t i) { return clamp_to_int(ceil_div(size, step) * i / parts * step, 0, size); };
  return {cut(index), cut(index + 1)};
}

}  // namespace samebits::cpu
