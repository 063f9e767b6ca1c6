// The balanced schedule's first kernel: one block cuts the jobs and queues their items, longest first. A thread owns a
// job. Atomics decide the order among equals, which changes no bit.
//
// A job is cut if it would outlast the others. Its first part is as long as it can be, since that leaves only one
// partial, and its later parts are short, to even out the blocks.
//
// It plans before the previous kernel has ended, and again only if the lengths have changed since.
#include "ops/mla/cuda/items.cuh"
#include "ops/mla/cuda/kernels.cuh"

namespace samebits::cuda {
namespace {

constexpr int kThreads = kMaxBalancedJobs, kClasses = 2 * kWarp;
constexpr int kItemTiles = 1;           // what an item costs besides its tiles
constexpr int kMaxCost = 1 << 19;       // keeps the sums within 32 bits
constexpr float kWorthCutting = 1.08f;  // times its cap, and kLeastGain more tiles
constexpr int kLeastGain = 2;
// A counter of groups and of their members in one word, so that one atomic numbers both.
constexpr int kGroup = 1 << 20;

// Four classes an octave, the longest first.
SAMEBITS_DEVICE int class_of(int tiles) { return greater(kClasses - 1 - ((__float_as_int(tiles) >> 21) - 4 * 127), 0); }

struct Histogram {
  unsigned counts[kClasses];

  // For a whole warp.
  SAMEBITS_DEVICE unsigned before(int size_class) const {
    const unsigned even = counts[2 * lane_id()], both = even + counts[2 * lane_id() + 1];
    const unsigned earlier = __shfl_sync(kFullMask, warp_running_sum(both) - both, size_class / 2);
    return earlier + (size_class % 2 ? counts[size_class - 1] : 0);
  }
  SAMEBITS_DEVICE unsigned total() const {
    return __reduce_add_sync(kFullMask, counts[lane_id()] + counts[kWarp + lane_id()]);
  }
};

// The first parts of a job's units, or all their later ones.
struct Entry {
  int first_item;
  int16_t job, skipped_parts;
};

struct Plan {
  struct Counters {
    Histogram units, work, entries;
    unsigned longest_run, wanted_rows, pool_rows, cuts, folds;
  } counters;
  Entry entries[2 * kMaxBalancedJobs];
  CutSequence cuts[WorkQueue::kMaxCutSequences];
  CutJob jobs[1];  // and the rest
};

// Where a job is cut.
SAMEBITS_DEVICE Cut wish_for_cut(const MlaParams& p, Plan::Counters& counters, const CutJob& job) {
  const MlaRuns runs = p.launch.runs;
  const TileSpan tiles = job.cut.tiles;
  const unsigned units = job.units(p), blocks = p.rows.launch.blocks;
  const int cost = lesser(tiles.size() + kItemTiles, kMaxCost), own = class_of(cost);
  const int last_run = runs.longest_before(tiles.end);
  unsigned among = 0;
  if (units > 0) {
    among = atomicAdd(&counters.units.counts[own], units);
    atomicAdd(&counters.work.counts[own], units * cost);
    atomicMax(&counters.longest_run, lesser(last_run, tiles.size()));
  }
  __syncthreads();

  // Units start in waves. One should last no longer than all the work from the start of its wave.
  const unsigned rank = counters.units.before(own) + among;
  const float all = counters.work.total(), left = all - counters.work.before(own) - 1.0f * among * cost;
  const float share = __fdividef(all, blocks);
  const float cap =
      rank < blocks ? fmaxf(share, counters.longest_run) : __fdividef(left + 1.0f * (rank % blocks) * cost, blocks);
  if (!job.may_be_cut(p) || cost <= kWorthCutting * cap + kLeastGain) return job.cut;
  const int first = cap - kItemTiles - 0.5f * runs.length_at(tiles.begin + cap);  // it is rounded up to a run's end
  const int later = (share * (1.0f / kPartsInShare) + 1) * ceil_div(tiles.size(), cost);
  return Cut::of(runs, tiles, greater(first, 1), later);
}

// Fills in `plan`, and returns the count of its entries and items.
SAMEBITS_DEVICE unsigned make_plan(const MlaParams& p, Plan& plan, CutJob job) {
  Plan::Counters& counters = plan.counters;
  if (threadIdx.x < sizeof counters / 4) reinterpret_cast<unsigned*>(&counters)[threadIdx.x] = 0;
  if (threadIdx.x < WorkQueue::kMaxCutSequences) plan.cuts[threadIdx.x] = {0, 0, 0, 0, 0, 0, INT_MAX, 0};
  __syncthreads();
  job.cut = wish_for_cut(p, counters, job);
  // Sequences whose rows overlap, as only garbage offsets make them, could have more items than there is room for.
  if (counters.units.total() > p.rows.launch.units) return 0;

  const int room = p.rows.launch.queue.pool_rows;
  if (job.pool_rows(p) > room) job.fit_pool(p, job.pool_rows(p));
  if (!job.cut.is_whole()) atomicAdd(&counters.wanted_rows, job.partials(p) * job.rows.count);
  __syncthreads();
  job.fit_pool(p, counters.wanted_rows);
  if (!job.cut.is_whole()) {
    const unsigned place = atomicAdd(&counters.cuts, kGroup + job.folds(p));
    if (place / kGroup < WorkQueue::kMaxCutSequences) {
      job.first_pool_row = atomicAdd(&counters.pool_rows, job.partials(p) * job.rows.count);
      plan.cuts[place / kGroup] = job.for_folding(p, place % kGroup);
      atomicAdd(&counters.folds, job.folds(p));
    } else {
      job.cut = Cut::whole(job.cut.tiles);
    }
  }
  if (threadIdx.x < p.launch.jobs) plan.jobs[threadIdx.x] = job;

  const int units = job.units(p), items[2] = {units, units * (job.cut.parts() - 1)};
  const int classes[2] = {class_of(job.cut.first_end - job.cut.tiles.begin), class_of(job.cut.grain)};
  unsigned places[2] = {};
#pragma unroll
  for (int later = 0; later < 2; ++later) {
    if (items[later] > 0) places[later] = atomicAdd(&counters.entries.counts[classes[later]], kGroup + items[later]);
  }
  __syncthreads();
#pragma unroll
  for (int later = 0; later < 2; ++later) {
    const unsigned place = counters.entries.before(classes[later]) + places[later];
    if (items[later] > 0) {
      plan.entries[place / kGroup] = {static_cast<int>(place % kGroup), static_cast<int16_t>(threadIdx.x),
                                      static_cast<int16_t>(later)};
    }
  }
  __syncthreads();
  return counters.entries.total();
}

SAMEBITS_DEVICE MlaItem item_at(const MlaParams& p, const Plan& plan, int entries, int index) {
  const Entry entry =
      plan.entries[last_start_at_or_before(entries, index, [&](int i) { return plan.entries[i].first_item; })];
  const CutJob& job = plan.jobs[entry.job];
  return job.item(p, index - entry.first_item + entry.skipped_parts * job.units(p));
}

__global__ void __launch_bounds__(kThreads) balanced_plan_kernel(const __grid_constant__ MlaParams p) {
  extern __shared__ __align__(16) char memory[];
  Plan& plan = *reinterpret_cast<Plan*>(memory);
  QueueHead& head = QueueHead::of(p.rows);
  const bool exists = threadIdx.x < p.launch.jobs;
  let_next_kernel_start();
  touch_arguments(p, *reinterpret_cast<uint32_t*>(plan.entries));

  CutJob job = CutJob::read(p, threadIdx.x, exists);
#pragma unroll 1
  for (bool guess = true;; guess = false) {
    const unsigned counts = make_plan(p, plan, job);
    const int items = counts % kGroup;
#pragma unroll 1
    for (int first = 0; first < greater(items, p.rows.launch.blocks); first += blockDim.x) {
      const int index = first + threadIdx.x;
      const MlaItem item = index < items ? item_at(p, plan, counts / kGroup, index) : MlaItem{};
      wait_for_earlier_kernels();
      // Each block's first item is the one with its own number, so those always exist.
      if (index < greater(items, p.rows.launch.blocks)) *MlaItem::queued(p, index) = item;
    }
    if (threadIdx.x < WorkQueue::kMaxCutSequences) head.cuts[threadIdx.x] = plan.cuts[threadIdx.x];
    if (threadIdx.x == 0) {
      head.counts = {items, WorkQueue::kMaxCutSequences, static_cast<int>(plan.counters.folds)};
      head.next_item = p.rows.launch.blocks;
    }
    if (!guess) return;
    const CutJob guessed = job;
    job = CutJob::read(p, threadIdx.x, exists);
    if (!__syncthreads_or(!is_same_job(job.rows, guessed.rows))) return;
  }
}

}  // namespace

void launch_mla_plan(const Backend& backend, const MlaParams& p) {
  static_assert(sizeof(Plan::Counters) / 4 <= 8 * kWarp);
  const int threads =
      lesser(round_up(greater(greater(p.launch.jobs, 2 * p.rows.launch.blocks), 16 * kWarp), kWarp), kThreads);
  const int shared_bytes = sizeof(Plan) + p.launch.jobs * sizeof(CutJob);
  launch_kernel<balanced_plan_kernel>("mla_attention", backend, {1, threads, shared_bytes, Carveout::kLargest}, p);
}

}  // namespace samebits::cuda
