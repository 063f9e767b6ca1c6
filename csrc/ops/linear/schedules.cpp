#include "ops/linear/schedules.h"

#include <optional>

#include "core/call.h"

namespace samebits {
namespace {

constexpr int kLeastStages = 3, kFullWaves = 4;
constexpr int kPrefetchedBytes = 3 << 20;  // about what memory delivers between two kernels

struct ClusterShape {
  int row_blocks, output_blocks, split;
};
constexpr ClusterShape kClusterShapes[] = {{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {2, 2, 1}, {1, 4, 1}, {4, 1, 1},
                                           {2, 4, 1}, {4, 2, 1}, {1, 1, 2}, {1, 2, 2}, {2, 1, 2}, {2, 2, 2},
                                           {1, 4, 2}, {1, 1, 4}, {1, 2, 4}, {1, 1, 8}};

struct BlockShape {
  int groups, rows, stage_chunks;
  int neighbours;  // 2 leaves half of each SM to a second block, of this call or of the next
};

bool kernel_can_run(const LinearProblem& problem, BlockShape block, ClusterShape cluster) {
  const Registers registers = registers_for(problem.format, block.rows);
  if (registers == Registers::kMost && (block.neighbours > 1 || cluster.split > 2)) return false;
  if (registers == Registers::kSome && block.neighbours > 1 && block.groups > 1) return false;
  if (block.stage_chunks > 1 && (block.rows > kMostRowsInPairs || chunks_per_slice(problem.inputs) == 1)) return false;
  const bool second_half_has_a_slice = problem.inputs > kMaxSlices / 2 * kInputChunk;
  if (cluster.split == 2 && (block.rows > kMostRowsInHalves || !second_half_has_a_slice)) return false;
  return cluster.row_blocks == 1 ||
         (2 * problem.rows > cluster.row_blocks * block.rows && problem.format == WeightFormat::kDense);
}

std::optional<WgmmaTiling> tiling_of(const LinearProblem& problem, const DeviceFacts& facts, BlockShape block,
                                     ClusterShape cluster) {
  if (!kernel_can_run(problem, block, cluster)) return {};
  WgmmaTiling t{};
  t.groups = block.groups, t.rows = block.rows, t.stage_chunks = block.stage_chunks, t.neighbours = block.neighbours;
  t.row_blocks = cluster.row_blocks, t.output_blocks = cluster.output_blocks, t.split = cluster.split;
  t.row_tiles = ceil_div<int>(problem.rows, t.rows * t.row_blocks);
  t.output_tiles = ceil_div<int>(problem.outputs, t.outputs() * t.output_blocks);
  // Splits and small tiles help to fill the card. On one that is full they are not worth weighing.
  const int64_t blocks = int64_t{t.row_tiles} * t.output_tiles * t.cluster_blocks();
  const bool is_small = t.groups * t.rows < lesser<int64_t>(problem.rows, 160);
  if (((t.split > 1 || is_small) && blocks > kFullWaves * facts.sm_count) || blocks > INT32_MAX / 2) return {};
  t.live_rows = ceil_div<int>(problem.rows, t.row_tiles * t.row_blocks);

  // Waves of equal size end together. With half an SM each, idle blocks see to it that the next call finds one place
  // on every SM, and not two on some.
  const int tiles = t.row_tiles * t.output_tiles, at_once = clusters_at_once(facts, t.cluster_blocks());
  t.clusters = t.split > 1 ? tiles : ceil_div(tiles, ceil_div(tiles, t.neighbours * at_once));
  t.idle_clusters = t.neighbours > 1 ? greater(at_once - t.clusters, 0) : 0;

  const int room = (facts.shared_bytes + kReservedBytes) / t.neighbours - kReservedBytes - kWgmmaHeaderBytes;
  const int staging_bytes = t.clusters < tiles ? t.groups * t.rows * kChunkBytes : 0;
  const int slots_bytes = t.split == 2 ? kHalvesSlots * t.rows * t.outputs() * 4 : 0;
  const int sums_bytes = t.split > 2 ? kMaxSlices / t.split * t.rows * t.sums_pitch() * 4 : 0;
  t.chunk_bytes = round_up(t.rows * kChunkBytes + t.groups * group_stage_bytes(problem.format), 1024);
  t.stage_bytes = t.stage_chunks * t.chunk_bytes;
  t.stages = lesser((room - staging_bytes - slots_bytes) / t.stage_bytes, kMaxWgmmaStages);
  if (t.stages < kLeastStages || sums_bytes > room) return {};
  t.staging = staging_bytes ? t.stages * t.stage_bytes : 0;
  t.shared_bytes = kWgmmaHeaderBytes + room;

  t.band_tiles = Divisor::of(kBandRowTiles * t.output_tiles);
  t.last_band_rows = Divisor::of(t.row_tiles % kBandRowTiles);
  const int64_t first_groups = int64_t{lesser(t.output_tiles, t.clusters)} * t.output_blocks * t.split * t.groups;
  t.prefetched_chunks = lesser<int64_t>(kPrefetchedBytes / (first_groups * block_bytes(problem.format)), 32);
  return t;
}

template <int... kRows>
void add_wgmma(std::vector<LinearChoice>& choices, const LinearProblem& problem, const DeviceFacts& facts,
               std::integer_sequence<int, kRows...>) {
  for (const ClusterShape cluster : kClusterShapes) {
    if (cluster.row_blocks * cluster.output_blocks * cluster.split > facts.sm_count) continue;
    int row_tiles = 0;
    for (const int rows : {kRows...}) {
      // A taller tile is of use only if fewer of them cover the rows.
      const int count = ceil_div<int>(problem.rows, rows * cluster.row_blocks);
      if (std::exchange(row_tiles, count) == count) continue;
      for (const int groups : {1, kMaxGroups}) {
        for (const int neighbours : {1, 2}) {
          for (const int stage_chunks : {1, 2}) {
            if (const auto tiling = tiling_of(problem, facts, {groups, rows, stage_chunks, neighbours}, cluster))
              choices.push_back({LinearKernel::kWgmma, {}, *tiling});
          }
        }
      }
    }
  }
}

// A small matrix gains from a deep ring, most of which loads while the previous kernel still runs. A large one gains
// more from a shallow ring, which lets more blocks share an SM. Nothing passes 96 KB.
LinearChoice dense_few_rows(const LinearProblem& problem) {
  const int rows = problem.rows <= 8 ? 8 : kFewRows;
  const int stages = problem.outputs * problem.inputs > 28 << 20 ? 2 : rows == 8 ? 4 : 3;
  return {LinearKernel::kFewRows, {0, {1, rows, clamp_to_int(problem.rows, 1, rows), stages, 0}}, {}};
}

void add_packed_few_rows(std::vector<LinearChoice>& choices, const LinearProblem& problem, const DeviceFacts& facts) {
  for (int rows = 8; rows <= kMaxFewRowsTile && (rows == 8 || rows / 2 < problem.rows); rows *= 2) {
    for (int fragments = 1; fragments <= kMaxFewRowsFragments; fragments *= 2) {
      // Blocks that start early take any free place, so a small grid would crowd some SMs and leave others empty.
      const int64_t blocks =
          ceil_div<int64_t>(problem.rows, rows) * ceil_div<int64_t>(problem.outputs, fragments * kFragment);
      const int64_t on_each = greater<int64_t>(ceil_div<int64_t>(blocks, facts.sm_count), 1);
      const int least_bytes = (facts.shared_bytes + kReservedBytes) / (on_each + 1);
      for (const int stages : {2, 3, 4, 6, kMaxFewRowsStages}) {
        const FewRowsTiling t{fragments, rows, clamp_to_int(problem.rows, 1, rows), stages, least_bytes};
        if (t.shared_bytes(problem.format) <= facts.shared_bytes)
          choices.push_back({LinearKernel::kFewRows, {0, t}, {}});
      }
    }
  }
}

// All of x has to fit beside rings of two stages. A little is left for the small kernels in front.
std::optional<ResidentInt4> resident_int4(const LinearProblem& problem, const DeviceFacts& facts) {
  constexpr int kRoundRows = 16, kLeftBytes = 6 << 10;
  const int64_t x_pitch = 2 * problem.inputs + 16;  // padded, against bank conflicts
  if (problem.format != WeightFormat::kInt4 || problem.rows > kInt4Rows || problem.inputs % kInputChunk != 0 ||
      problem.rows * x_pitch > facts.shared_bytes) {
    return {};
  }
  ResidentInt4 t{};
  t.fragments = ceil_div(ceil_div<int>(problem.outputs, kFragment), facts.sm_count);
  const int team_fragments = ceil_div(t.fragments, kInt4Teams);
  t.round_fragments = lesser<int>(team_fragments, kRoundRows / problem.rows);
  t.x_pitch = static_cast<int>(x_pitch);
  t.least_shared_bytes = static_cast<int>(facts.shared_bytes / 2);
  const int room = facts.shared_bytes - kLeftBytes - kResidentHeaderBytes - t.other_bytes(problem.rows);
  const int most_stages = lesser(room / (kInt4Teams * kMaxSlices * kInt4StepBytes), kMaxResidentStages);
  if (most_stages < 2) return {};
  t.stages = clamp_to_int(int64_t{team_fragments} * ceil_div(chunks_per_slice(problem.inputs), kInt4StepChunks), 1,
                          most_stages);
  return t;
}

}  // namespace

std::vector<LinearChoice> linear_choices(const LinearProblem& problem, const DeviceFacts& facts) {
  if (!facts.is_cuda()) return {{LinearKernel::kCpu, {}, {}}};
  if (problem.dtype == DType::kFloat32) return {{LinearKernel::kFloat32, {}, {}}};
  const bool is_dense = problem.format == WeightFormat::kDense;
  std::vector<LinearChoice> choices;
  is_dense ? choices.push_back(dense_few_rows(problem)) : add_packed_few_rows(choices, problem, facts);
  choices.push_back({LinearKernel::kManyRows, {64, {}}, {}});
  if (problem.rows > 64) choices.push_back({LinearKernel::kManyRows, {128, {}}, {}});

  const bool is_empty = !problem.rows || !problem.outputs || !problem.inputs;
  if (!device_code(facts).has_wgmma || !problem.aligned || is_empty) return choices;
  if (is_dense && problem.rows <= kFewRows) choices.push_back({LinearKernel::kResident, {}, {}});
  if (const auto tiling = resident_int4(problem, facts))
    choices.push_back({LinearKernel::kResidentInt4, {}, {}, *tiling});
  is_dense ? add_wgmma(choices, problem, facts, DenseTileRows()) : add_wgmma(choices, problem, facts, PackedTileRows());
  return choices;
}

LinearPlan describe_choice(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice) {
  constexpr const char* kKernels[] = {"resident", "resident_int4", "wgmma", "few_rows", "many_rows", "float32", "cpu"};
  LinearPlan plan;
  plan.schedule = plan.kernel = kKernels[static_cast<int>(choice.kernel)];
  const auto by = [](int first, int second) { return std::to_string(first) + "x" + std::to_string(second); };
  const auto set_tile = [&](int rows, int outputs) {
    plan.schedule += " " + by(rows, outputs);
    plan.tile_rows = rows, plan.tile_outputs = outputs;
    plan.blocks = ceil_div<int64_t>(problem.rows, rows) * ceil_div<int64_t>(problem.outputs, outputs);
  };
  if (const WgmmaTiling& t = choice.tiling; choice.kernel == LinearKernel::kWgmma) {
    set_tile(t.rows, t.outputs());
    plan.schedule += "x" + std::to_string(t.stage_chunks * kInputChunk) + " cluster " +
                     by(t.row_blocks, t.output_blocks) + "x" + std::to_string(t.split) +
                     (t.neighbours == 1 ? " whole" : " half");
    plan.split = t.split;
    plan.blocks = int64_t{t.clusters} * t.cluster_blocks();
  } else if (const FewRowsTiling& few = choice.portable.few_rows; choice.kernel == LinearKernel::kFewRows) {
    set_tile(few.rows, few.outputs());
    plan.schedule += " ring " + std::to_string(few.stages);
  } else if (choice.kernel == LinearKernel::kManyRows) {
    set_tile(choice.portable.many_rows, kManyRowsOutputs);
  } else if (choice.kernel == LinearKernel::kResident) {
    set_tile(problem.rows <= 8 ? 8 : kFewRows,
             kFragment * resident_fragments(problem.outputs, problem.inputs, facts.sm_count));
  } else if (choice.kernel == LinearKernel::kResidentInt4) {
    set_tile(8, kFragment * choice.resident_int4.fragments);
  }
  return plan;
}

}  // namespace samebits
