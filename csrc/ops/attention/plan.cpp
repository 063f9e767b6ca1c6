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

int blocks_per_sm(const DeviceFacts& facts) { return facts.shared_bytes >= 2 * kAttentionSharedBytes + 1024 ? 2 : 1; }

// Partials of one unit. With too few, its first part grows: these last to 2 million keys, and a slot's to 32,768.
constexpr int kUnitPartials = 512, kSlotPartials = 64;
constexpr int kMaxQueuedUnits = 1 << 16;  // their items take over half of the workspace
constexpr int kLeastParts = 16;           // of the split schedule, which is blind to lengths

class Planner {
 public:
  Planner(const AttentionProblem& problem, const DeviceFacts& facts)
      : p_(problem),
        facts_(facts),
        group_(problem.q_heads / problem.kv_heads),
        resident_(facts.sm_count * blocks_per_sm(facts)) {}

  Schedule best_schedule() const {
    const int tile = row_tile();
    const bool few_units = units(tile) <= max_split_units(tile);
    if (few_units && (!has_queue() || folded_rows() <= tile)) return Schedule::kSplit;
    // Where no sequence can have many rows, the decode kernel is the quicker if it widens float8, which it does in
    // registers, or if all its blocks start at once: the queue's plan takes some 5 us, unless an idle SM hides that.
    const bool few_rows = p_.ragged ? p_.rows <= p_.batch : p_.rows * group_ <= tile;
    const bool one_wave = !p_.ragged && units(tile) * p_.kv_heads <= resident_;
    for (const Schedule schedule : {Schedule::kMixed, Schedule::kPrefill}) {
      if (has_queue() && !(few_rows && (is_float8() || one_wave)) && why_not(schedule).empty()) return schedule;
    }
    return why_not(Schedule::kBalanced).empty() && balanced_slots(tile) > 0 ? Schedule::kBalanced : Schedule::kWhole;
  }

  std::string why_not(Schedule schedule) const {
    const int tile = row_tile();
    if (on_queue_kernel(schedule) && !has_queue()) {
      return join_text("schedule ", name_of(schedule),
                       " needs SM90, 16-bit queries, aligned rows and head sizes up to 256");
    }
    if (on_queue_kernel(schedule) && units(kTallRowTile) > kMaxQueuedUnits) {
      return join_text("schedule ", name_of(schedule), " needs at most ", kMaxQueuedUnits, " row tiles");
    }
    if (schedule == Schedule::kMixed && p_.batch > WorkQueue::kMaxSequences) {
      return join_text("schedule mixed needs at most ", WorkQueue::kMaxSequences, " sequences, got ", p_.batch);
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
    const int tile = on_queue_kernel(schedule) ? kTallRowTile : row_tile();
    AttentionLaunch launch;
    launch.schedule = schedule;
    launch.runs = Runs::of(keys_before(p_.options) / kKeyTile + 1);
    launch.lanes = Divisor::of(facts_.is_cuda() ? 0 : kCpuLanes);
    launch.parts = Divisor::of(schedule == Schedule::kSplit ? split_parts(tile) : 1);
    launch.row_tile = tile;
    launch.units = static_cast<int>(units(tile));
    launch.units_per_sequence = Divisor::of(ceil_div<int64_t>(p_.rows * group_, tile));
    launch.ragged_pitch = even_ragged_pitch(p_.rows, p_.batch, group_, tile);
    on_queue_kernel(schedule) ? plan_queue(launch) : plan_blocks(launch);
    return launch;
  }

  // For a given row tile, the need only grows with the batch and the row count.
  int64_t max_workspace_bytes() const {
    int64_t bytes = has_queue() ? std::min(queue_bytes_up_to_here(), kWorkspaceLimit) : 0;
    for (int tile = smallest_tile(); tile <= tile_for(p_.rows * group_); tile *= 2) {
      for (const Schedule schedule : {Schedule::kSplit, Schedule::kBalanced}) {
        const int64_t slots =
            schedule == Schedule::kSplit ? std::min(units(tile), max_split_units(tile)) : balanced_slots(tile);
        const int64_t partials = slots * wanted_depth(schedule, slots) + slots;  // a depth is rounded down
        const PartialPool one = pool(tile, 1, 1);
        const int64_t wanted = slots * one.slot_bytes() + partials * one.partial_floats() * 4;
        bytes = std::max(bytes, std::min(wanted, kWorkspaceLimit));
      }
    }
    return bytes;
  }

 private:
  bool is_float8() const { return p_.cache_dtype == DType::kFloat8E4M3; }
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

  // The decode kernel, and the CPU.

  void plan_blocks(AttentionLaunch& launch) const {
    const Schedule schedule = launch.schedule;
    const int tile = launch.row_tile;
    int64_t blocks = units(tile) * p_.kv_heads * launch.parts, slots = 0;
    // One block can draw an SM's share of the memory's bandwidth, and fewer blocks leave fewer partials. With a float8
    // or float32 cache a block's time is arithmetic, so balancing still aims to fill each SM.
    const bool one_an_sm =
        blocks <= facts_.sm_count && (schedule != Schedule::kBalanced || element_bytes(p_.cache_dtype) == 2);
    const int resident = one_an_sm ? facts_.sm_count : resident_;
    if (schedule == Schedule::kSplit) {
      slots = units(tile);
    } else if (schedule == Schedule::kBalanced) {
      slots = std::min(balanced_slots(tile), resident / (2 * p_.kv_heads));
      // Cut units make at most one wave of blocks, and each of them takes the place of a whole one.
      if (slots > 0) blocks += (resident / p_.kv_heads - 1) * p_.kv_heads;
    }
    launch.blocks = static_cast<int>(blocks);
    launch.resident_blocks = resident;
    const int half_an_sm = static_cast<int>(facts_.shared_bytes - 1024) / 2;  // the system takes 1 KB for each block
    launch.max_shared_bytes = blocks_per_sm(facts_) == 2 ? half_an_sm : static_cast<int>(facts_.shared_bytes);
    // Blocks that should each have an SM ask for more than half of one. Otherwise a kernel that PDL starts early has
    // them packed onto whichever SMs have room, and the crowded ones set its time.
    launch.min_shared_bytes = one_an_sm && !shares_its_sm(schedule, tile) ? half_an_sm + 1024 : 0;
    if (slots == 0) return;
    const int64_t room = (kWorkspaceLimit / slots - sizeof(PoolEntry)) / (4 * pool(tile, 1, 1).partial_floats());
    launch.pool = pool(tile, slots, std::min(wanted_depth(schedule, slots), room));
  }

  int split_parts(int tile) const {
    if (!facts_.is_cuda()) return kCpuLanes;
    const int64_t jobs = std::max<int64_t>(units(tile) * p_.kv_heads, 1);
    return clamp_to_int((jobs * kLeastParts <= facts_.sm_count ? facts_.sm_count : resident_) / jobs, 2, kUnitPartials);
  }

  int64_t wanted_depth(Schedule schedule, int64_t slots) const {
    if (!facts_.is_cuda()) return kCpuLanes;
    if (schedule == Schedule::kSplit) return kUnitPartials;
    return std::max<int64_t>(kSlotPartials, kUnitPartials / std::max<int64_t>(slots, 1));
  }

  PartialPool pool(int tile, int64_t slots, int64_t depth) const {
    const int rows = clamp_to_int(p_.rows * group_, 1, tile);
    return {nullptr, static_cast<int>(slots), static_cast<int>(p_.kv_heads), static_cast<int>(depth),
            rows,    head_bucket(p_)};
  }

  int64_t slots_that_fit(int tile) const { return kWorkspaceLimit / pool(tile, 1, kCpuLanes).slot_bytes(); }

  // Every part of every unit can have a block at once.
  int64_t max_split_units(int tile) const {
    const int64_t jobs = facts_.is_cuda() ? resident_ / kLeastParts : kCpuSplitBelow - 1;
    return std::min(jobs / p_.kv_heads, slots_that_fit(tile));
  }

  // A unit is cut only if it holds two blocks' share of the work.
  int64_t balanced_slots(int tile) const {
    return facts_.is_cuda() ? std::min({units(tile), resident_ / (2 * p_.kv_heads), slots_that_fit(tile)}) : 0;
  }

  // Many rows over a few small tiles gain more from sharing an SM with the kernels around than a crowded SM costs them.
  bool shares_its_sm(Schedule schedule, int tile) const {
    return schedule == Schedule::kSplit && tile >= 32 && head_bucket(p_) == 64 && p_.keys <= 4096;
  }

  // The queue kernel.

  bool has_queue() const {
    constexpr int kHopperSharedBytes = 227 * 1024;  // only SAMEBITS_SHARED_KB gives it less
    const int piece = is_float8() ? 16 : 8;         // elements in 16 bytes: other sizes cannot be aligned
    return device_code(facts_).has_wgmma && facts_.shared_bytes >= kHopperSharedBytes && p_.dtype != DType::kFloat32 &&
           head_bucket(p_) <= 256 && p_.aligned && p_.head_dim % piece == 0 && value_dim_of(p_) % piece == 0;
  }

  int64_t wanted_pool_rows() const { return (p_.ragged ? 1 : p_.batch) * p_.rows * p_.q_heads * kUnitPartials; }

  // With no pool. A tall unit is at most two items: two short units, or two halves of the values.
  WorkQueue bare_queue() const {
    WorkQueue queue;
    queue.columns = queue_value_columns(p_.head_dim, value_dim_of(p_), is_float8());
    const int64_t whole = 2 * std::min<int64_t>(units(kTallRowTile), kMaxQueuedUnits);
    queue.items = static_cast<int>(2 * whole +
                                   std::min<int64_t>(p_.batch, WorkQueue::kMaxCutSequences) * WorkQueue::kItemsPerCut);
    return queue;
  }

  int64_t queue_bytes_up_to_here() const {
    const WorkQueue queue = bare_queue();
    return queue.bytes() + wanted_pool_rows() * 4 * partial_row_floats(queue.columns);
  }

  void plan_queue(AttentionLaunch& launch) const {
    launch.blocks = std::max(facts_.sm_count - 1, 1);  // the next call's plan kernel runs meanwhile
    launch.max_shared_bytes = static_cast<int>(facts_.shared_bytes);
    WorkQueue& queue = launch.queue = bare_queue();
    const int64_t room = (kWorkspaceLimit - queue.bytes()) / (4 * partial_row_floats(queue.columns));
    if (launch.schedule == Schedule::kMixed) queue.pool_rows = static_cast<int>(std::min(wanted_pool_rows(), room));
    set_tile_times(p_, facts_, launch.queue);
  }

  const AttentionProblem& p_;
  const DeviceFacts& facts_;
  const int64_t group_;
  const int resident_;
};

const char* kernel_name(const AttentionProblem& problem, const DeviceFacts& facts, Schedule schedule) {
  if (!facts.is_cuda()) return "cpu";
  if (on_queue_kernel(schedule)) return "wgmma";
  return problem.dtype == DType::kFloat32 ? "fma" : "mma";
}

}  // namespace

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
  plan.schedule = name_of(launch.schedule);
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
  plan.workspace_bytes = launch.workspace_bytes();
  plan.max_workspace_bytes = problem.options.schedule ? kWorkspaceLimit : Planner(problem, facts).max_workspace_bytes();
  estimate_attention_cost(problem, facts, launch, plan);
  return plan;
}

}  // namespace samebits
