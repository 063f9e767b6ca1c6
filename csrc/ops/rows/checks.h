// The checks that the row-wise ops share with their fused forms.
#pragma once

#include "core/call.h"
#include "ops/rows/params.h"

namespace samebits {

void check_norm_options(const Call& call, double eps, double weight_offset);

// `name` is x's. `out` may be x.
RopeParams check_rope(Call& call, const char* name, const Tensor& out, const Tensor& x, const Tensor& positions,
                      const Tensor& inv_freq, bool interleaved, double attention_factor);

}  // namespace samebits
