// Chooses MLA's kernel, row tile, schedule and workspace from shapes and device facts. The choice never looks at the
// context length, so one captured graph and one workspace serve every step.
#include "ops/mla/plan.h"

#include <algorithm>

#include "ops/attention/geometry.h"
#include "ops/attention/plan.h"
#include "ops/mla/checks.h"

namespace samebits {
namespace {

using Schedule = AttentionSchedule;

constexpr const char* kKernelNames[] = {"mma", "wgmma", "fma", "cpu"};  // in the order of the enum
// Up to here the split schedule's partials stay in L2. Past it, passing one total from block to block is quicker.
constexpr int64_t kSplitPaysBytes = 36'000'000;
// When every SM streams keys, more than two tiles in flight from each only slow the memory down.
constexpr int kStreamingPanels = 6;

std::string why_invalid(const MlaProblem& p, const DeviceFacts& facts) {
  if (std::string why = why_invalid_latent(p.key_dim, p.value_dim); !why.empty()) return why;
  if (p.heads < 1) return join_text("q needs 1 or more heads, got ", p.heads);
  if (p.cache_dtype != p.dtype && p.cache_dtype != DType::kFloat8E4M3 && p.cache_dtype != DType::kUInt8) {
    return join_text("kv_cache needs dtype ", p.dtype, " or float8_e4m3fn or uint8, got ", p.cache_dtype);
  }
  if (p.keys < 0 || p.keys > kMaxPositions) {
    return join_text("kv_cache needs from 0 to ", kMaxPositions, " keys a sequence, got ", p.keys);
  }
  if (p.topk && (*p.topk < 0 || *p.topk > kMaxPositions)) {
    return join_text("indices needs from 0 to ", kMaxPositions, " entries a row, got ", *p.topk);
  }
  const MlaOptions& o = p.options;
  if (o.schedule && on_queue_kernel(schedule_named(*o.schedule).value_or(Schedule::kPrefill))) {
    return join_text("schedule needs to be whole, split or balanced, got ", *o.schedule);
  }
  if (o.lanes && (*o.lanes < 1 || *o.lanes > kMaxMlaLanes)) {
    return join_text("lanes needs to be from 1 to ", kMaxMlaLanes, ", got ", *o.lanes);
  }
  if (o.kernel && *o.kernel != "mma" && *o.kernel != "wgmma") {
    return join_text("kernel needs to be mma or wgmma, got ", *o.kernel);
  }
  if (o.kernel && (!facts.is_cuda() || p.dtype == DType::kFloat32)) {
    return join_text("kernel ", *o.kernel, " needs a GPU and a 16-bit result");
  }
  if (o.kernel == "wgmma" && !device_code(facts).has_wgmma) return "kernel wgmma needs SM90, and a build for it";
  return why_invalid_attention(
      {p.batch, p.rows, p.heads, 1, p.value_dim, 0, p.dtype, p.dtype, p.ragged, false, true, as_attention_options(o)},
      facts);
}

class Planner {
 public:
  Planner(const MlaProblem& problem, const DeviceFacts& facts)
      : p_(problem),
        facts_(facts),
        kernel_(pick_kernel()),
        lanes_(static_cast<int>(problem.options.lanes.value_or(kDefaultMlaLanes))),
        run_(problem.topk ? kSparseRun : kDenseRun),
        chains_(problem.topk ? clamp_to_int(ceil_div<int64_t>(*problem.topk, run_ * kKeyTile), 1, lanes_) : lanes_),
        tile_(pick_row_tile()),
        units_(units(tile_)) {}

  Schedule best_schedule() const {
    if (kernel_ == MlaKernel::kFma) return Schedule::kWhole;
    const bool few = kernel_ == MlaKernel::kCpu ? units_ < kCpuSplitBelow && split_bytes() <= kWorkspaceLimit
                                                : 2 * units_ <= facts_.sm_count && split_bytes() <= kSplitPaysBytes;
    if (chains_ > 1 && few) return Schedule::kSplit;
    const bool can_gain = chains_ > 1 || units_ > facts_.sm_count;
    return can_gain && why_not(Schedule::kBalanced).empty() ? Schedule::kBalanced : Schedule::kWhole;
  }

  std::string why_not(Schedule schedule) const {
    if (schedule != Schedule::kWhole && kernel_ == MlaKernel::kFma) return "float32 on a GPU needs schedule whole";
    if (schedule == Schedule::kBalanced && (!facts_.is_cuda() || units_ > kMaxBalancedUnits)) {
      return join_text("schedule balanced needs a GPU and at most ", kMaxBalancedUnits, " row tiles");
    }
    if (schedule == Schedule::kSplit && split_bytes() > kWorkspaceLimit) {
      return join_text("schedule split needs more than the workspace limit of ", kWorkspaceLimit, " bytes");
    }
    return {};
  }

  MlaChoice choice(Schedule schedule) const {
    MlaChoice c;
    c.rows.schedule = schedule;
    c.rows.lanes = Divisor::of(lanes_);
    c.rows.row_tile = tile_;
    c.rows.units = static_cast<int>(units_);
    c.rows.units_per_sequence = Divisor::of(ceil_div<int64_t>((p_.topk ? 1 : p_.rows) * p_.heads, tile_));
    c.rows.ragged_pitch = even_ragged_pitch(p_.rows, p_.batch, p_.heads, tile_);
    c.launch.kernel = kernel_;
    c.launch.run = Divisor::of(run_);
    c.launch.max_chains = chains_;
    const int64_t items = units_ * (schedule == Schedule::kWhole ? 1 : chains_);
    if (!has_ring()) {
      c.rows.blocks = static_cast<int>(items);
      if (schedule == Schedule::kSplit) c.rows.pool = cpu_pool();
      return c;
    }
    c.rows.blocks = static_cast<int>(std::min<int64_t>(items, facts_.sm_count));
    c.launch.ring_panels =
        std::min(ring_panels(tile_), schedule == Schedule::kSplit ? kMaxRingPanels : kStreamingPanels);
    c.launch.shared_bytes = bytes_before_ring(tile_) + c.launch.ring_panels * kLatentPanelBytes;
    c.launch.workspace = workspace(schedule, c.rows.blocks);
    return c;
  }

  // A smaller problem may have a smaller row tile and another schedule, so this bounds each schedule's need.
  int64_t max_workspace_bytes() const {
    if (kernel_ == MlaKernel::kFma) return 0;
    if (p_.options.schedule || !has_ring()) return chains_ > 1 || p_.options.schedule ? kWorkspaceLimit : 0;
    // Rounding up to whole row tiles adds less than a tile for each sequence, or for each row of a sparse call.
    const double queries = 1.0 * (p_.ragged ? 1 : p_.batch) * p_.rows;
    const double rows = queries * p_.heads + (p_.topk ? queries : p_.batch) * largest_tile();
    const double row_bytes = 4.0 * MlaWorkspace::warp_floats(static_cast<int>(p_.value_dim)) / kWarpRows;
    const double most = std::max<double>(kSplitPaysBytes, 2 * facts_.sm_count * largest_tile() * row_bytes);
    return sizeof(MlaQueue) + static_cast<int64_t>(chains_ > 1 ? std::min(rows * chains_ * row_bytes, most) : 0);
  }

 private:
  MlaKernel pick_kernel() const {
    if (!facts_.is_cuda()) return MlaKernel::kCpu;
    if (p_.dtype == DType::kFloat32) return MlaKernel::kFma;
    return device_code(facts_).has_wgmma && p_.options.kernel != "mma" ? MlaKernel::kWgmma : MlaKernel::kMma;
  }
  bool has_ring() const { return kernel_ == MlaKernel::kMma || kernel_ == MlaKernel::kWgmma; }

  int bytes_before_ring(int tile) const {
    return mla_fixed_shared_bytes(kernel_ == MlaKernel::kWgmma) + tile * static_cast<int>(p_.key_dim) * 2;
  }
  int ring_panels(int tile) const {
    return clamp_to_int((facts_.shared_bytes - bytes_before_ring(tile)) / kLatentPanelBytes, 0, kMaxRingPanels);
  }
  // A whole tile of keys must fit beside the queries.
  int largest_tile() const {
    int tile = kWarpRows * mla_row_warps(kernel_ == MlaKernel::kWgmma);
    while (tile > kWarpRows && ring_panels(tile) < panels_per_tile(static_cast<int>(p_.value_dim))) tile -= kWarpRows;
    return tile;
  }

  // A tile takes a block as long with few rows as with many, and each further block reads the keys again. So
  // fewer rows pay only while half the SMs would stand idle.
  int pick_row_tile() const {
    if (!has_ring()) return kernel_ == MlaKernel::kCpu ? kCpuRowTile : 1;
    const int64_t rows = p_.topk ? 1 : p_.ragged ? ceil_div(p_.rows, std::max<int64_t>(p_.batch, 1)) : p_.rows;
    const int64_t folded = std::max<int64_t>(rows, 1) * p_.heads, tiles = ceil_div<int64_t>(folded, largest_tile());
    int tile = static_cast<int>(round_up<int64_t>(ceil_div(folded, tiles), kWarpRows));
    while (tile > kWarpRows && units(tile / 2 / kWarpRows * kWarpRows) * chains_ <= facts_.sm_count / 2) {
      tile = tile / 2 / kWarpRows * kWarpRows;
    }
    return tile;
  }

  int64_t units(int tile) const {
    if (p_.batch == 0 || p_.rows == 0) return 0;
    if (p_.topk) return (p_.ragged ? 1 : p_.batch) * p_.rows * ceil_div<int64_t>(p_.heads, tile);
    return p_.ragged ? first_ragged_unit(p_.rows, p_.batch, p_.heads, tile)
                     : p_.batch * ceil_div<int64_t>(p_.rows * p_.heads, tile);
  }

  PartialPool cpu_pool() const {
    const int rows = clamp_to_int((p_.topk ? 1 : p_.rows) * p_.heads, 1, tile_);
    return {nullptr, static_cast<int>(units_), 1, chains_, rows, static_cast<int>(p_.value_dim)};
  }

  MlaWorkspace workspace(Schedule schedule, int blocks) const {
    MlaWorkspace w;
    w.row_warps = tile_ / kWarpRows;
    w.columns = static_cast<int>(p_.value_dim);
    if (schedule == Schedule::kBalanced && blocks > 0) w.queue_bytes = sizeof(MlaQueue);
    if (chains_ == 1) return w;
    if (schedule == Schedule::kSplit) {
      w.unit_states = static_cast<int>(units_ * chains_);
      return w;
    }
    // A block needs a total of its own only if it takes a whole unit, and then the unit's will do if each has one.
    const int slots = static_cast<int>(std::min<int64_t>({units_, facts_.sm_count, MlaQueue::kMaxSlots}));
    w.unit_states = schedule == Schedule::kBalanced ? slots : 0;
    w.block_states = w.unit_states < units_ ? blocks : 0;
    return w;
  }

  int64_t split_bytes() const {
    if (!has_ring()) return cpu_pool().bytes();
    return units_ * chains_ * (tile_ / kWarpRows) * MlaWorkspace::warp_floats(static_cast<int>(p_.value_dim)) * 4;
  }

  const MlaProblem& p_;
  const DeviceFacts& facts_;
  const MlaKernel kernel_;
  const int lanes_, run_, chains_, tile_;
  const int64_t units_;
};

}  // namespace

AttentionOptions as_attention_options(const MlaOptions& options) { return {options.causal, options.window, {}, {}}; }

MlaChoice choose_mla_launch(const MlaProblem& problem, const DeviceFacts& facts) {
  if (std::string why = why_invalid(problem, facts); !why.empty()) return {why, {}, {}};
  const Planner planner(problem, facts);
  if (!problem.options.schedule) return planner.choice(planner.best_schedule());
  const Schedule forced = *schedule_named(*problem.options.schedule);
  const std::string why = planner.why_not(forced);
  return why.empty() ? planner.choice(forced) : MlaChoice{why, {}, {}};
}

AttentionPlan plan_mla_attention(const MlaProblem& problem, const DeviceFacts& facts) {
  const MlaChoice choice = choose_mla_launch(problem, facts);
  AttentionPlan plan = plan_of_launch(choice.problem, choice.rows);
  if (!plan.supported) return plan;
  plan.kernel = kKernelNames[static_cast<int>(choice.launch.kernel)];
  plan.workspace_bytes = choice.workspace_bytes();
  plan.max_workspace_bytes = Planner(problem, facts).max_workspace_bytes();
  estimate_mla_cost(problem, facts, choice, plan);
  return plan;
}

}  // namespace samebits
