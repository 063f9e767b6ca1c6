// Which items a block runs. Blocks stay for the whole call, so that one item's loads overlap the end of the last. No
// block waits for another.
#pragma once

#include "ops/mla/cuda/split_plan.cuh"

namespace samebits::cuda {

// For one whole warp.
class MlaScheduler {
 public:
  SAMEBITS_DEVICE MlaScheduler(const MlaParams& p, GuessedPlan& guessed) : p_(p), guessed_(guessed) {}

  // Fills in the next item. While the previous kernel ends the memory bus is idle, so the first is a guess, from before
  // the wait.
  SAMEBITS_DEVICE void next(MlaItem& item) {
#pragma unroll 1
    for (;;) {
      const bool guess = index_ < 0;
      if (!guess) {
        wait_for_earlier_kernels();
        let_next_kernel_start();  // only now, so that the fold kernel may read the plan before its own wait
      }
      const bool exists = take(item, guess);
      __syncwarp();
      const bool has_rows = exists && item.unit.count > 0;
      __syncwarp();
      if (lane_id() == 0) item.guess = guess;
      if (!exists && lane_id() == 0) item.unit.count = 0;
      index_ = guess ? blockIdx.x : index_ + gridDim.x;
      // The vote tells the compiler that the warp leaves the loop as one, and so that the loaders never diverge.
      if (__any_sync(kFullMask, has_rows || (!exists && !guess))) return;
      __syncwarp();
    }
  }

 private:
  // Returns false if there are no more items.
  SAMEBITS_DEVICE bool take(MlaItem& item, bool guess) {
    const AttentionSchedule schedule = p_.rows.launch.schedule;
    const int index = guess ? blockIdx.x : index_;
    if (schedule == AttentionSchedule::kBalanced) return guess ? guess_from_jobs(item) : take_queued(item);
    const bool may_be_planned = schedule == AttentionSchedule::kSplit && (index < planned_ || index < gridDim.x);
    if (__any_sync(kFullMask, may_be_planned) && take_planned(item, index, guess)) return true;
    // Whole units, the last first, since a causal sequence's last rows see the most keys.
    const int planned_jobs = schedule == AttentionSchedule::kSplit ? kMaxSplitJobs : 0;
    const int number = p_.rows.launch.units - 1 - (index - planned_);
    if (p_.launch.jobs <= planned_jobs || number < 0) return false;
    MlaUnit unit = read_mla_unit(p_, number);
    if ((p_.sparse ? number / p_.rows.launch.units_per_sequence : unit.sequence.index) < planned_jobs) unit.count = 0;
    if (lane_id() == 0) item = MlaItem::whole(p_, unit);
    return true;
  }

  SAMEBITS_DEVICE bool take_planned(MlaItem& item, int index, bool guess) {
    const CutJob job = SplitPlan::read_job(p_);
    const bool has_guess = kStartsEarly && !guess && index < gridDim.x;
    if (__any_sync(kFullMask, !has_guess || !is_same_job(job.rows, guessed_.jobs[lane_id()]))) {
      guessed_.jobs[lane_id()] = job.rows;
      const CutJob cut = SplitPlan(p_, job).job;
      const int items = cut.units(p_) * cut.cut.parts(), end = warp_running_sum(items);
      planned_ = __shfl_sync(kFullMask, end, kWarp - 1);
      // After a branch here the compiler would take the loaders for divergent, and give them no uniform registers.
      const bool owns = index >= end - items & index < end;
      const MlaItem own = cut.item(p_, owns ? index - (end - items) : 0);
      uint32_t words[sizeof own / 4];
      memcpy(words, &own, sizeof own);
#pragma unroll
      for (int i = 0; i < sizeof own / 4; ++i)
        store_shared_4_if(owns, shared_address(&guessed_.item) + 4 * i, words[i]);
      __syncwarp();
    }
    if (index < planned_ && lane_id() < sizeof item / 4)
      reinterpret_cast<int*>(&item)[lane_id()] = reinterpret_cast<const int*>(&guessed_.item)[lane_id()];
    return __any_sync(kFullMask, index < planned_);
  }

  // A thread copies a word of the item.
  SAMEBITS_DEVICE bool take_queued(MlaItem& item) const {
    QueueHead& head = QueueHead::of(p_.rows);
    int ticket = index_;
    if (index_ >= gridDim.x) {
      const int items = __ldcg(&head.counts.items);
      ticket = uniform(lane_id() == 0 ? atomicAdd(&head.next_item, 1) : 0);
      if (ticket >= items) return false;
    }
    if (lane_id() < sizeof item / 4) {
      reinterpret_cast<int*>(&item)[lane_id()] =
          __ldcg(reinterpret_cast<const int*>(MlaItem::queued(p_, ticket)) + lane_id());
    }
    return true;
  }

  // The queue is not written yet, but some block will soon want the start of each of a job's first runs.
  SAMEBITS_DEVICE bool guess_from_jobs(MlaItem& item) const {
    if (p_.launch.jobs == 0) return false;
    MlaItem job = MlaItem::whole(p_, read_mla_job(p_, blockIdx.x % p_.launch.jobs));
    const MlaRuns runs = p_.launch.runs;
    job.tiles.begin =
        greater(job.tiles.begin, runs.first_tile(runs.run_of(job.tiles.begin) + blockIdx.x / p_.launch.jobs));
    if (lane_id() == 0) item = job;
    return job.tiles.size() > 0;
  }

  const MlaParams& p_;
  GuessedPlan& guessed_;
  int index_ = kStartsEarly ? -1 : static_cast<int>(blockIdx.x);
  int planned_ = 0;  // items of the split schedule's plan
};

}  // namespace samebits::cuda
