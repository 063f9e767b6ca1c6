// Ops that treat each row on its own. Tensors are float16, bfloat16 or float32, with a last stride of 1.
#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

// out[..., :] = table[ids[...], :] * scale, in float32, rounded once. An id outside the table gives zeros.
SAMEBITS_API void embed(const Context& context, const Tensor& out, const Tensor& table, const Tensor& ids,
                        double scale = 1);

// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), in float32, rounded once. `out` may be `x`.
SAMEBITS_API void rmsnorm(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight, double eps,
                          double weight_offset = 0);

// residual += x, rounded; then out = rmsnorm(residual). `out` may be `x`.
SAMEBITS_API void add_rmsnorm(const Context& context, const Tensor& out, const Tensor& residual, const Tensor& x,
                              const Tensor& weight, double eps, double weight_offset = 0);

// out = silu(gate) * up, in float32, rounded once. `out` may be either input.
SAMEBITS_API void gated_silu(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up);

// The same with GELU, in its tanh form.
SAMEBITS_API void gated_gelu(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up);

// out = sigmoid(gate) * up, likewise. A `gate` of one column serves all of its row.
SAMEBITS_API void gated_sigmoid(const Context& context, const Tensor& out, const Tensor& gate, const Tensor& up);

// out = tanh(x), in float32, rounded once. `out` may be `x`.
SAMEBITS_API void tanh(const Context& context, const Tensor& out, const Tensor& x);

// Rotates the first 2 * len(inv_freq) columns of x [B, heads, n, D]. `positions` is [B] or [B, n]. `out` may be `x`.
SAMEBITS_API void rope(const Context& context, const Tensor& out, const Tensor& x, const Tensor& positions,
                       const Tensor& inv_freq, bool interleaved = false, double attention_factor = 1);

}  // namespace samebits
