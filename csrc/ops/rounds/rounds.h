// The decoder's private ops, which ops/rounds/params.h explains. Tensors are int32, but for logits and penalties.
#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits::rounds {

struct TextTensors {
  Tensor tokens, lengths, limits;
};

struct PackedTensors {
  Tensor rows, draws, row_settings, block_table, row_offsets, logit_offsets, seq_lens, states, held;
};

SAMEBITS_API void look_up(const Context& context, const Tensor& drafts, const TextTensors& texts,
                          const Tensor& entries);

SAMEBITS_API void pack(const Context& context, const PackedTensors& out, const TextTensors& texts,
                       const Tensor& entries, const Tensor& drafts, const Tensor& leaves, const Tensor& pages,
                       const Tensor& settings, int64_t page_size, int64_t model);

SAMEBITS_API void penalize(const Context& context, const Tensor& out, const Tensor& logits, const TextTensors& texts,
                           const Tensor& draws, const Tensor& penalties, const Tensor& prompt_lengths);

SAMEBITS_API void accept(const Context& context, const Tensor& counts, const Tensor& moves, const TextTensors& texts,
                         const Tensor& entries, const Tensor& picks, const Tensor& draws, const Tensor& logit_offsets);

}  // namespace samebits::rounds
