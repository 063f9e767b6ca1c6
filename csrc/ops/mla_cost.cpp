// MLA's cost model: a fixed latency, plus the longer of reading the cache and the busiest block's walk through its
// tiles and folds. The GPU constants are fitted to bench/mla.py on an H100.
#include <algorithm>
#include <cmath>

#include "ops/attention_plan.h"
#include "ops/mla_plan.h"

namespace samebits {
namespace {

constexpr double kLatencyUs = 6;
// One block's time for a tile of 576 columns, by MlaKernel; what widening float8 adds; and a fold, for each row.
constexpr double kTileUs[] = {1.7, 2.6, 1.2}, kFloat8TileUs = 0.6, kFoldUsPerRow = 0.03;
constexpr double kCpuFlopsPerUs = 0.1e6;

}  // namespace

void estimate_mla_cost(const MlaProblem& p, const DeviceFacts& facts, const MlaChoice& choice, AttentionPlan& plan) {
  const AttentionOptions options = as_attention_options(p.options);
  const double batch = p.batch, rows = p.ragged ? p.rows / std::max(batch, 1.0) : p.rows;
  const double keys = p.topk ? p.keys : rows > 0 ? std::min<double>(p.keys, keys_before(options) + rows) : 0;
  const double pairs = p.topk ? rows * keys : visible_pairs(options, rows, p.keys);
  const bool float8 = element_bytes(p.cache_dtype) == 1;
  const double token_bytes =
      p.cache_dtype == DType::kUInt8 ? kPackedTokenBytes : p.key_dim * element_bytes(p.cache_dtype);
  plan.flops = 2 * batch * p.heads * (p.key_dim + p.value_dim) * pairs;
  plan.bytes_moved = batch * ((p.topk ? pairs : keys) * token_bytes +
                              rows * p.heads * (p.key_dim + p.value_dim) * element_bytes(p.dtype));
  const double read_us = reading_us(plan.bytes_moved, facts);
  if (!facts.is_cuda()) {
    plan.estimated_us = kLatencyUs + std::max(read_us, plan.flops / kCpuFlopsPerUs);
    return;
  }
  const double tiles = std::ceil(keys / kKeyTile), runs = std::ceil(tiles / choice.launch.run.value);
  const double chains = std::clamp<double>(runs, 1, choice.launch.max_chains);
  const double tile_us =
      (kTileUs[static_cast<int>(choice.launch.kernel)] + (float8 ? kFloat8TileUs : 0)) * p.key_dim / 576;
  const double unit_us = tiles * tile_us + (chains > 1 ? chains * kFoldUsPerRow * choice.rows.row_tile : 0);
  const double pieces = choice.rows.schedule == AttentionSchedule::kWhole ? 1 : chains;
  const double rounds = std::ceil(choice.rows.units * pieces / facts.sm_count);
  plan.estimated_us = kLatencyUs + std::max(read_us, rounds * unit_us / pieces);
}

}  // namespace samebits
