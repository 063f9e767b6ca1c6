#pragma once

#include <string>
#include <vector>

#include "samebits/cache.h"
#include "samebits/context.h"
#include "samebits/device.h"
#include "samebits/tensor.h"

namespace samebits {

// Which keys a row sees, and who works on them.
struct AttentionOptions {
  bool causal = true;
  std::optional<int64_t> window;        // keys seen up to the row's own, which counts
  std::optional<int64_t> window_right;  // keys seen past the row's own; needs causal = false
  // "whole", "split", "balanced", "prefill" or "mixed" in place of the planner's choice. All give the same bits.
  std::optional<std::string> schedule;
};

struct AttentionArgs {
  Tensor out, q;  // [B, Hq, n, D], with the values' head size and with the keys'
  KvCache cache;
  OptionalTensor seq_lens;      // [B]: live keys, the new rows included; absent means the capacity
  OptionalTensor key_starts;    // [B]: the slot of position 0
  OptionalTensor row_offsets;   // [B + 1]: ragged rows, with q as [1, Hq, total rows, D]
  OptionalTensor parents;       // [B, n]: tree drafts
  OptionalTensor sinks;         // [Hq]
  OptionalTensor alibi_slopes;  // float32 [Hq] or [B, Hq]
  OptionalTensor lse;           // output, float32 [B, Hq, n]
  OptionalTensor workspace;     // uint8 [AttentionPlan::workspace_bytes] or longer
  std::optional<double> scale;  // absent means 1 / sqrt(D)
  std::optional<double> softcap;
  AttentionOptions options;
};

SAMEBITS_API void attention(const Context& context, const AttentionArgs& args);

// Joins results over disjoint keys: each of `outs` is [B, H, n, D] and each of `lses` is float32 [B, H, n].
SAMEBITS_API void merge_attention(const Context& context, const Tensor& out, const Tensor& lse,
                                  const std::vector<Tensor>& outs, const std::vector<Tensor>& lses);

struct AttentionProblem {
  int64_t batch = 1;
  int64_t rows = 1;  // per sequence; in all, if ragged
  int64_t q_heads = 1;
  int64_t kv_heads = 1;
  int64_t head_dim = 1;
  int64_t keys = 0;  // per sequence; it affects only the cost figures
  DType dtype = DType::kBFloat16;
  DType cache_dtype = DType::kBFloat16;
  bool ragged = false;
  bool tree = false;
  bool aligned = true;  // every row of q and of the caches starts and ends on a multiple of 16 bytes
  AttentionOptions options;
  std::optional<int64_t> value_dim = {};  // the values' head size; absent means head_dim
};

struct AttentionPlan {
  bool supported = false;
  std::string reason;    // why not
  std::string kernel;    // "mma", "wgmma", "fma" or "cpu"
  std::string schedule;  // "whole", "split", "balanced", "prefill" or "mixed"
  int lanes = 0;         // of MLA, and of attention on the CPU
  int row_tile = 0;      // query rows times group size that share one read of the keys
  int64_t blocks = 0;
  int64_t workspace_bytes = 0;
  int64_t max_workspace_bytes = 0;  // enough for every batch and row count up to the problem's
  double flops = 0;
  double bytes_moved = 0;
  double estimated_us = 0;  // infinite if unsupported
};

// The plan that attention() follows. Launches nothing, and reports an unsupported problem without throwing.
SAMEBITS_API AttentionPlan plan_attention(const AttentionProblem& problem, const DeviceFacts& facts);

}  // namespace samebits
