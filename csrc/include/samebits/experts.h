// A mixture of experts: choosing each row's experts, and running them. Tensors have a last stride of 1.
#pragma once

#include <optional>
#include <string>

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

struct RouteOptions {
  std::string scoring = "softmax";  // or "sigmoid"
  OptionalTensor bias;              // float32 [E]. It is added to the scores for the choice, and not to the weights
  // The experts form equal groups, ranked by the sum of their two best. Only the best `top_groups` are chosen from.
  int64_t groups = 1, top_groups = 1;
  bool normalize = true;  // makes a row's weights add up to 1
  double scale = 1;       // then multiplies them
};

// The k best of each row of logits [..., E], best first, as int32 ids [..., k] and float32 weights [..., k]. Of equal
// ones the lower id is the better, and a NaN is the best.
SAMEBITS_API void route(const Context& context, const Tensor& ids, const Tensor& weights, const Tensor& logits,
                        const RouteOptions& options = {});

// One matrix for each expert: [E, outputs, inputs]. With `scales`, both are linear.h's packed tensors, with E in front.
// MXFP4 is packed as int4 is without zero points, and has codes of int8.
struct ExpertMatrices {
  Tensor weight;
  OptionalTensor scales, bias;  // the bias is [E, outputs]
};

struct ExpertsOptions {
  // "silu" and "gelu" are gated_silu and gated_gelu. "clamped" is (up + 1) * gate * sigmoid(alpha * gate), once gate is
  // at most `limit` and up within it.
  std::string activation = "silu";
  double alpha = 1.702, limit = 7;
  OptionalTensor workspace;
  std::optional<std::string> schedule;  // "lone", "tiles" or "wgmma". It changes no bit
};

// out [..., H] = the sum over j of weights[..., j] * down(activation(gate(x), up(x))), by the matrices of expert
// ids[..., j]. Each product has linear's bits. The sum is a float32 chain in the order of j, rounded once. An id that
// is no expert's is skipped.
SAMEBITS_API void experts(const Context& context, const Tensor& out, const Tensor& x, const Tensor& ids,
                          const Tensor& weights, const ExpertMatrices& gate, const ExpertMatrices& up,
                          const ExpertMatrices& down, const ExpertsOptions& options = {});

// Enough for up to that many rows. The CPU needs none.
SAMEBITS_API int64_t experts_workspace_bytes(int64_t rows, int64_t top_k, int64_t experts, int64_t hidden,
                                             int64_t inner, DType dtype);

}  // namespace samebits
