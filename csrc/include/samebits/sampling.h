#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

// One entry for each row of logits. NaN is skipped.
struct RowPick {
  Tensor max;     // float32
  Tensor second;  // float32: the largest value strictly below `max`, or -inf
  Tensor first;   // int32: the lowest index of `max`; -1 for a row of NaN
  Tensor last;    // int32: the highest
  Tensor nan;     // bool: the row holds a NaN
};

SAMEBITS_API void select(const Context& context, const RowPick& out, const Tensor& logits);

// One value for the call; or, in its place, a tensor with one for each row: float32, or int32 or int64 for top_k.
template <class T>
struct RowOption {
  T value;
  OptionalTensor per_row = {};
};

// The filters apply in this order.
struct SampleOptions {
  RowOption<double> temperature{1.0};  // 0 is greedy
  RowOption<int64_t> top_k{0};         // 0 keeps every token
  RowOption<double> top_p{1.0};
  RowOption<double> min_p{0.0};
  OptionalTensor token_ids;  // [V] or [..., V]: each column's id. A negative one is skipped
};

// Draws an int32 id from each row of logits [..., V]. `out`, `seeds` and `positions` are [...]. A row with a NaN, with
// no finite logit or with a bad option of its own gives -1.
SAMEBITS_API void sample(const Context& context, const Tensor& out, const Tensor& logits, const Tensor& seeds,
                         const Tensor& positions, const SampleOptions& options = {});

// The float32 log-softmax of each row of logits [..., V] over the temperature, at its ids: [...] or [..., n].
SAMEBITS_API void log_probs(const Context& context, const Tensor& out, const Tensor& logits, const Tensor& ids,
                            const RowOption<double>& temperature = {1.0});

// The ids of the best n logits of each row of logits [..., V], best first, as int32 [..., n]. Of equal logits, the
// lower id is the better. -1 fills the places past V, and a row that has a NaN or no finite logit.
SAMEBITS_API void top_tokens(const Context& context, const Tensor& out, const Tensor& logits);

}  // namespace samebits
