// Deals the work of attention and of MLA to threads. A chain is a lane that holds keys. A task owns one unit of one KV
// head, and a range of its chains. If that is all of them it folds as it goes; otherwise partials pass through the
// workspace. The bits are the same.
//
// A `Job` adds to UnitRows, and is cheap to make. It has:
//   tiles(), chains(), and walk(chain), which names that chain's tiles through done() and advance()
//   a type Reader, made from the job and a RowBlock, whose queries it loads. locate(walk) finds a tile's keys, and
//   attend() runs the tile that was located before the last one, prefetching the last.
#pragma once

#include "core/cpu/parallel.h"
#include "ops/attention/cpu/attention_tile.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// The rows of one unit and one KV head.
struct UnitRows {
  const AttentionParams& p;
  Unit unit;
  int kv_head;

  int query(int row) const { return (unit.first + row) / p.group; }
  RowPlace place(int row) const {
    return {unit.sequence.batch, kv_head * p.group + (unit.first + row) % p.group,
            unit.sequence.first_row + query(row)};
  }

  void finish(int row, const SoftmaxRow& state) const {
    const RowPlace at = place(row);
    with_element(p.dtype, [&](auto element) {
      using T = decltype(element);
      float sink = -INFINITY;
      if (p.sinks) sink = p.float_sinks ? *p.sinks.row<float>(0, at.head, 0) : widen(*p.sinks.row<T>(0, at.head, 0));
      float* lse = p.lse ? p.lse.row<float>(at.batch, at.head, at.row) : nullptr;
      state.finish(p.out.row<T>(at.batch, at.head, at.row), lse, p.cache.v.width, sink, p.cache.v.head_scale(kv_head));
    });
  }
};

inline void clear_unowned_rows(const AttentionParams& p) {
  const UnownedRows unowned(p);
  SoftmaxRow empty;
  empty.clear(p.cache.v.width);
  for (int i = 0; i < unowned.count; ++i) {
    Unit unit{};
    unit.sequence.first_row = unowned.row(i);
    for (int h = 0; h < p.cache.heads * p.group; ++h) UnitRows{p, unit, h / p.group}.finish(h % p.group, empty);
  }
}

// Calls on_partial(chain, row, partial) for each row at the end of each of `chains`.
template <class Job, class OnPartial>
void run_chains(const Job& job, Span chains, OnPartial on_partial) {
  if (chains.size() == 0) return;
  RowBlock block(job.unit.count, job.p.cache.v.width);
  typename Job::Reader reader(job, block);
  reader.locate(job.walk(chains.begin));
  for (int chain = chains.begin; chain < chains.end; ++chain) {
    block.start_chain();
    for (auto walk = job.walk(chain); !walk.done(); reader.attend()) {
      walk.advance();
      reader.locate(walk.done() ? job.walk(lesser(chain + 1, chains.end - 1)) : walk);
    }
    for (int row = 0; row < job.unit.count; ++row) on_partial(chain, row, block.chain(row));
  }
}

template <class Job>
void run_whole(const Job& job) {
  const int width = job.p.cache.v.width;
  SoftmaxRow totals[kCpuRowTile];
  for (int row = 0; row < job.unit.count; ++row) totals[row].clear(width);
  run_chains(job, {0, job.chains()}, [&](int, int row, const Partial& partial) { totals[row].fold(partial, width); });
  for (int row = 0; row < job.unit.count; ++row) job.finish(row, totals[row]);
}

template <class Job>
void store_partials(const Job& job, int slot, Span chains) {
  const PartialPool& pool = job.p.launch.pool;
  run_chains(job, chains, [&](int chain, int row, const Partial& partial) {
    float* stored = pool.partial(slot * pool.depth + chain, job.kv_head, row);
    std::memcpy(stored, partial.values, job.p.cache.v.width * sizeof(float));
    stored[pool.columns] = partial.max;
    stored[pool.columns + 1] = partial.sum;
  });
}

template <class Job>
void fold_partials(const Job& job, int slot, int row) {
  const PartialPool& pool = job.p.launch.pool;
  SoftmaxRow total;
  total.clear(job.p.cache.v.width);
  for (int chain = 0; chain < job.chains(); ++chain) {
    const float* stored = pool.partial(slot * pool.depth + chain, job.kv_head, row);
    total.fold({stored, stored[pool.columns], stored[pool.columns + 1]}, job.p.cache.v.width);
  }
  job.finish(row, total);
}

// `job_at(unit, KV head)` makes a job, and `work_per_key` is for one row. Chains are divided only if the plan has a
// slot for every unit, and only as far as it takes to keep the threads evenly busy at these lengths.
template <class JobAt>
void run_units(const Context& context, const AttentionParams& p, double work_per_key, JobAt job_at) {
  constexpr int kTasksPerThread = 4;
  if (p.row_offsets) clear_unowned_rows(p);
  const int units = p.launch.units, heads = p.cache.heads;
  double work = 0, longest = 0, fold_work = 0;
  int most_chains = 1, most_rows = 0;
  for (int unit = 0; unit < units; ++unit) {
    const auto job = job_at(unit, 0);
    if (job.unit.count == 0) continue;
    const double cost = (job.unit.count + kElementWork) * work_per_key * kKeyTile * greater(job.tiles(), 1);
    work += cost * heads;
    fold_work += kElementWork * heads * job.unit.count * job.chains() * p.cache.v.width;
    longest = greater(longest, cost);
    most_chains = greater(most_chains, job.chains());
    most_rows = greater(most_rows, job.unit.count);
  }
  if (most_rows == 0) return;
  const int threads = threads_for(context, work);
  const bool may_divide = threads > 1 && p.launch.pool.slots >= units;
  const int parts =
      may_divide ? lesser<double>(std::ceil(kTasksPerThread * threads * (longest / work)), most_chains) : 1;

  // Units vary fastest, because those of one sequence read the same keys. The later ones see more, so they go first.
  const auto for_each = [&](int per_job, double total_work, auto body) {
    const int64_t tasks = int64_t{units} * per_job * heads;
    parallel_for(context, tasks, total_work / tasks, [&](int64_t task) {
      const int unit = units - 1 - static_cast<int>(task % units);
      const auto job = job_at(unit, static_cast<int>(task / units / per_job));
      if (job.unit.count > 0) body(job, unit, static_cast<int>(task / units % per_job));
    });
  };
  if (parts == 1) return for_each(1, work, [](const auto& job, int, int) { run_whole(job); });
  for_each(parts, work, [&](const auto& job, int slot, int part) {
    store_partials(job, slot, even_part(job.chains(), 1, part, parts));
  });
  for_each(most_rows, fold_work, [](const auto& job, int slot, int row) {
    if (row < job.unit.count) fold_partials(job, slot, row);
  });
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
