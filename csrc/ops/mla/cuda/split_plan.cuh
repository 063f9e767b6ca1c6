// The split schedule: cuts the first 32 jobs into the shortest parts that leave no block a second item. Every warp that
// needs this plan works it out for itself, a thread for each job.
#pragma once

#include "core/cuda/barriers.cuh"
#include "ops/mla/cuda/items.cuh"

namespace samebits::cuda {

struct SplitPlan {
  CutJob job;

  SAMEBITS_DEVICE static CutJob read_job(const MlaParams& p) {
    return CutJob::read(p, lane_id(), lane_id() < p.launch.jobs);
  }

  SAMEBITS_DEVICE SplitPlan(const MlaParams& p, const CutJob& own) : job(own) {
    const MlaRuns runs = p.launch.runs;
    const TileSpan tiles = job.cut.tiles;
    const int blocks = p.rows.launch.blocks;
    const int units = job.units(p), longest = __reduce_max_sync(kFullMask, tiles.size());
    const int longest_run = runs.longest_before(tiles.end);
    const bool may_be_cut = job.may_be_cut(p);
    const float share = __fdividef(warp_sum(1.0f * units * tiles.size()), blocks);
#pragma unroll 1
    for (int length = uniform(round_up<int>(fmaxf(fminf(share, longest), 1), 4));;
         length += round_up(length / 8 + 1, 4)) {
      // A first part that ended within the length of the longest run would leave the last part that much longer.
      if (may_be_cut) job.cut = Cut::of(runs, tiles, (length + longest_run - 1) & -longest_run, length);
      if (length >= longest || __reduce_add_sync(kFullMask, lesser(units, blocks) * job.cut.parts()) <= blocks) break;
    }
    job.fit_pool(p, warp_sum(job.pool_rows(p)));
    const int pool_rows = job.partials(p) * job.rows.count;
    job.first_pool_row = warp_running_sum(pool_rows) - pool_rows;
  }
};

// A block's first item, as it was planned before the previous kernel had ended, and the jobs that it rests on.
struct GuessedPlan {
  MlaUnit jobs[kMaxSplitJobs];
  MlaItem item;
};

}  // namespace samebits::cuda
