// MLA's cost model: a fixed latency, plus the busiest block's tiles or the read of the cache, whichever is longer, and
// its folds. The constants of the wgmma kernel are fitted to bench/mla.py on an H100; the others are rough.
#include <algorithm>
#include <cmath>

#include "ops/attention/plan.h"
#include "ops/mla/plan.h"

namespace samebits {
namespace {

constexpr double kLatencyUs = 8.3;
// One block's time for a tile of 576 columns, by MlaKernel; what each row adds; and what gathering float8 keys adds.
constexpr double kTileUs[] = {1.7, 1.3, 1.2}, kTileUsPerRow = 0.0116, kFloat8TileUs = 2.0;
// A fold; and the balanced schedule's handing of a unit's total from block to block, which goes one chain at a time.
constexpr double kFoldUsPerRow = 0.066, kRelayUsPerRow = 0.0875;
// The split schedule only stores each chain, and its second kernel reads them all.
constexpr double kStoreUsPerRow = 0.033, kPartialBytesPerUs = 1.8e6;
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
  const double row_tile = choice.rows.row_tile, folded_rows = chains > 1 ? chains * row_tile : 0;
  const double tile_us =
      (kTileUs[static_cast<int>(choice.launch.kernel)] + kTileUsPerRow * row_tile + (float8 ? kFloat8TileUs : 0)) *
      p.key_dim / 576;
  const double pieces = choice.rows.schedule == AttentionSchedule::kWhole ? 1 : chains;
  const double units_a_block = std::ceil(choice.rows.units * pieces / facts.sm_count) / pieces;
  const double fold_us =
      choice.rows.schedule == AttentionSchedule::kSplit
          ? units_a_block * kStoreUsPerRow + choice.rows.units * 4.0 * p.value_dim / kPartialBytesPerUs
          : units_a_block * kFoldUsPerRow;
  const double block_us = std::max(read_us, units_a_block * tiles * tile_us) + folded_rows * fold_us;
  const bool relays = choice.rows.schedule == AttentionSchedule::kBalanced;
  const double relay_us = relays ? tiles / chains * tile_us + folded_rows * kRelayUsPerRow : 0;
  plan.estimated_us = kLatencyUs + std::max(block_us, relay_us);
}

}  // namespace samebits
