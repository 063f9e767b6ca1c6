// Chooses attention's kernel, schedule and workspace from shapes and device facts. The choice never looks at the
// context length, so one captured graph and one workspace serve every step.
#include "ops/attention/plan.h"

#include <algorithm>
#include <limits>

#include "core/call.h"
#include "ops/attention/geometry.h"

namespace samebits {
namespace {

using Schedule = AttentionSchedule;

constexpr const char* kScheduleNames[] = {"whole", "split", "balanced", "prefill"};  // in the order of the enum

std::string why_invalid_shape(const AttentionProblem& p) {
  if (p.dtype != DType::kFloat16 && p.dtype != DType::kBFloat16 && p.dtype != DType::kFloat32) {
    return join_text("q needs dtype float16 or bfloat16 or float32, got ", p.dtype);
  }
  if (p.cache_dtype != p.dtype && p.cache_dtype != DType::kFloat8E4M3) {
    return join_text("k_cache needs dtype ", p.dtype, " or float8_e4m3fn, got ", p.cache_dtype);
  }
  if (p.head_dim < 1 || p.head_dim > kMaxHeadDim) {
    return join_text("q needs a head size from 1 to ", kMaxHeadDim, ", got ", p.head_dim);
  }
  if (value_dim_of(p) < 1 || value_dim_of(p) > kMaxHeadDim) {
    return join_text("v_cache needs a head size from 1 to ", kMaxHeadDim, ", got ", value_dim_of(p));
  }
  if (p.kv_heads < 1 || p.q_heads < 1 || p.q_heads % p.kv_heads != 0) {
    return join_text("q needs a head count that is a multiple of k_cache's ", p.kv_heads, ", got ", p.q_heads);
  }
  if (p.keys < 0 || p.keys > kMaxPositions) {
    return join_text("k_cache needs from 0 to ", kMaxPositions, " keys a sequence, got ", p.keys);
  }
  const double rows = p.ragged ? static_cast<double>(p.rows) + p.batch : static_cast<double>(p.rows) * p.batch;
  if (p.batch < 0 || p.rows < 0 || std::max<double>(rows, std::max(p.rows, p.batch)) * p.q_heads > kMaxPositions) {
    return join_text("q needs from 0 to ", kMaxPositions, " rows times heads, got a batch of ", p.batch, " with ",
                     p.rows, " rows and ", p.q_heads, " heads");
  }
  return {};
}

std::string why_invalid_options(const AttentionProblem& p) {
  const AttentionOptions& o = p.options;
  if (o.window && *o.window < 1) return join_text("window needs to be 1 or more, got ", *o.window);
  if (o.window_right && *o.window_right < 0)
    return join_text("window_right needs to be 0 or more, got ", *o.window_right);
  if (o.window_right && *o.window_right > 0 && o.causal) return "window_right needs causal=False, got causal=True";
  if (o.lanes && (*o.lanes < 1 || *o.lanes > kMaxLanes)) {
    return join_text("lanes needs to be from 1 to ", kMaxLanes, ", got ", *o.lanes);
  }
  if (o.schedule && !schedule_named(*o.schedule)) {
    return join_text("schedule needs to be whole, split, balanced or prefill, got ", *o.schedule);
  }
  if (p.tree && !o.causal) return "parents needs causal=True, got causal=False";
  if (p.tree && !p.ragged && p.rows > kMaxTreeNodes) {
    return join_text("parents needs at most ", kMaxTreeNodes, " nodes a sequence, got ", p.rows);
  }
  return {};
}

int blocks_per_sm(const DeviceFacts& facts) { return facts.shared_bytes >= 2 * kAttentionSharedBytes + 1024 ? 2 : 1; }

class Planner {
 public:
  Planner(const AttentionProblem& problem, const DeviceFacts& facts)
      : p_(problem),
        facts_(facts),
        group_(problem.q_heads / problem.kv_heads),
        lanes_(static_cast<int>(problem.options.lanes.value_or(kDefaultLanes))),
        resident_(facts.sm_count * blocks_per_sm(facts)) {}

  Schedule best_schedule() const {
    const int tile = row_tile();
    if (lanes_ == 1) return prefill_pays() ? Schedule::kPrefill : Schedule::kWhole;
    if (units(tile) <= max_split_units(tile)) return Schedule::kSplit;
    if (prefill_pays()) return Schedule::kPrefill;
    const bool can_balance = units(tile) <= kMaxBalancedUnits && balanced_slots(tile) > 0;
    return can_balance ? Schedule::kBalanced : Schedule::kWhole;
  }

  std::string why_not(Schedule schedule) const {
    const int tile = row_tile();
    if (schedule == Schedule::kPrefill && !can_prefill()) {
      return "schedule prefill needs SM90, a 16-bit cache, aligned rows, a head size up to 128 and no parents";
    }
    if (schedule == Schedule::kBalanced && (!facts_.is_cuda() || units(tile) > kMaxBalancedUnits)) {
      return join_text("schedule balanced needs a GPU and at most ", kMaxBalancedUnits, " row tiles");
    }
    if (schedule == Schedule::kSplit && units(tile) > slots_that_fit(tile)) {
      return join_text("schedule split needs more than the workspace limit of ", kWorkspaceLimit, " bytes");
    }
    return {};
  }

  AttentionLaunch launch(Schedule schedule) const {
    const int tile = schedule == Schedule::kPrefill ? kPrefillRowTile : row_tile();
    int64_t blocks = units(tile) * p_.kv_heads, slots = 0;
    // One block can draw an SM's share of the memory's bandwidth, and fewer blocks leave fewer partials. With a float8
    // or float32 cache a block's time is arithmetic, so balancing still aims to fill each SM.
    const bool one_an_sm = blocks * (schedule == Schedule::kSplit ? lanes_ : 1) <= facts_.sm_count &&
                           (schedule != Schedule::kBalanced || element_bytes(p_.cache_dtype) == 2);
    const int resident = one_an_sm ? facts_.sm_count : resident_;
    if (schedule == Schedule::kSplit) {
      slots = units(tile);
      blocks *= lanes_;
    } else if (schedule == Schedule::kBalanced) {
      slots = std::min(balanced_slots(tile), resident / (2 * p_.kv_heads));
      // Split units make at most one wave of blocks, and each of them takes the place of a whole one.
      if (slots > 0) blocks += std::min<int64_t>(resident / p_.kv_heads - 1, slots * (lanes_ - 1)) * p_.kv_heads;
    }
    AttentionLaunch launch;
    launch.schedule = schedule;
    launch.lanes = Divisor::of(lanes_);
    launch.row_tile = tile;
    launch.units = static_cast<int>(units(tile));
    launch.units_per_sequence = Divisor::of(ceil_div<int64_t>(p_.rows * group_, tile));
    launch.ragged_pitch = even_ragged_pitch(p_.rows, p_.batch, group_, tile);
    launch.blocks = static_cast<int>(blocks);
    launch.resident_blocks = resident;
    const int half_an_sm =
        static_cast<int>(facts_.shared_bytes - 1024) / 2;  // each block also takes 1 KB for the system
    launch.max_shared_bytes = blocks_per_sm(facts_) == 2 ? half_an_sm : static_cast<int>(facts_.shared_bytes);
    // Blocks that should each have an SM ask for more than half of one. Otherwise a kernel that PDL starts early has
    // them packed onto whichever SMs have room, and the crowded ones set its time.
    launch.min_shared_bytes = one_an_sm && !shares_its_sm(schedule, tile) ? half_an_sm + 1024 : 0;
    launch.pool = pool(tile, slots);
    return launch;
  }

  // For a given row tile, the pool only grows with the batch and the row count.
  int64_t max_workspace_bytes() const {
    int64_t bytes = 0;
    if (lanes_ == 1) return bytes;
    for (int tile = smallest_tile(); tile <= tile_for(p_.rows * group_); tile *= 2) {
      const int64_t slots = std::max(std::min(units(tile), max_split_units(tile)), balanced_slots(tile));
      const bool capped = slots == slots_that_fit(tile);  // then fewer rows a slot may fill the limit more closely
      bytes = std::max(bytes, capped ? kWorkspaceLimit : pool(tile, slots).bytes());
    }
    return bytes;
  }

 private:
  int smallest_tile() const { return facts_.is_cuda() ? 8 : kCpuRowTile; }

  int tile_for(int64_t folded_rows) const {
    const int largest = max_row_tile(head_bucket(p_), p_.dtype == DType::kFloat32);
    int tile = smallest_tile();
    while (tile < folded_rows && tile < largest) tile *= 2;
    return tile;
  }

  // Ragged rows are counted on the device, so their mean has to do.
  int64_t folded_rows() const {
    return (p_.ragged ? ceil_div(p_.rows, std::max<int64_t>(p_.batch, 1)) : p_.rows) * group_;
  }
  int row_tile() const { return tile_for(folded_rows()); }

  int64_t units(int tile) const {
    if (p_.batch == 0 || p_.rows == 0) return 0;
    return p_.ragged ? first_ragged_unit(p_.rows, p_.batch, group_, tile)
                     : p_.batch * ceil_div<int64_t>(p_.rows * group_, tile);
  }

  PartialPool pool(int tile, int64_t slots) const {
    const int rows = clamp_to_int(p_.rows * group_, 1, tile);
    return {nullptr, static_cast<int>(slots), static_cast<int>(p_.kv_heads), lanes_, rows, head_bucket(p_)};
  }

  int64_t slots_that_fit(int tile) const { return kWorkspaceLimit / pool(tile, 1).slot_bytes(); }

  // Every lane of every unit can have a block at once.
  int64_t max_split_units(int tile) const {
    const int64_t at_once = facts_.is_cuda() ? resident_ / (p_.kv_heads * lanes_) : (kCpuSplitBelow - 1) / p_.kv_heads;
    return std::min(at_once, slots_that_fit(tile));
  }

  // A unit is split only if it holds two blocks' share of the work.
  int64_t balanced_slots(int tile) const {
    return std::min({units(tile), resident_ / (2 * p_.kv_heads), slots_that_fit(tile)});
  }

  // Many rows over a few small tiles gain more from sharing an SM with the kernels around than a crowded SM costs them.
  bool shares_its_sm(Schedule schedule, int tile) const {
    return schedule == Schedule::kSplit && tile >= 32 && p_.head_dim <= 64 && p_.keys <= 4 * kKeyTile * lanes_;
  }

  bool can_prefill() const {
    return device_code(facts_).has_wgmma && p_.dtype != DType::kFloat32 && p_.cache_dtype == p_.dtype &&
           head_bucket(p_) <= 128 && p_.aligned && !p_.tree;
  }

  // The prefill kernel never splits a unit, so it needs full tiles and enough of them to occupy the device.
  bool prefill_pays() const {
    return folded_rows() >= kPrefillRowTile && 2 * units(kPrefillRowTile) * p_.kv_heads >= facts_.sm_count &&
           can_prefill();
  }

  const AttentionProblem& p_;
  const DeviceFacts& facts_;
  const int64_t group_;
  const int lanes_, resident_;
};

const char* kernel_name(const AttentionProblem& problem, const DeviceFacts& facts, Schedule schedule) {
  if (!facts.is_cuda()) return "cpu";
  if (schedule == Schedule::kPrefill) return "wgmma";
  return problem.dtype == DType::kFloat32 ? "fma" : "mma";
}

}  // namespace

int keys_before(const AttentionOptions& options) {
  return clamp_to_int(options.window.value_or(kUnlimitedKeys) - 1, 0, kUnlimitedKeys);
}

int keys_after(const AttentionOptions& options) {
  return options.causal ? 0 : clamp_to_int(options.window_right.value_or(kUnlimitedKeys), 0, kUnlimitedKeys);
}

std::optional<Schedule> schedule_named(const std::string& name) {
  const auto found = std::find(std::begin(kScheduleNames), std::end(kScheduleNames), name);
  if (found == std::end(kScheduleNames)) return {};
  return static_cast<Schedule>(found - kScheduleNames);
}

std::string why_invalid_attention(const AttentionProblem& problem, const DeviceFacts& facts) {
  std::string why = why_unsupported(facts);
  if (why.empty()) why = why_invalid_shape(problem);
  return why.empty() ? why_invalid_options(problem) : why;
}

AttentionChoice choose_attention_launch(const AttentionProblem& problem, const DeviceFacts& facts) {
  std::string why = why_invalid_attention(problem, facts);
  if (!why.empty()) return {why, {}};

  const Planner planner(problem, facts);
  if (!problem.options.schedule) return {{}, planner.launch(planner.best_schedule())};
  const Schedule forced = *schedule_named(*problem.options.schedule);
  why = planner.why_not(forced);
  return {why, why.empty() ? planner.launch(forced) : AttentionLaunch{}};
}

AttentionPlan plan_of_launch(const std::string& problem, const AttentionLaunch& launch) {
  AttentionPlan plan;
  plan.supported = problem.empty();
  plan.reason = problem;
  plan.estimated_us = std::numeric_limits<double>::infinity();
  if (!plan.supported) return plan;
  plan.schedule = kScheduleNames[static_cast<int>(launch.schedule)];
  plan.lanes = launch.lanes;
  plan.row_tile = launch.row_tile;
  plan.blocks = launch.blocks;
  return plan;
}

AttentionPlan plan_attention(const AttentionProblem& problem, const DeviceFacts& facts) {
  const auto [why, launch] = choose_attention_launch(problem, facts);
  AttentionPlan plan = plan_of_launch(why, launch);
  if (!plan.supported) return plan;
  plan.kernel = kernel_name(problem, facts, launch.schedule);
  plan.workspace_bytes = launch.pool.bytes();
  plan.max_workspace_bytes = problem.options.schedule ? kWorkspaceLimit : Planner(problem, facts).max_workspace_bytes();
  estimate_attention_cost(problem, facts, launch, plan);
  return plan;
}

}  // namespace samebits
