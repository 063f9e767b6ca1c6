// MLA's cost model: a fixed latency, plus the busiest block's tiles or the read of the cache, whichever is longer, and
// its folds. The constants of the wgmma kernels are fitted to bench/mla_shapes.py on an H200; the others are rough.
#include <algorithm>
#include <cmath>

#include "ops/attention/plan.h"
#include "ops/mla/plan.h"

namespace samebits {
namespace {

constexpr double kLatencyUs = 9;
// One block's time for a tile of 576 columns, by MlaKernel; what each row adds; and what gathering float8 keys adds.
constexpr double kTileUs[] = {1.7, 0.95, 1.2}, kTileUsPerRow = 0.0145, kFloat8TileUs = 1.9;
// What a run's end costs a block, in registers and through L2.
constexpr double kNarrowRunUsPerRow = 0.01, kWideRunUsPerRow = 0.055;
// What partials cost to write and read back, and what each adds to a row's chain of folds.
constexpr double kPartialBytesPerUs = 1.3e6, kFoldUs = 0.08;
constexpr double kCpuFlopsPerUs = 0.1e6;

}  // namespace

void estimate_mla_cost(const MlaProblem& p, const DeviceFacts& facts, const MlaChoice& choice, AttentionPlan& plan) {
  const AttentionOptions options = as_attention_options(p.options);
  const double batch = p.batch, rows = p.ragged ? p.rows / std::max(batch, 1.0) : p.rows;
  const double keys = p.topk ? p.keys : rows > 0 ? std::min<double>(p.keys, keys_before(options) + rows) : 0;
  const double pairs = p.topk ? rows * keys : visible_pairs(options, rows, p.keys);
  const bool float8 = element_bytes(p.cache_dtype) == 1;
  const double token_bytes = p.cache_dtype != DType::kUInt8 ? p.key_dim * element_bytes(p.cache_dtype)
                             : p.key_dim == p.value_dim     ? kV4TokenBytes
                                                            : kPackedTokenBytes;
  plan.flops = 2 * batch * p.heads * (p.key_dim + p.value_dim) * pairs;
  plan.bytes_moved = batch * ((p.topk ? pairs : keys) * token_bytes +
                              rows * p.heads * (p.key_dim + p.value_dim) * element_bytes(p.dtype));
  const double read_us = reading_us(plan.bytes_moved, facts);
  if (!facts.is_cuda()) {
    plan.estimated_us = kLatencyUs + std::max(read_us, plan.flops / kCpuFlopsPerUs);
    return;
  }
  const MlaRuns runs = choice.launch.runs;
  const int tiles = std::max(static_cast<int>(std::ceil(keys / kKeyTile)), 1);
  const double row_tile = choice.rows.row_tile, run_count = runs.run_of(tiles - 1) + 1;
  const double tile_us =
      (kTileUs[static_cast<int>(choice.launch.kernel)] + kTileUsPerRow * row_tile + (float8 ? kFloat8TileUs : 0)) *
          p.key_dim / 576 +
      (choice.launch.narrow ? kNarrowRunUsPerRow : kWideRunUsPerRow) * row_tile * run_count / tiles;
  const double units = (p.topk ? batch * rows : batch) * std::ceil((p.topk ? 1 : rows) * p.heads / row_tile);
  const double whole_tiles = std::ceil(units / facts.sm_count) * tiles;
  const double cut_tiles = std::max<double>(units * tiles / facts.sm_count, std::min(runs.length_at(tiles - 1), tiles));
  const bool cuts = choice.rows.queue.pool_rows > 0;
  // The runs past a unit's first part are partials.
  const double partials = cuts ? units * run_count * std::max(1 - cut_tiles / tiles, 0.0) : 0;
  plan.estimated_us = kLatencyUs + std::max(read_us, (cuts ? cut_tiles : whole_tiles) * tile_us) +
                      partials * row_tile * 4 * p.value_dim / kPartialBytesPerUs +
                      (partials > 0 ? kFoldUs * run_count : 0);
}

}  // namespace samebits
