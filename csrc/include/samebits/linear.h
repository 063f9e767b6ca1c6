#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

// out [..., N] = x [..., K] @ weight [N, K]^T + bias [N].
// `constant_weight` is the caller's word that no earlier kernel on the stream is still writing `weight`.
// `next_weight` is a hint: a matrix that a later call will read, part of which may be fetched into L2 as this one ends.
SAMEBITS_API void linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                         const OptionalTensor& bias = {}, bool constant_weight = false,
                         const OptionalTensor& next_weight = {});

}  // namespace samebits
