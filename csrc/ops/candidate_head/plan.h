// The candidate head's planner, as the op uses it.
#pragma once

#include "ops/candidate_head/params.h"

namespace samebits {

UpFormat up_format(DType up_dtype);

class HeadPlanner {
 public:
  // Throws if the shape or the device is not supported. Both arguments must outlive the planner.
  HeadPlanner(const char* op, const CandidateHeadProblem& problem, const DeviceFacts& facts);

  int rows_per_pass() const { return rows_per_pass_; }
  int64_t min_workspace_bytes() const;
  // The most that a pass takes, for any row count up to the problem's.
  int64_t workspace_bytes(int64_t limit) const;
  // For a pass of `rows` rows: the first rung of the ladder that fits `limit`, or else the last.
  HeadLaunch launch(int rows, int64_t limit) const;
  CandidateHeadPlan describe(int64_t limit) const;

 private:
  // What the ladder changes.
  struct Rung {
    int pilot_tiles, spare, blocks;  // `spare` is a survivor buffer's room past the candidates
  };

  // What sizes a shortlist block.
  struct Pipeline {
    int tile_rows, stages;
    bool projected_stays;
  };

  int last_bucket() const;
  int slab_for(int blocks) const;
  bool up_fits_l2() const;
  bool has_clusters() const;
  int rescore_blocks_per_wave() const;
  ShortlistMemory memory(int bucket, int capacity, const Pipeline& pipeline) const;
  bool fits(int bucket, int capacity, const Pipeline& pipeline) const;
  Pipeline best_pipeline(const HeadLaunch& launch) const;
  Rung first_rung(int bucket) const;
  bool step_down(Rung& rung) const;
  HeadLaunch launch_on(int bucket, const Rung& rung) const;
  void plan_gpu_stages(HeadLaunch& launch) const;
  HeadWorkspace layout(const HeadLaunch& launch) const;

  static constexpr Pipeline kLeastPipeline{kNarrowTile, kMinUpStages, false};

  const CandidateHeadProblem& p_;
  const DeviceFacts& facts_;
  const UpChunk chunk_;
  int vocab_, rank_, candidates_, rows_per_pass_;
};

}  // namespace samebits
