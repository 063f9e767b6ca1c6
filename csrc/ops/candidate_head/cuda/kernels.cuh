// The launchers of the candidate head's kernels.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

inline constexpr const char* kHeadOp = "candidate_head";

inline Grid head_grid(int64_t clusters, int cluster_blocks = 1) {
  Grid grid{clusters * cluster_blocks, kHeadThreads};
  grid.cluster_blocks = cluster_blocks;
  grid.carveout = Carveout::kLargest;
  return grid;
}

void launch_projection(const Backend& backend, const CandidateHeadParams& p);

// With `pilot`, scores only the sampled tiles and writes their maxima. Instantiated in one file for each.
template <class T, bool kWgmma>
void launch_shortlist(const Backend& backend, const CandidateHeadParams& p, bool pilot);

void launch_rescore(const Backend& backend, const CandidateHeadParams& p);

}  // namespace samebits::cuda
