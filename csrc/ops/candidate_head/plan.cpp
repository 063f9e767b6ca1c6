// Chooses how the candidate head runs. No choice made here can change a result: a score's order of sums is fixed, and
// every selection is exact.
#include "ops/candidate_head/plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/call.h"
#include "ops/linear/geometry.h"

namespace samebits {
namespace {

constexpr int kMaxVocab = 1 << 20, kMaxHiddenSize = 1 << 20;
constexpr int kMinSpare = 16;   // a compaction frees at least this much
constexpr int kCpuBlocks = 32;  // not the thread count, which a plan cannot know
// On an H100, more than this in flight adds no bandwidth, and every other load of the SM queues behind it.
constexpr int kRingBytes = 64 << 10;

std::string why_invalid_shape(const CandidateHeadProblem& p, const DeviceFacts& facts) {
  const int64_t rank = p.rank.value_or(p.hidden_size), most = lesser<int64_t>(kMaxCandidates, p.vocab_size);
  if (p.dtype != DType::kFloat16 && p.dtype != DType::kBFloat16 && (p.dtype != DType::kFloat32 || facts.is_cuda())) {
    return join_text("hidden needs dtype float16 or bfloat16 (on the CPU, also float32), got ", p.dtype);
  }
  if (p.up_dtype != p.dtype && up_format(p.up_dtype) == UpFormat::kPlain) {
    return join_text("up needs dtype ", p.dtype, " or int8 or uint8, got ", p.up_dtype);
  }
  if (p.max_rows < 0) return join_text("max_rows needs to be 0 or more, got ", p.max_rows);
  if (p.hidden_size < 16 || p.hidden_size > kMaxHiddenSize || p.hidden_size % 8 != 0) {
    return join_text("the hidden size needs to be a multiple of 8 from 16 to ", kMaxHiddenSize, ", got ",
                     p.hidden_size);
  }
  if (!p.rank && rank % 16 != 0) {
    return join_text("without down, the hidden size needs to be a multiple of 16, got ", rank);
  }
  if (rank < 16 || rank > p.hidden_size || rank % 16 != 0) {
    return join_text("the rank needs to be a multiple of 16 from 16 to the hidden size ", p.hidden_size, ", got ",
                     rank);
  }
  if (p.vocab_size < 1 || p.vocab_size > kMaxVocab) {
    return join_text("the vocabulary size needs to be from 1 to ", kMaxVocab, ", got ", p.vocab_size);
  }
  if (p.candidates < 1 || p.candidates > most) {
    return join_text("num_candidates needs to be from 1 to ", most, ", got ", p.candidates);
  }
  return {};
}

int bucket_of(int64_t rows) {
  int bucket = kFirstBucket;
  while (bucket < rows && bucket < kLastBucket) bucket *= 2;
  return bucket;
}

// Hands out consecutive 16-byte aligned offsets.
template <class Offset>
struct Bump {
  Offset end;
  Offset take(Offset bytes) { return std::exchange(end, end + round_up<Offset>(bytes, 16)); }
};

}  // namespace

UpFormat up_format(DType up_dtype) {
  return up_dtype == DType::kInt8 ? UpFormat::kInt8 : up_dtype == DType::kUInt8 ? UpFormat::kInt4 : UpFormat::kPlain;
}

HeadPlanner::HeadPlanner(const char* op, const CandidateHeadProblem& problem, const DeviceFacts& facts)
    : p_(problem), facts_(facts), chunk_(up_format(problem.up_dtype)) {
  std::string why = why_unsupported(facts);
  if (why.empty()) why = why_invalid_shape(problem, facts);
  if (!why.empty()) throw Error(join_text(op, ": ", why));
  vocab_ = static_cast<int>(p_.vocab_size);
  rank_ = static_cast<int>(p_.rank.value_or(p_.hidden_size));
  candidates_ = static_cast<int>(p_.candidates);

  const int least = candidates_ + kMinSpare;
  rows_per_pass_ = kLastBucket;
  while (rows_per_pass_ > kFirstBucket && !fits(rows_per_pass_, least, kLeastPipeline)) rows_per_pass_ /= 2;
}

int HeadPlanner::last_bucket() const { return lesser(bucket_of(p_.max_rows), rows_per_pass_); }

// Half, because the large L2 caches are two partitions that each keep a copy of what their own SMs read.
bool HeadPlanner::up_fits_l2() const { return int64_t{vocab_} * chunk_.row_bytes(rank_) <= facts_.l2_bytes / 2; }

int HeadPlanner::slab_for(int blocks) const { return round_up(ceil_div(vocab_, blocks), kWarpTokens); }

bool HeadPlanner::has_clusters() const { return device_code(facts_).sm >= 90; }

int HeadPlanner::rescore_blocks_per_wave() const {
  return facts_.sm_count * clamp_to_int(facts_.shared_bytes / sizeof(RescoreMemory), 1, kRescoreBlocksPerSm);
}

ShortlistMemory HeadPlanner::memory(int bucket, int capacity, const Pipeline& pipeline) const {
  const int chunks = ceil_div(rank_, chunk_.columns()), slot_bytes = chunk_.projected_bytes(bucket);
  ShortlistMemory memory{};
  memory.projected_stays = pipeline.projected_stays;
  const int stages = pipeline.tile_rows / kWarpTokens * pipeline.stages;  // of all the warps
  Bump<int> bump{(pipeline.projected_stays ? chunks : pipeline.stages + 1) * slot_bytes};
  memory.barriers = bump.take((2 * kMaxSlots + stages) * sizeof(uint64_t));
  memory.scales = bump.take(stages * chunk_.scale_bytes());
  bump.end = round_up(bump.end, 1024);  // the period of a TMA copy's swizzle
  memory.stages = bump.take(stages * kUpStageBytes);
  memory.survivors = bump.take(bucket * capacity * sizeof(CandidateKey));
  memory.floors = bump.take(bucket * sizeof(CandidateKey));
  memory.margins = bump.take(bucket * sizeof(float));
  memory.counts = bump.take(bucket * sizeof(int));
  memory.bins = bump.take(kHeadWarps * kRadixBins * sizeof(uint32_t));
  memory.bytes = bump.end;
  return memory;
}

bool HeadPlanner::fits(int bucket, int capacity, const Pipeline& pipeline) const {
  return !facts_.is_cuda() || memory(bucket, capacity, pipeline).bytes <= facts_.shared_bytes;
}

HeadPlanner::Rung HeadPlanner::first_rung(int bucket) const {
  Rung rung{};
  rung.blocks =
      lesser(ceil_div(vocab_, kNarrowTile), facts_.is_cuda() ? lesser(facts_.sm_count, kMaxLists) : kCpuBlocks);
  const int slab = slab_for(rung.blocks);
  rung.blocks = ceil_div(vocab_, slab);
  // The pilot scores each slab's first tile, which the shortlist then finds in L2.
  // Without one, the blocks find floors together as they go, which takes a few tiles, and with many rows some time too.
  const bool many_rows_gain = up_format(p_.up_dtype) == UpFormat::kPlain || slab < 2 * kWideTile;
  const bool wants_pilot = facts_.is_cuda() && (up_fits_l2() || (bucket > kFirstBucket && many_rows_gain));
  if (wants_pilot && slab > kNarrowTile && rung.blocks * kHeadWarps >= 2 * candidates_) rung.pilot_tiles = rung.blocks;
  // Few scores pass a floor, but a real vocabulary crowds them into the first slab. Few rows leave room for that.
  rung.spare = bucket == kFirstBucket ? 3 * candidates_ + kWideTile : 2 * kMinSpare;
  while (rung.spare > kMinSpare && !fits(bucket, candidates_ + rung.spare, kLeastPipeline)) {
    rung.spare = greater(rung.spare / 2, kMinSpare);
  }
  return rung;
}

bool HeadPlanner::step_down(Rung& rung) const {
  if (rung.pilot_tiles > 0) {
    rung.pilot_tiles /= 2;
    if (rung.pilot_tiles * kHeadWarps < 2 * candidates_) rung.pilot_tiles = 0;  // its floor would stop little
  } else if (rung.spare > kMinSpare) {
    rung.spare = greater(rung.spare / 2, kMinSpare);
  } else if (rung.blocks > 1) {
    rung.blocks /= 2;
  } else {
    return false;
  }
  return true;
}

HeadLaunch HeadPlanner::launch_on(int bucket, const Rung& rung) const {
  HeadLaunch launch{};
  launch.rows = bucket;
  launch.slab = slab_for(rung.blocks);
  launch.blocks = ceil_div(vocab_, launch.slab);
  launch.capacity = lesser(candidates_ + rung.spare, launch.slab);
  launch.pilot_tiles = rung.pilot_tiles;
  if (facts_.is_cuda()) plan_gpu_stages(launch);
  launch.layout = layout(launch);
  launch.workspace_bytes = launch.layout.bytes;
  return launch;
}

// The first that fits, since sixteen warps that do not wait for each other hide the most latency.
HeadPlanner::Pipeline HeadPlanner::best_pipeline(const HeadLaunch& launch) const {
  constexpr Pipeline kChoices[] = {
      {kWideTile, kMinUpStages, true}, {kWideTile, kMinUpStages, false}, {kNarrowTile, kMinUpStages, true}};
  const Pipeline* choice = std::find_if(std::begin(kChoices), std::end(kChoices), [&](const Pipeline& pipeline) {
    return (pipeline.tile_rows == kNarrowTile || launch.slab > kNarrowTile) &&
           fits(launch.rows, launch.capacity, pipeline);
  });
  Pipeline best = choice == std::end(kChoices) ? kLeastPipeline : *choice;
  for (Pipeline deeper = best; ++deeper.stages * deeper.tile_rows * kUpChunkBytes <= kRingBytes; best = deeper) {
    if (!fits(launch.rows, launch.capacity, deeper)) break;
  }
  return best;
}

void HeadPlanner::plan_gpu_stages(HeadLaunch& launch) const {
  // A block's share of the winners is about Poisson: four deviations past its mean, the merge seldom needs more.
  const double share = 1.0 * candidates_ / launch.blocks;
  launch.leaders = std::min({static_cast<int>(share + 4 * std::sqrt(share)) + 3, candidates_, launch.capacity,
                             kMaxLeaders / launch.blocks, 32});

  const Pipeline pipeline = best_pipeline(launch);
  launch.tile_rows = pipeline.tile_rows;
  launch.stages = pipeline.stages;
  // The pilot's fewer warps divide the same stages, unless the ring of projected rows sets their number.
  launch.pilot_stages = pipeline.projected_stays
                            ? lesser(pipeline.stages * pipeline.tile_rows / kNarrowTile, kMaxUpStages)
                            : pipeline.stages;
  launch.memory = memory(launch.rows, launch.capacity, pipeline);
  launch.shared_bytes = launch.memory.bytes;
  launch.clusters = has_clusters();
  launch.by_linear = p_.rank && (launch.rows > kFirstBucket || !launch.clusters);
  launch.arranged_columns = round_up(rank_, chunk_.columns());
  launch.wgmma = device_code(facts_).has_wgmma && launch.rows >= kLeastWgmmaBucket && launch.slab > kNarrowTile;
  launch.evict_first = !up_fits_l2();

  // Up to two blocks for each SM: a cluster lies within one group of SMs, so a wave never fills evenly.
  while (launch.clusters && launch.cluster_blocks < kMaxCluster && launch.cluster_blocks * kHeadWarps < candidates_ &&
         launch.cluster_blocks * launch.rows <= facts_.sm_count) {
    launch.cluster_blocks *= 2;
  }
  launch.clusters_per_wave = rescore_blocks_per_wave() / launch.cluster_blocks;
}

HeadWorkspace HeadPlanner::layout(const HeadLaunch& launch) const {
  const int64_t rows = launch.rows, lists = rows * launch.blocks;
  HeadWorkspace layout{};
  Bump<int64_t> bump{p_.rank ? rows * rank_ * element_bytes(p_.dtype) : 0};
  layout.arranged = bump.take(rows * launch.arranged_columns * element_bytes(p_.dtype));
  layout.group_maxima = bump.take(facts_.is_cuda() ? rows * candidates_ * sizeof(uint32_t) : 0);
  layout.maxima = bump.take(rows * launch.pilot_tiles * kHeadWarps * sizeof(float));
  layout.floors = bump.take(launch.pilot_tiles ? rows * sizeof(CandidateKey) : 0);
  layout.headers = bump.take(lists * sizeof(ListHeader));
  layout.leaders = bump.take(lists * launch.leaders * sizeof(CandidateKey));
  layout.lists = bump.take(lists * launch.capacity * sizeof(CandidateKey));
  layout.bytes = bump.end;
  return layout;
}

HeadLaunch HeadPlanner::launch(int rows, int64_t limit) const {
  const int bucket = bucket_of(rows);
  Rung rung = first_rung(bucket);
  HeadLaunch launch = launch_on(bucket, rung);
  while (launch.workspace_bytes > limit && step_down(rung)) launch = launch_on(bucket, rung);
  return launch;
}

int64_t HeadPlanner::min_workspace_bytes() const { return launch_on(last_bucket(), {0, kMinSpare, 1}).workspace_bytes; }

int64_t HeadPlanner::workspace_bytes(int64_t limit) const {
  int64_t bytes = min_workspace_bytes();
  for (int bucket = kFirstBucket; bucket <= last_bucket(); bucket *= 2) {
    bytes = greater(bytes, launch(bucket, limit).workspace_bytes);
  }
  return bytes;
}

CandidateHeadPlan HeadPlanner::describe(int64_t limit) const {
  CandidateHeadPlan plan;
  plan.rows_per_pass = last_bucket();
  const int width = static_cast<int>(p_.hidden_size);
  if (p_.rank)
    plan.projection_splits = ceil_div(width, facts_.is_cuda() ? chunks_per_slice(width) * kInputChunk : kCpuHeadSlice);
  if (facts_.is_cuda()) {
    plan.tile_columns = chunk_.columns();
    plan.dependent_launch = has_clusters();
    plan.evict_first = !up_fits_l2();
    plan.rescore_shared_bytes = sizeof(RescoreMemory);
    plan.rescore_blocks_per_wave = rescore_blocks_per_wave();
  }
  for (int bucket = kFirstBucket; bucket <= last_bucket(); bucket *= 2) plan.buckets.push_back(launch(bucket, limit));
  plan.workspace_bytes = workspace_bytes(limit);
  plan.preferred_workspace_bytes = workspace_bytes(INT64_MAX);
  plan.min_workspace_bytes = min_workspace_bytes();
  return plan;
}

CandidateHeadPlan plan_candidate_head(const CandidateHeadProblem& problem, const DeviceFacts& facts) {
  const HeadPlanner planner("plan_candidate_head", problem, facts);
  const int64_t limit = problem.workspace_limit.value_or(INT64_MAX);
  if (limit < planner.min_workspace_bytes()) {
    throw Error(join_text("plan_candidate_head: workspace needs ", planner.min_workspace_bytes(),
                          " bytes, got a limit of ", limit));
  }
  return planner.describe(limit);
}

}  // namespace samebits
