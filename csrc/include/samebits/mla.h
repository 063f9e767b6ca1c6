// Multi-head latent attention: every head reads one cache, whose rows are keys, and whose first columns are the values.
#pragma once

#include "samebits/attention.h"

namespace samebits {

// A token is its content (256 or 512 columns, which are also its value), then 0 or 64 rotary columns.
struct LatentCache {
  // [B or pages, capacity or page_size, columns]. With 656 one-byte columns, a token is 512 float8 values, four float32
  // scales and 64 bfloat16 rotary values. With 584, a key is 448 float8 and 64 bfloat16 values, all of them content: a
  // page holds 576 bytes of these for each token, and then 8 for each token's seven e8m0 scales.
  Tensor kv;
  OptionalTensor scale;   // float32, for float8 columns: one element, or one per token. Absent means 1.
  OptionalTensor rotary;  // [B or pages, capacity or page_size, 64], if `kv` holds the content alone
};

// The keys of a sparse call, for each query row.
struct KeyIndices {
  OptionalTensor indices;    // [B, n, topk]: flat slots. One outside the cache is skipped.
  OptionalTensor counts;     // [B] or [B, n]: how many of a row's indices are used
  OptionalTensor positions;  // [B, n, topk]: each slot's position in its sequence, for `causal` and `window`
};

struct MlaOptions {
  bool causal = true;
  std::optional<int64_t> window;  // keys seen up to the row's own, which counts
  // In place of the planner's choices. All give the same bits.
  std::optional<std::string> schedule;  // "whole", "split" or "balanced"
  std::optional<std::string> kernel;    // "mma" or "wgmma"
};

struct MlaArgs {
  Tensor out;  // [B, H, n, value columns]
  Tensor q;    // [B, H, n, D], in out's dtype or in float8
  LatentCache cache;
  double scale = 1;
  OptionalTensor seq_lens, block_table, key_starts, row_offsets, sinks;  // as for attention
  bool lens_include_rows = true;
  OptionalTensor q_scale;  // float32, for float8 queries: one element, [B, n] or [B, H, n]
  KeyIndices keys;
  std::optional<LatentCache> extra_cache;  // its keys join the same softmax
  KeyIndices extra_keys;
  OptionalTensor lse;           // output, float32 [B, H, n]
  bool lse_omits_sink = false;  // the sink still weighs on `out`
  OptionalTensor max_logits;    // output, float32 [B, H, n]: each row's largest score, without the sink
  OptionalTensor workspace;     // uint8 [AttentionPlan::workspace_bytes] or longer
  MlaOptions options;
};

SAMEBITS_API void mla_attention(const Context& context, const MlaArgs& args);

// Stores `content` [B, n, 256 or 512] and `rotary` [B, n, 64] in the cache's format. A row whose place is outside the
// cache is dropped. Scales that belong to a token are worked out and stored; a shared one is read.
SAMEBITS_API void mla_write(const Context& context, const LatentCache& cache, const Tensor& content,
                            const OptionalTensor& rotary, const OptionalTensor& block_table,
                            const KvPlacement& placement);

struct MlaProblem {
  int64_t batch = 1;
  int64_t rows = 1;  // per sequence; in all, if ragged
  int64_t heads = 1;
  int64_t keys = 0;  // per sequence, or per row if sparse; it affects only the cost figures
  int64_t key_dim = 576;
  int64_t value_dim = 512;
  DType dtype = DType::kBFloat16;  // of the output
  DType cache_dtype = DType::kBFloat16;
  bool ragged = false;
  std::optional<int64_t> topk;  // for a sparse call: the width of the wider list of indices
  MlaOptions options;
};

// The plan that mla_attention() follows. Launches nothing, and reports an unsupported problem without throwing.
SAMEBITS_API AttentionPlan plan_mla_attention(const MlaProblem& problem, const DeviceFacts& facts);

}  // namespace samebits
