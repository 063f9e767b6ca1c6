// The planner's cost model: a fixed latency, plus the longest of reading the cache, doing the arithmetic, and one
// block's walk through its tiles. The GPU constants are fitted to bench/attention_shapes.py on an H200.
#include <algorithm>

#include "ops/attention/plan.h"

namespace samebits {
namespace {

constexpr double kReachableBandwidth = 0.93;                 // of the memory's nominal rate
constexpr double kLatencyUs = 4.5, kLatencyPerRowUs = 0.07;  // per row of the row tile
// One block's time for a tile: a fixed part, and a part for each column of a head. float8 has to be widened too.
constexpr double kTileUs = 0.5, kColumnUs = 0.0025, kFloat8Slowdown = 1.2;
// The same in the queue kernel: a fixed part, and a part for each column of the keys and of the values.
constexpr double kSoftmaxUs = 0.4, kShortColumnUs = 0.0011, kTallColumnUs = 0.0023, kWidening = 1.3;
// FLOPs per microsecond: of one SM in each kernel, and of a CPU as a whole.
constexpr double kWgmmaRate = 4e6, kMmaRate = 0.9e6, kFmaRate = 0.05e6, kCpuRate = 0.1e6;

// The sum of clamp(x, 0, cap) over x = 1 .. last.
double clamped_sum(double last, double cap) {
  const double rising = std::clamp(last, 0.0, cap);
  return rising * (rising + 1) / 2 + std::max(last - cap, 0.0) * cap;
}

}  // namespace

double visible_pairs(const AttentionOptions& options, double rows, double keys) {
  const auto keys_up_to = [&](double reach) {
    return clamped_sum(keys + reach, keys) - clamped_sum(keys - rows + reach, keys);
  };
  const double after = std::min<double>(keys_after(options), rows),
               before = std::min<double>(keys_before(options), keys);
  return keys_up_to(after) - keys_up_to(-before - 1);
}

double reading_us(double bytes, const DeviceFacts& facts) {
  return 1e6 * bytes / (facts.bytes_per_second * kReachableBandwidth);
}

void set_tile_times(const AttentionProblem& p, const DeviceFacts& facts, WorkQueue& queue) {
  const double slowdown = element_bytes(p.cache_dtype) == 1 ? kWidening : 1;
  const double bytes = kKeyTile * (p.head_dim + value_dim_of(p)) * element_bytes(p.cache_dtype);
  const double columns = p.head_dim + queue.columns / queue.value_halves();  // of one warp group
  queue.streaming_us = reading_us(facts.sm_count * bytes, facts);
  queue.tall_us = slowdown * (kSoftmaxUs + kTallColumnUs * columns);
  queue.short_us = queue.value_halves() > 1 ? queue.tall_us : slowdown * (kSoftmaxUs + kShortColumnUs * columns);
}

void estimate_attention_cost(const AttentionProblem& p, const DeviceFacts& facts, const AttentionLaunch& launch,
                             AttentionPlan& plan) {
  const double batch = p.batch, rows = p.ragged ? p.rows / std::max(batch, 1.0) : p.rows;
  const double keys_read = rows > 0 ? std::min<double>(p.keys, keys_before(p.options) + rows) : 0;
  const double columns = p.head_dim + value_dim_of(p);
  plan.flops = 2 * batch * p.q_heads * columns * visible_pairs(p.options, rows, p.keys);
  plan.bytes_moved =
      batch * columns *
      (keys_read * p.kv_heads * element_bytes(p.cache_dtype) + rows * p.q_heads * element_bytes(p.dtype));
  const double read_us = reading_us(plan.bytes_moved, facts);
  if (!facts.is_cuda()) {
    plan.estimated_us = kLatencyUs + std::max(read_us, plan.flops / kCpuRate);
    return;
  }
  const bool prefill = on_queue_kernel(launch.schedule);
  const double rate = prefill ? kWgmmaRate : p.dtype == DType::kFloat32 ? kFmaRate : kMmaRate;
  const bool cuts = launch.pool.slots > 0 || launch.queue.pool_rows > 0;
  const int tiles = static_cast<int>(keys_read / kKeyTile);
  const double tile_us =
      (kTileUs + kColumnUs * head_bucket(p)) * (p.cache_dtype == DType::kFloat8E4M3 ? kFloat8Slowdown : 1);
  // Each KV head of a unit is cut among its share of the blocks that run at once, but never within a run.
  const int64_t jobs = std::max<int64_t>(launch.units * p.kv_heads, 1);
  const int64_t parts = cuts ? std::max<int64_t>((prefill ? launch.blocks : launch.resident_blocks) / jobs, 1) : 1;
  const int last_run = std::min(launch.runs.length_at(std::max(tiles - 1, 0)), tiles);
  const double walk_us = tile_us * std::max<int64_t>(last_run, tiles / parts);
  plan.estimated_us = kLatencyUs + kLatencyPerRowUs * launch.row_tile +
                      std::max({read_us, plan.flops / (rate * facts.sm_count), walk_us});
}

}  // namespace samebits
