// The decoder's private ops, which ops/rounds/params.h explains. Tensors are int32, but for the seeds and `is_end`.
#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits::rounds {

struct TextTensors {
  Tensor tokens, lengths, limits;
};

SAMEBITS_API void look_up(const Context& context, const Tensor& drafts, const TextTensors& texts);

// `rows` is [4, rows]: tokens, positions, cache slots, and the positions of the tokens to be drawn.
SAMEBITS_API void pack(const Context& context, const Tensor& rows, const Tensor& row_seeds, const Tensor& row_offsets,
                       const Tensor& seq_lens, const TextTensors& texts, const Tensor& drafts, const Tensor& seeds);

SAMEBITS_API void accept(const Context& context, const Tensor& counts, const TextTensors& texts, const Tensor& tokens,
                         const Tensor& picks, const Tensor& row_offsets, const Tensor& is_end);

}  // namespace samebits::rounds
