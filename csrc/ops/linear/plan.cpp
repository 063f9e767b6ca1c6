#include "ops/linear/plan.h"

#include <cstdlib>
#include <tuple>

#include "core/call.h"

namespace samebits {
namespace {

constexpr const char* kKernelNames[] = {"resident", "wgmma", "few_rows", "many_rows", "float32", "cpu"};
constexpr int kReservedBytes = 1024;  // of shared memory, which the driver takes for each block
constexpr int kLeastStages = 3;

struct ClusterShape {
  int row_blocks, output_blocks, split;
};
constexpr ClusterShape kClusterShapes[] = {{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {2, 2, 1}, {1, 1, 2},
                                           {1, 2, 2}, {2, 1, 2}, {1, 1, 4}, {1, 2, 4}, {1, 1, 8}};

// `neighbours` is 2 to leave half of each SM to a second block, of this call or of the next.
std::optional<WgmmaTiling> tiling_of(const LinearProblem& problem, const DeviceFacts& facts, int groups, int rows,
                                     ClusterShape shape, int neighbours, int stage_chunks) {
  const Registers registers = registers_for(problem.format, rows);
  if (registers == Registers::kMost && (neighbours > 1 || shape.split > 2)) return {};
  if (stage_chunks > 1 && (rows > kMostRowsInPairs || chunks_per_slice(problem.inputs) == 1)) return {};
  if (shape.split == 2 && rows > kMostRowsInHalves) return {};
  if (shape.split == 2 && problem.inputs <= kMaxSlices / 2 * kInputChunk) return {};  // the second block needs a slice
  if (shape.row_blocks > 1 && problem.rows <= rows) return {};
  if (neighbours > 1 && registers != Registers::kFew && groups > 1) return {};
  if (shape.row_blocks > 1 && problem.format != WeightFormat::kDense) return {};
  WgmmaTiling t{};
  t.groups = groups, t.rows = rows;
  t.row_blocks = shape.row_blocks, t.output_blocks = shape.output_blocks, t.split = shape.split;
  t.row_tiles = ceil_div<int>(problem.rows, rows * t.row_blocks);
  t.output_tiles = ceil_div<int>(problem.outputs, t.outputs() * t.output_blocks);
  const int64_t tiles = int64_t{t.row_tiles} * t.output_tiles;
  if (tiles * t.cluster_blocks() > INT32_MAX / 2) return {};
  t.band_tiles = Divisor::of(int64_t{kBandRowTiles} * t.output_tiles);
  t.last_band_rows = Divisor::of(t.row_tiles % kBandRowTiles);
  t.live_rows = ceil_div<int>(problem.rows, t.row_tiles * t.row_blocks);
  // Waves of equal size end together. With half an SM each, idle blocks see to it that the next call finds one place
  // on every SM, and not two on some.
  const int64_t at_once = clusters_at_once(facts, t.cluster_blocks());
  t.clusters = t.split > 1 ? tiles : ceil_div(tiles, ceil_div(tiles, neighbours * at_once));
  t.idle_clusters = neighbours > 1 && !std::getenv("X_NOPAD") ? greater<int64_t>(at_once - t.clusters, 0) : 0;

  const int room = (facts.shared_bytes + kReservedBytes) / neighbours - kReservedBytes - kWgmmaHeaderBytes;
  const int staging_bytes = t.clusters < tiles ? groups * rows * kChunkBytes : 0;
  const int slots_bytes = t.split == 2 ? kHalvesSlots * rows * t.outputs() * 4 : 0;
  const int sums_bytes = t.split > 2 ? kMaxSlices / t.split * rows * t.sums_pitch() * 4 : 0;
  t.stage_chunks = stage_chunks;
  t.chunk_bytes = round_up(rows * kChunkBytes + groups * group_stage_bytes(problem.format), 1024);
  t.stage_bytes = stage_chunks * t.chunk_bytes;
  t.stages = lesser((room - staging_bytes - slots_bytes) / t.stage_bytes, kMaxWgmmaStages);
  if (t.stages < kLeastStages || sums_bytes > room) return {};
  t.staging = staging_bytes ? t.stages * t.stage_bytes : 0;
  t.shared_bytes = kWgmmaHeaderBytes + room;
  t.late = std::getenv("X_LATE") ? std::atoi(std::getenv("X_LATE")) : 0;
  const int64_t chunk_bytes =
      lesser<int64_t>(t.output_tiles, t.clusters) * t.output_blocks * t.split * groups * block_bytes(problem.format);
  const char* knob = std::getenv("X_PREFETCH");
  t.prefetched_chunks = lesser<int64_t>(((knob ? std::atoi(knob) : 3) << 20) / chunk_bytes, 32);
  return t;
}

template <class Visit, int... kRows>
void for_each_tiling(const LinearProblem& problem, const DeviceFacts& facts, Visit visit,
                     std::integer_sequence<int, kRows...>) {
  for (const ClusterShape shape : kClusterShapes) {
    int64_t row_tiles = 0;
    for (const int rows : {kRows...}) {
      // A taller tile is of use only if fewer of them cover the rows.
      if (const int64_t count = ceil_div<int64_t>(problem.rows, rows * shape.row_blocks);
          std::exchange(row_tiles, count) == count) {
        continue;
      }
      for (int groups = 1; groups <= kMaxGroups; ++groups) {
        for (int neighbours = 1; neighbours <= 2; ++neighbours) {
          for (int stage_chunks = 1; stage_chunks <= 2; ++stage_chunks) {
            if (const auto tiling = tiling_of(problem, facts, groups, rows, shape, neighbours, stage_chunks))
              visit(LinearChoice{LinearKernel::kWgmma, {}, *tiling});
          }
        }
      }
    }
  }
}

// For packed weights.
template <class Visit>
void for_each_few_rows(const LinearProblem& problem, const DeviceFacts& facts, Visit visit) {
  for (int rows = 8; rows <= kMaxFewRowsTile && (rows == 8 || rows / 2 < problem.rows); rows *= 2) {
    for (int fragments = 1; fragments <= kMaxFewRowsFragments; fragments *= 2) {
      for (const int stages : {2, 3, 4, 6, kMaxFewRowsStages}) {
        FewRowsTiling t{fragments, rows, clamp_to_int(problem.rows, 1, rows), stages};
        // Blocks that start early take any free place, so a small grid would crowd some SMs and leave others empty.
        const int64_t blocks = ceil_div<int64_t>(problem.rows, rows) * ceil_div<int64_t>(problem.outputs, t.outputs());
        const int64_t on_each = greater<int64_t>(ceil_div<int64_t>(blocks, facts.sm_count), 1);
        if (!std::getenv("X_NOPAD")) t.least_shared_bytes = (facts.shared_bytes + kReservedBytes) / (on_each + 1);
        if (t.shared_bytes(problem.format) <= facts.shared_bytes) visit(LinearChoice{LinearKernel::kFewRows, t, {}});
      }
    }
  }
}

template <class Visit>
void for_each_choice(const LinearProblem& problem, const DeviceFacts& facts, Visit visit) {
  if (!facts.is_cuda()) return visit(LinearChoice{LinearKernel::kCpu, {}, {}});
  if (problem.dtype == DType::kFloat32) return visit(LinearChoice{LinearKernel::kFloat32, {}, {}});
  if (problem.format == WeightFormat::kDense) {
    visit(
        LinearChoice{LinearKernel::kFewRows, FewRowsTiling::plain(problem.rows, problem.outputs, problem.inputs), {}});
  } else {
    for_each_few_rows(problem, facts, visit);
  }
  visit(LinearChoice{LinearKernel::kManyRows, {}, {}});
  if (!device_code(facts).has_wgmma || !problem.aligned || !problem.rows || !problem.outputs || !problem.inputs) return;
  if (problem.format != WeightFormat::kDense) return for_each_tiling(problem, facts, visit, PackedTileRows());
  if (problem.rows <= kFewRows) visit(LinearChoice{LinearKernel::kResident, {}, {}});
  for_each_tiling(problem, facts, visit, DenseTileRows());
}

// Such as "wgmma 48x128 cluster 1x1x4 stages 5": a tile's rows and outputs; row blocks, output blocks and the split.
std::string name_of(const LinearChoice& choice) {
  const WgmmaTiling& t = choice.tiling;
  const auto text = [](int number) { return std::to_string(number); };
  if (const FewRowsTiling& few = choice.few_rows; choice.kernel == LinearKernel::kFewRows)
    return "few_rows " + text(few.rows) + "x" + text(few.outputs()) + " ring " + text(few.stages);
  if (choice.kernel != LinearKernel::kWgmma) return kKernelNames[static_cast<int>(choice.kernel)];
  return "wgmma " + text(t.rows) + "x" + text(t.outputs()) + "x" + text(t.stage_chunks * kInputChunk) + " cluster " +
         text(t.row_blocks) + "x" + text(t.output_blocks) + "x" + text(t.split) +
         (t.shared_bytes > 128 << 10 ? " whole" : " half");
}

LinearChoice fastest(const LinearProblem& problem, const DeviceFacts& facts) {
  LinearChoice best{};
  std::optional<double> least;
  for_each_choice(problem, facts, [&](const LinearChoice& choice) {
    const double cost = linear_cost_us(problem, facts, choice);
    if (!least || cost < *least) best = choice, least = cost;
  });
  return best;
}

LinearChoice named(const char* op, const LinearProblem& problem, const DeviceFacts& facts, const std::string& name) {
  std::optional<LinearChoice> found;
  for_each_choice(problem, facts, [&](const LinearChoice& choice) {
    if (!found && name_of(choice) == name) found = choice;
  });
  if (found) return *found;
  throw Error(
      join_text(op, ": schedule needs to be one that linear_schedules gives for this call, got \"", name, "\""));
}

void check_problem(const LinearProblem& problem, const DeviceFacts& facts) {
  const auto require = [](bool condition, const auto&... parts) {
    if (!condition) throw Error(join_text("plan_linear: ", parts...));
  };
  require(why_unsupported(facts).empty(), why_unsupported(facts));
  for (const auto& [name, size] :
       {std::pair{"rows", problem.rows}, {"outputs", problem.outputs}, {"inputs", problem.inputs}})
    require(size >= 0 && size <= kMaxLinearExtent, name, " needs to be from 0 to ", kMaxLinearExtent, ", got ", size);
  const bool is_dense = problem.format == WeightFormat::kDense;
  require(problem.dtype == DType::kFloat16 || problem.dtype == DType::kBFloat16 ||
              (is_dense && problem.dtype == DType::kFloat32),
          "dtype needs to be float16 or bfloat16", is_dense ? " or float32" : "", ", got ", problem.dtype);
}

}  // namespace

// Weighing every choice takes several microseconds, and a model repeats a few shapes.
LinearChoice choose_linear(const char* op, const LinearProblem& problem, const DeviceFacts& facts,
                           const std::optional<std::string>& schedule) {
  if (schedule) return named(op, problem, facts, *schedule);
  if (!facts.is_cuda()) return fastest(problem, facts);
  const std::tuple key{&facts,        problem.rows,   problem.outputs, problem.inputs,
                       problem.dtype, problem.format, problem.aligned};
  thread_local std::pair<std::remove_const_t<decltype(key)>, LinearChoice> recent[251];
  auto& entry = recent[(problem.rows + 31 * problem.outputs + 97 * problem.inputs) % std::size(recent)];
  if (entry.first != key) entry = {key, fastest(problem, facts)};
  return entry.second;
}

LinearPlan plan_linear(const LinearProblem& given, const DeviceFacts& facts,
                       const std::optional<std::string>& schedule) {
  check_problem(given, facts);
  LinearProblem problem = given;
  problem.aligned &= problem.inputs * element_bytes(problem.dtype) % 16 == 0;
  const LinearChoice choice = schedule ? named("plan_linear", problem, facts, *schedule) : fastest(problem, facts);
  LinearPlan plan{kKernelNames[static_cast<int>(choice.kernel)], name_of(choice)};
  if (const WgmmaTiling& t = choice.tiling; choice.kernel == LinearKernel::kWgmma) {
    plan.tile_rows = t.rows, plan.tile_outputs = t.outputs(), plan.split = t.split;
    plan.blocks = int64_t{t.clusters} * t.cluster_blocks();
  }
  plan.flops = 2.0 * problem.rows * problem.outputs * problem.inputs;
  plan.bytes_moved = linear_weight_bytes(problem) +
                     1.0 * element_bytes(problem.dtype) * problem.rows * (problem.inputs + problem.outputs);
  plan.estimated_us = linear_cost_us(problem, facts, choice);
  return plan;
}

std::vector<std::string> linear_schedules(const LinearProblem& given, const DeviceFacts& facts) {
  check_problem(given, facts);
  LinearProblem problem = given;
  problem.aligned &= problem.inputs * element_bytes(problem.dtype) % 16 == 0;
  std::vector<std::string> names;
  for_each_choice(problem, facts, [&](const LinearChoice& choice) { names.push_back(name_of(choice)); });
  return names;
}

}  // namespace samebits
