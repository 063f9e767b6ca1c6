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
// A row's partial is 2 KB. With less room, long contexts with 128 heads could not be spread over the card.
constexpr int64_t kMlaWorkspaceLimit = 128'000'000;
constexpr int kWideFromRows = 512;  // in all, for a 16-bit cache
constexpr int kRowPartials = 256;   // they last to a million keys; past that, a row's first part grows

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
  Planner(const MlaProblem& problem, const DeviceFacts& facts, bool float8)
      : p_(problem),
        facts_(facts),
        kernel_(pick_kernel()),
        narrow_rows_(pick_narrow_rows(float8)),
        tile_(pick_row_tile()),
        units_(units()) {}

  Schedule best_schedule() const {
    if (kernel_ == MlaKernel::kFma || units_ == 0) return Schedule::kWhole;
    if (kernel_ == MlaKernel::kCpu) {
      const bool few = units_ < kCpuSplitBelow && why_not(Schedule::kSplit).empty();
      return cpu_chains() > 1 && few ? Schedule::kSplit : Schedule::kWhole;
    }
    if (p_.topk && *p_.topk <= 2 * kKeyTile) return Schedule::kWhole;
    // Sparse rows are seldom far apart in length, so whole ones will do if they fill the card evenly.
    if (p_.topk && 10 * round_up<int64_t>(units_, facts_.sm_count) <= 11 * units_) return Schedule::kWhole;
    // The split schedule starts sooner, but has one wave of parts: it may leave many blocks idle, which costs the more
    // the longer a run takes.
    const int most_units = facts_.sm_count / (tile_ > kMaxNarrowRows ? 16 : 4);
    if (jobs() <= kMaxSplitJobs && jobs() * ceil_div<int64_t>(job_rows(), tile_) <= most_units) return Schedule::kSplit;
    return why_not(Schedule::kBalanced).empty() ? Schedule::kBalanced : Schedule::kWhole;
  }

  std::string why_not(Schedule schedule) const {
    if (schedule != Schedule::kWhole && kernel_ == MlaKernel::kFma) return "float32 on a GPU needs schedule whole";
    if (schedule == Schedule::kBalanced &&
        (!facts_.is_cuda() || jobs() > kMaxBalancedJobs || units_ > kMaxBalancedMlaUnits)) {
      return join_text("schedule balanced needs a GPU, at most ", kMaxBalancedJobs, p_.topk ? " rows" : " sequences",
                       " and at most ", kMaxBalancedMlaUnits, " row tiles");
    }
    if (schedule == Schedule::kSplit && !facts_.is_cuda() && cpu_pool().bytes() > kWorkspaceLimit) {
      return join_text("schedule split needs more than the workspace limit of ", kWorkspaceLimit, " bytes");
    }
    return {};
  }

  MlaChoice choice() const {
    const Schedule schedule = p_.options.schedule ? *schedule_named(*p_.options.schedule) : best_schedule();
    if (std::string why = why_not(schedule); !why.empty()) return {why, {}, {}};
    MlaChoice c;
    c.rows.schedule = schedule;
    c.rows.row_tile = tile_;
    c.rows.units = static_cast<int>(units_);
    c.rows.units_per_sequence = Divisor::of(ceil_div<int64_t>((p_.topk ? 1 : p_.rows) * p_.heads, tile_));
    c.rows.ragged_pitch = even_ragged_pitch(p_.rows, p_.batch, p_.heads, tile_);
    c.rows.blocks = static_cast<int>(units_);
    c.launch.kernel = kernel_;
    c.launch.runs = runs();
    c.launch.jobs = static_cast<int>(jobs());
    if (has_ring()) plan_ring(c);
    if (kernel_ != MlaKernel::kCpu) return c;
    c.rows.lanes = Divisor::of(kMlaCpuLanes);
    if (schedule == Schedule::kSplit) c.rows.pool = cpu_pool(), c.rows.blocks *= cpu_chains();
    return c;
  }

  // A smaller problem may have another row tile and another schedule.
  int64_t max_workspace_bytes() const {
    if (kernel_ == MlaKernel::kFma) return 0;
    if (kernel_ == MlaKernel::kCpu) return cpu_chains() > 1 || p_.options.schedule ? kWorkspaceLimit : 0;
    MlaChoice most;
    most.rows.queue = queue(kMaxBalancedMlaUnits);
    most.launch.total_rows = facts_.sm_count * kWarpRows * mla_row_warps(kernel_ == MlaKernel::kWgmma);
    return std::min(most.used_bytes() + wanted_pool_rows() * row_bytes(), kMlaWorkspaceLimit);
  }

 private:
  MlaKernel pick_kernel() const {
    if (!facts_.is_cuda()) return MlaKernel::kCpu;
    if (p_.dtype == DType::kFloat32) return MlaKernel::kFma;
    return device_code(facts_).has_wgmma && p_.options.kernel != "mma" ? MlaKernel::kWgmma : MlaKernel::kMma;
  }
  bool has_ring() const { return kernel_ == MlaKernel::kMma || kernel_ == MlaKernel::kWgmma; }

  int bytes_before_ring(int tile) const {
    return mla_fixed_shared_bytes(kernel_ == MlaKernel::kWgmma, narrow_rows_ ? tile : 0) +
           tile * static_cast<int>(p_.key_dim) * 2;
  }
  int ring_panels(int tile) const {
    return clamp_to_int((facts_.shared_bytes - bytes_before_ring(tile)) / kLatentPanelBytes, 0, kMaxRingPanels);
  }
  // A whole tile of keys must fit beside the queries.
  int largest_tile() const {
    int tile = narrow_rows_ ? narrow_rows_ : kWarpRows * mla_row_warps(kernel_ == MlaKernel::kWgmma);
    while (tile > kWarpRows && ring_panels(tile) < panels_per_tile(static_cast<int>(p_.value_dim))) tile -= kWarpRows;
    return tile;
  }

  int64_t queries() const { return (p_.ragged ? std::min<int64_t>(p_.batch, 1) : p_.batch) * p_.rows; }
  int64_t jobs() const { return p_.topk ? queries() : p_.batch; }
  // Ragged rows are counted on the device, so their mean has to do.
  int64_t job_rows() const {
    const int64_t rows = p_.topk ? 1 : p_.ragged ? ceil_div(p_.rows, std::max<int64_t>(p_.batch, 1)) : p_.rows;
    return std::max<int64_t>(rows, 1) * p_.heads;
  }

  // The most rows of a unit in the narrow kernel, or 0 for the wide one. A block is quicker with fewer rows, which
  // counts while SMs are idle. In a full card the wide kernel reads a key half as often, but folds through L2. Float8
  // keys are widened by every unit that reads them, and that takes longer than all else.
  int pick_narrow_rows(bool float8) const {
    const bool fits =
        kernel_ == MlaKernel::kWgmma && p_.value_dim == kMaxContentColumns && facts_.shared_bytes >= 227 * 1024;
    if (!fits) return 0;
    const int64_t rows = job_rows(), sms_for_each = float8 ? 16 : rows <= kMaxNarrowRows ? 4 : 8;
    if (rows <= kWarpRows || jobs() * ceil_div<int64_t>(rows, kWarpRows) <= facts_.sm_count / sms_for_each)
      return kWarpRows;
    const bool narrow =
        rows <= kMaxNarrowRows || (!float8 && (rows <= 2 * kMaxNarrowRows || jobs() * rows < kWideFromRows));
    return narrow ? kMaxNarrowRows : 0;
  }

  // A job's rows are divided evenly among as few units as can be.
  int pick_row_tile() const {
    if (!has_ring()) return kernel_ == MlaKernel::kCpu ? kCpuRowTile : 1;
    const int64_t tiles = ceil_div<int64_t>(job_rows(), largest_tile());
    return static_cast<int>(round_up<int64_t>(ceil_div(job_rows(), tiles), kWarpRows));
  }

  int64_t units() const {
    if (p_.batch == 0 || p_.rows == 0) return 0;
    if (p_.topk) return queries() * ceil_div<int64_t>(p_.heads, tile_);
    return p_.ragged ? first_ragged_unit(p_.rows, p_.batch, p_.heads, tile_)
                     : p_.batch * ceil_div<int64_t>(p_.rows * p_.heads, tile_);
  }

  MlaRuns runs() const {
    if (p_.topk) return MlaRuns::sparse();
    return MlaRuns::dense(keys_before(as_attention_options(p_.options)) / kKeyTile + 1);
  }

  // The tensor-core kernels.

  void plan_ring(MlaChoice& c) const {
    const Schedule schedule = c.rows.schedule;
    const bool cuts = schedule != Schedule::kWhole;
    c.rows.blocks = static_cast<int>(cuts ? facts_.sm_count : std::min<int64_t>(units_, facts_.sm_count));
    c.launch.narrow = narrow_rows_ > 0;
    c.launch.ring_panels = ring_panels(tile_);
    c.launch.shared_bytes = bytes_before_ring(tile_) + c.launch.ring_panels * kLatentPanelBytes;
    c.launch.total_rows = narrow_rows_ ? 0 : c.rows.blocks * tile_;
    c.rows.queue = queue(schedule == Schedule::kBalanced ? units_ : -1);
    const int64_t room = (kMlaWorkspaceLimit - c.used_bytes()) / row_bytes();
    if (cuts) c.rows.queue.pool_rows = clamp_to_int(std::min(wanted_pool_rows(), room), 0, INT32_MAX);
  }

  // With no pool, and with no items if `units` is negative. Rounding adds up to one later part to each unit.
  WorkQueue queue(int64_t units) const {
    WorkQueue queue;
    queue.columns = static_cast<int>(p_.value_dim);
    if (units >= 0) queue.items = static_cast<int>(2 * units + (kPartsInShare + 1) * facts_.sm_count);
    return queue;
  }
  int64_t row_bytes() const { return 4 * partial_row_floats(static_cast<int>(p_.value_dim)); }
  // A sparse row may have as many runs again in the extra cache.
  int64_t wanted_pool_rows() const {
    const int64_t sparse_runs = 2 * ceil_div<int64_t>(p_.topk.value_or(0), kShortMlaRun * kKeyTile);
    return queries() * p_.heads * (p_.topk ? std::min<int64_t>(sparse_runs, kRowPartials) : kRowPartials);
  }

  // The CPU.

  int cpu_chains() const {
    if (!p_.topk) return kMlaCpuLanes;
    return clamp_to_int(ceil_div<int64_t>(*p_.topk, mla_cpu_run(true) * kKeyTile), 1, kMlaCpuLanes);
  }
  PartialPool cpu_pool() const {
    const int rows = clamp_to_int((p_.topk ? 1 : p_.rows) * p_.heads, 1, tile_);
    return {nullptr, static_cast<int>(units_), 1, cpu_chains(), rows, static_cast<int>(p_.value_dim)};
  }

  const MlaProblem& p_;
  const DeviceFacts& facts_;
  const MlaKernel kernel_;
  const int narrow_rows_;
  const int tile_;
  const int64_t units_;
};

}  // namespace

AttentionOptions as_attention_options(const MlaOptions& options) { return {options.causal, options.window, {}, {}}; }

// The kernel may follow the cache's format, but one workspace serves every format.
MlaChoice choose_mla_launch(const MlaProblem& problem, const DeviceFacts& facts) {
  if (std::string why = why_invalid(problem, facts); !why.empty()) return {why, {}, {}};
  const bool float8 = element_bytes(problem.cache_dtype) == 1;
  MlaChoice choice = Planner(problem, facts, float8).choice();
  choice.workspace_bytes = std::max(choice.used_bytes(), Planner(problem, facts, !float8).choice().used_bytes());
  return choice;
}

AttentionPlan plan_mla_attention(const MlaProblem& problem, const DeviceFacts& facts) {
  const MlaChoice choice = choose_mla_launch(problem, facts);
  AttentionPlan plan = plan_of_launch(choice.problem, choice.rows);
  if (!plan.supported) return plan;
  plan.kernel = kKernelNames[static_cast<int>(choice.launch.kernel)];
  plan.workspace_bytes = choice.workspace_bytes;
  plan.max_workspace_bytes = Planner(problem, facts, false).max_workspace_bytes();
  estimate_mla_cost(problem, facts, choice, plan);
  return plan;
}

}  // namespace samebits
