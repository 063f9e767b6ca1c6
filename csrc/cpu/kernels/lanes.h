// Deals the lanes of attention and of MLA to threads. A task owns one unit of one KV head, and a range of its lanes. If
// that is all of them it folds as it goes; otherwise partials pass through the workspace. The bits are the same.
//
// A `Job` is a unit of one head, and is cheap to make. It has:
//   rows(), value_dim(), and tiles(): a LaneTiles
//   finish(row, SoftmaxRow)
//   a type Reader, made from the job and a RowBlock, whose queries it loads. locate(tile) finds a tile's keys, and
//   attend() runs the tile that was located before the last one, prefetching the last.
#pragma once

#include "cpu/kernels/attention_tile.h"
#include "cpu/parallel.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

template <class Tiles>
SAMEBITS_INLINE int next_lane_with_keys(const Tiles& tiles, int lane, int end) {
  while (lane < end && tiles.first_of(lane) >= tiles.end) ++lane;
  return lane;
}

// Calls on_chain(lane, block) at the end of each of `lanes` that has keys.
template <class Job, class OnChain>
void run_lanes(const Job& job, Span lanes, OnChain on_chain) {
  const auto tiles = job.tiles();
  int lane = next_lane_with_keys(tiles, lanes.begin, lanes.end);
  if (lane == lanes.end) return;
  RowBlock block(job.rows(), job.value_dim());
  typename Job::Reader reader(job, block);
  reader.locate(tiles.first_of(lane));
  for (int next_lane; lane < lanes.end; lane = next_lane) {
    next_lane = next_lane_with_keys(tiles, lane + 1, lanes.end);
    block.start_chain();
    for (int tile = tiles.first_of(lane); tile < tiles.end; tile = tiles.after(tile)) {
      const int next = tiles.after(tile);
      reader.locate(next < tiles.end ? next : next_lane < lanes.end ? tiles.first_of(next_lane) : tile);
      reader.attend();
    }
    on_chain(lane, block);
  }
}

template <class Job>
class LaneSchedule {
 public:
  LaneSchedule(const PartialPool& pool, int lanes, int unit, int head, const Job& job)
      : pool_(pool), job_(job), lanes_(lanes), unit_(unit), head_(head), width_(job.value_dim()) {}

  void run_whole() const {
    SoftmaxRow totals[kCpuRowTile];
    for (int r = 0; r < job_.rows(); ++r) totals[r].clear(width_);
    run(Span{0, lanes_}, totals);
    for (int r = 0; r < job_.rows(); ++r) job_.finish(r, totals[r]);
  }

  // Folds into `totals`, or without them stores partials.
  void run(Span lanes, SoftmaxRow* totals = nullptr) const {
    run_lanes(job_, lanes, [&](int lane, const RowBlock& block) {
      for (int r = 0; r < job_.rows(); ++r)
        totals ? totals[r].fold(block.chain(r), width_) : store(lane, r, block.chain(r));
    });
  }

  void fold_partials(int row) const {
    const auto tiles = job_.tiles();
    SoftmaxRow total;
    total.clear(width_);
    for (int lane = 0; (lane = next_lane_with_keys(tiles, lane, lanes_)) < lanes_; ++lane) {
      const float* partial = pool_.partial(unit_, head_, lane, row);
      total.fold({partial, partial[pool_.columns], partial[pool_.columns + 1]}, width_);
    }
    job_.finish(row, total);
  }

 private:
  void store(int lane, int row, const Partial& chain) const {
    float* partial = pool_.partial(unit_, head_, lane, row);
    std::memcpy(partial, chain.values, width_ * sizeof(float));
    partial[pool_.columns] = chain.max;
    partial[pool_.columns + 1] = chain.sum;
  }

  const PartialPool& pool_;
  const Job job_;
  const int lanes_, unit_, head_, width_;
};

// `job_at(unit, head)` makes a job. `work_per_key` is for one row. Lanes are divided only if the pool has a slot for
// every unit, and only as far as it takes to keep the threads evenly busy.
template <class JobAt>
void run_units(const Context& context, const PartialPool& pool, int units, int heads, int lanes, double work_per_key,
               JobAt job_at) {
  constexpr int kTasksPerThread = 4;
  double work = 0, longest = 0;
  int used_lanes = 0, most_rows = 0;
  for (int unit = 0; unit < units; ++unit) {
    const auto job = job_at(unit, 0);
    if (job.rows() == 0) continue;
    const auto tiles = job.tiles();
    const double cost = (job.rows() + kElementWork) * work_per_key * kKeyTile * greater(tiles.end - tiles.begin, 1);
    work += cost * heads;
    longest = greater(longest, cost);
    used_lanes = greater(used_lanes, tiles.lanes_used());
    most_rows = greater(most_rows, job.rows());
  }
  if (most_rows == 0) return;
  const int threads = threads_for(context, work);
  const double wanted = threads > 1 && pool.slots >= units ? std::ceil(longest * kTasksPerThread * threads / work) : 1;
  const int parts = clamp_to_int(static_cast<int64_t>(wanted), 1, greater(used_lanes, 1));

  // Units vary fastest, because those of one sequence read the same keys. The later ones see more, so they go first.
  const auto for_each = [&](int per_job, double total_work, auto body) {
    const int64_t tasks = int64_t{units} * per_job * heads;
    parallel_for(context, tasks, total_work / tasks, [&](int64_t task) {
      const int unit = units - 1 - static_cast<int>(task % units), head = static_cast<int>(task / units / per_job);
      const auto job = job_at(unit, head);
      if (job.rows() > 0) body(LaneSchedule(pool, lanes, unit, head, job), job.rows(), task / units % per_job);
    });
  };
  for_each(parts, work, [&](const auto& schedule, int, int64_t part) {
    parts == 1 ? schedule.run_whole() : schedule.run(even_part(used_lanes, 1, part, parts));
  });
  if (parts == 1) return;
  for_each(most_rows, kElementWork * units * heads * most_rows * used_lanes * pool.columns,
           [&](const auto& schedule, int rows, int64_t row) {
             if (row < rows) schedule.fold_partials(static_cast<int>(row));
           });
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
