// The checks on query rows and their sequences, which attention and MLA share.
#pragma once

#include "core/value_check.h"
#include "ops/attention/params.h"
#include "samebits/attention.h"

namespace samebits {

struct QueryTensors {
  const Tensor &out, &q;
  const OptionalTensor &seq_lens, &key_starts, &row_offsets, &sinks, &lse;
};

// Checks what has not been declared yet (all but out, q and row_offsets), and fills in these tensors' views and the
// mask. `p` must hold the dtype, the sequence count and the cache.
void check_query_rows(Call& call, const QueryTensors& tensors, double scale, const AttentionOptions& options,
                      AttentionParams& p);

struct SequenceTensors {
  const OptionalTensor &seq_lens, &key_starts, &row_offsets, &block_table;
};

// Under SAMEBITS_CHECK. Returns `p` with host copies of these tensors, which live as long as `check`.
AttentionParams check_sequence_values(ValueCheck& check, const SequenceTensors& tensors, AttentionParams p);

}  // namespace samebits
