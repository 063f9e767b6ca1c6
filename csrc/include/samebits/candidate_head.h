#pragma once

#include <vector>

#include "samebits/context.h"
#include "samebits/device.h"
#include "samebits/tensor.h"

namespace samebits {

struct CandidateHeadArgs {
  Tensor ids;           // output, int32 [R, Kc]
  Tensor log_probs;     // output, float32 [R, Kc]
  Tensor hidden;        // [R, H]
  OptionalTensor down;  // [r, H]; absent means no projection, and r = H
  // [V, r] in hidden's dtype; or int8 [V, r]; or int4 as uint8 [V, r / 2], with the even column in the low four bits.
  Tensor up;
  Tensor lm_head;  // [V, H]
  // In hidden's dtype. For int8, [V]. For int4, [V, ceil(r / 64), 2]: each group's scale and offset.
  OptionalTensor up_scale;
  OptionalTensor workspace;  // uint8 [CandidateHeadPlan::min_workspace_bytes] or longer
};

// Shortlists each row's Kc best tokens by hidden @ down^T @ up^T, then ranks those by their exact logits.
SAMEBITS_API void candidate_head(const Context& context, const CandidateHeadArgs& args);

struct CandidateHeadProblem {
  int64_t max_rows = 1;
  int64_t hidden_size = 0;
  int64_t vocab_size = 0;
  std::optional<int64_t> rank;  // absent means no projection
  int64_t candidates = 0;
  DType dtype = DType::kBFloat16;
  DType up_dtype = DType::kBFloat16;  // `dtype`, kInt8, or kUInt8 for int4
  std::optional<int64_t> workspace_limit;
};

// How a pass of up to `rows` rows runs.
struct CandidateHeadBucket {
  int rows = 0;
  int blocks = 0;       // the shortlist's grid
  int slab = 0;         // rows of `up` that a block streams
  int tile_rows = 0;    // how many of them at a time
  int stages = 0;       // of its pipeline
  int capacity = 0;     // survivors that it can hold for a row
  int leaders = 0;      // its best entries, which the merge reads first
  int pilot_tiles = 0;  // 0 means no pilot
  int64_t shared_bytes = 0;
  int cluster_blocks = 1;  // blocks that rescore one row
  int clusters_per_wave = 0;
  int64_t workspace_bytes = 0;
};

struct CandidateHeadPlan {
  int rows_per_pass = 0;
  int tile_columns = 0;       // of `up`, in one stage
  int projection_splits = 0;  // 0 without a projection
  bool dependent_launch = false;
  bool evict_first = false;
  int64_t rescore_shared_bytes = 0;
  int rescore_blocks_per_wave = 0;
  std::vector<CandidateHeadBucket> buckets;
  int64_t workspace_bytes = 0;  // of this plan: the preferred size, or less under a limit
  int64_t preferred_workspace_bytes = 0;
  int64_t min_workspace_bytes = 0;
};

// The plan that candidate_head() follows for up to `max_rows` rows, in a workspace of `workspace_limit` bytes. Launches
// nothing. Throws if the shape or the device is not supported, or if the limit is below the minimum.
SAMEBITS_API CandidateHeadPlan plan_candidate_head(const CandidateHeadProblem& problem, const DeviceFacts& facts);

}  // namespace samebits
