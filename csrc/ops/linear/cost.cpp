// linear's cost model. Each kernel has a few limits that overlap, and a fixed cost for its start and its end.
//
// The figures are a least-squares fit to the times of many schedules on Hopper: docs/linear.md has the method. Other
// cards are scaled by their SM count and their memory's rate alone.
#include <cmath>

#include "ops/linear/plan.h"
#include "ops/linear/schedules.h"

namespace samebits {
namespace {

constexpr double kCycleUs = 1 / 1750.0;
constexpr double kReachableBandwidth = 0.93;
constexpr double kSmBytesPerUs = 193e3, kL2BytesPerUsAndSm = 98e3;

struct ByFormat {
  double dense, int4, float8;

  double of(const LinearProblem& p) const {
    return p.format == WeightFormat::kDense ? dense : p.format == WeightFormat::kInt4 ? int4 : float8;
  }
};
constexpr ByFormat kWeightBytes{2, 0.53, 1};  // with the scales

// Near the largest, and a fifth more where two are level, since no overlap is perfect.
template <class... Limits>
double overlapped(Limits... us) {
  return std::sqrt(std::sqrt(((us * us * us * us) + ...)));
}

struct Setting {
  const LinearProblem& problem;
  const DeviceFacts& facts;
  double chunks = ceil_div<int64_t>(problem.inputs, kInputChunk);
  double slice_chunks = greater(chunks_per_slice(problem.inputs), 1);
  double memory_us = 1e6 * linear_weight_bytes(problem) / (facts.bytes_per_second * kReachableBandwidth);

  double chunk_bytes(double outputs) const { return outputs * kInputChunk * kWeightBytes.of(problem); }
  // Reads queue at their SM and then at L2. A multicast counts once.
  double l2_us(double busiest_sm_bytes, double all_bytes) const {
    return busiest_sm_bytes / kSmBytesPerUs + all_bytes / (kL2BytesPerUsAndSm * facts.sm_count);
  }
};

double wgmma_us(const Setting& s, const WgmmaTiling& t) {
  const int tiles = t.row_tiles * t.output_tiles, blocks = t.cluster_blocks(), turns = ceil_div(tiles, t.clusters);
  const double fill = 1.0 * t.clusters / clusters_at_once(s.facts, blocks);
  const double in_series = turns * std::ceil(fill / t.neighbours);
  // Blocks of half an SM that do not fill the card land two to an SM here and there.
  const bool is_uneven = t.neighbours > 1 && fill < 0.95 && (fill > 0.5 || blocks == 1);
  const double on_an_sm = turns * std::ceil(fill) * (is_uneven ? 1.31 : 1) * (blocks > 2 ? 1.09 : 1);
  const double chunks = lesser(s.chunks, kMaxSlices / t.split * s.slice_chunks);

  // Cycles for a chunk. An SM is bound by its tensor cores, or by shared memory and the widening. A block alone is
  // bound by its waits: for each chunk, stage and slice, and for memory, over as many chunks as its ring has in flight.
  const double busy = t.groups * greater(2 * t.rows + ByFormat{0, 0, 59}.of(s.problem),
                                         1.47 * t.rows + ByFormat{25, 142, 152}.of(s.problem));
  const double waits = ByFormat{17, 176, 239}.of(s.problem) + 68.0 / t.stage_chunks + 214 / s.slice_chunks +
                       1114.0 / ((t.stages - 1) * t.stage_chunks);
  const double fetched = s.chunk_bytes(t.outputs()) / t.row_blocks + 1.0 * t.live_rows * kChunkBytes / t.output_blocks;
  const double loop =
      overlapped(on_an_sm * chunks * busy * kCycleUs, in_series * chunks * waits * kCycleUs,
                 s.l2_us(on_an_sm * chunks * fetched, s.chunks * tiles * t.sharers() * fetched), s.memory_us);

  const double ring_share = lesser(t.stages * t.stage_chunks / (chunks * in_series), 1.0);
  const bool starts_late = 2 * fill > t.neighbours;  // there is no room beside the call before
  const double start = 1.58 + 0.07 * s.memory_us * ring_share + (starts_late ? 0.67 : 0) + (blocks > 4 ? 0.18 : 0);
  const double tile = t.groups * t.rows / 100.0;
  const double exchange =
      tile * (t.split == 2 ? 0.60 : 0.70 * kMaxSlices / t.split * on_an_sm) + 1.77 * (in_series - 1);
  return start + loop + 0.29 * tile + (t.split > 1 ? exchange : 0);
}

double resident_us(const Setting& s) {
  const int fragments = resident_fragments(s.problem.outputs, s.problem.inputs, s.facts.sm_count);
  const double blocks = ceil_div<int64_t>(s.problem.outputs, fragments * kFragment);
  const double x_bytes = ceil_div(fragments, kPassFragments) * s.problem.rows * kChunkBytes;
  const double fetched = s.chunks * (s.chunk_bytes(fragments * kFragment) + x_bytes);
  return 2.16 + 0.02 * s.problem.rows +
         overlapped(0.89 * s.l2_us(fetched, blocks * fetched), 0.96 * s.memory_us,
                    73 * s.chunks * fragments * kCycleUs);
}

// Its first steps have to land before it can widen any.
double resident_int4_us(const Setting& s, const ResidentInt4& t) {
  const double busy_us = 35 * s.chunks * t.fragments * kCycleUs;
  return 1.8 + 0.4 * s.problem.rows + lesser(busy_us, 3.0) + overlapped(busy_us, s.memory_us);
}

double few_rows_us(const Setting& s, const FewRowsTiling& t) {
  const double blocks = ceil_div<int64_t>(s.problem.rows, t.rows) * ceil_div<int64_t>(s.problem.outputs, t.outputs());
  const int sums = t.fragments * t.rows;
  const int by_registers = sums >= 64 && t.rows > 16 ? 1 : sums >= 32 ? 2 : sums >= 16 ? 3 : 4;
  const int ring_bytes = kMaxSlices * t.stages * t.stage_bytes(s.problem.format);
  const double at_once =
      clamp_to_int((s.facts.shared_bytes + kReservedBytes) / (ring_bytes + kReservedBytes), 1, by_registers);
  const double most = greater(std::ceil(blocks / s.facts.sm_count), 1.0);
  const double on_an_sm = most > at_once ? blocks / s.facts.sm_count + 0.54 : most;
  const double in_series = greater(on_an_sm / at_once, 1.0);

  // Cycles for a chunk. With few blocks on an SM, its schedulers have too few warps to choose from.
  const double busy = (t.fragments * (ByFormat{16, 17, 37}.of(s.problem) + 0.45 * t.rows) + 0.42 * t.rows + 11) *
                      (1 + 0.46 / lesser(most, at_once));
  const double fetched = s.chunks * (s.chunk_bytes(t.outputs()) + t.live_rows * kChunkBytes);
  const double rings = in_series * s.slice_chunks / t.stages;  // each is one trip to memory
  const double loop = overlapped(on_an_sm * s.chunks * busy * kCycleUs, 1181 * rings * kCycleUs,
                                 0.62 * s.l2_us(on_an_sm * fetched, blocks * fetched), 1.04 * s.memory_us);
  const double start = 0.66 + 0.28 * s.memory_us / greater(rings, 1.0);
  return start + loop + in_series * (1.04 + 0.0085 * t.fragments * t.live_rows);
}

double many_rows_us(const Setting& s, int rows) {
  const int64_t blocks =
      ceil_div<int64_t>(s.problem.rows, rows) * ceil_div<int64_t>(s.problem.outputs, kManyRowsOutputs);
  const double busy = 11.2 * rows + ByFormat{309, 362, 673}.of(s.problem);
  return 6.05 + overlapped(s.chunks * ceil_div<int64_t>(blocks, s.facts.sm_count) * busy * kCycleUs, s.memory_us);
}

}  // namespace

double linear_weight_bytes(const LinearProblem& problem) {
  return (problem.dtype == DType::kFloat32 ? 4 : kWeightBytes.of(problem)) * problem.outputs * problem.inputs;
}

// linear_cost_us() times a call among its like. In a model's step, small kernels lie between the products.
double linear_step_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice) {
  constexpr int kMostFittedRows = 128;
  // These read much of their matrix before their turn.
  if (choice.is_resident()) return 0;
  const double alone = linear_cost_us(problem, facts, choice);
  if (choice.kernel != LinearKernel::kWgmma || problem.format != WeightFormat::kDense || problem.rows > kMostFittedRows)
    return alone;
  // Blocks of half an SM load less before their turn, and crowd the kernels around them. The terms average about 0.
  const WgmmaTiling& t = choice.tiling;
  return alone + (t.neighbours > 1 ? 2.1 : 0) + (t.groups > 1 ? 0.7 : -1.0) - (t.row_blocks > 1 ? 1.0 : 0);
}

double linear_cost_us(const LinearProblem& problem, const DeviceFacts& facts, const LinearChoice& choice) {
  const Setting setting{problem, facts};
  switch (choice.kernel) {
    case LinearKernel::kWgmma:
      return wgmma_us(setting, choice.tiling);
    case LinearKernel::kResident:
      return resident_us(setting);
    case LinearKernel::kResidentInt4:
      return resident_int4_us(setting, choice.resident_int4);
    case LinearKernel::kFewRows:
      return few_rows_us(setting, choice.portable.few_rows);
    case LinearKernel::kManyRows:
      return many_rows_us(setting, choice.portable.many_rows);
    default:  // there is nothing to choose, so the read of the weights is all that is estimated
      return setting.memory_us;
  }
}

}  // namespace samebits
