// experts for so few rows that they seldom share an expert: two kernels, and no sorting. On any GPU.
//
// A block owns 16 outputs of several products, each of one row: a pair's gate and up, or the down products of all of a
// row's pairs, which it then adds. Each of its 8 warps owns one slice of the inputs, and streams that slice of one
// product after another through a private ring of stages.
#include "ops/experts/cuda/experts.cuh"
#include "ops/linear/cuda/staged_weights.cuh"

namespace samebits::cuda {
namespace {

constexpr int kThreads = kMaxSlices * kWarp, kMostStages = 8;
constexpr int kSumsBytes = kMaxSlices * kFragment * sizeof(float);  // of a product
// Of an SM, for each of the two kernels. So the second one's first weights can arrive while the first one runs.
constexpr int kSharedBytes = 96 * 1024;

SAMEBITS_INLINE constexpr int stage_bytes(WeightFormat format) { return staged_fragment_bytes(format) + kChunkBytes; }

// A warp's place in its list of products and chunks.
struct Step {
  int product, chunk;

  // Whether it has come to a new product.
  SAMEBITS_DEVICE bool advance(int first, int end) {
    if (++chunk < end) return false;
    ++product, chunk = first;
    return true;
  }
};

template <class T, WeightFormat kFormat, Stage kStage>
__global__ void __launch_bounds__(kThreads, 3)
    lone_kernel(const __grid_constant__ ExpertsParams p, Divisor fragments, int stages) {
  constexpr bool kGated = kStage == Stage::kGated;
  constexpr int kWeightBytes = staged_fragment_bytes(kFormat), kStageBytes = stage_bytes(kFormat);
  extern __shared__ __align__(128) char memory[];
  __shared__ uint32_t sink;
  const int owner = static_cast<int>(blockIdx.x) / fragments;  // a pair, or a row
  const int first_output = static_cast<int>(blockIdx.x) % fragments * kFragment, products = kGated ? 2 : p.top_k;
  const ExpertMatrix& shape = kGated ? p.gate.first : p.down.first;
  const int first = uniform_warp_id() * chunks_per_slice(shape.inputs);
  const int end = lesser(first + chunks_per_slice(shape.inputs), ceil_div(shape.inputs, kInputChunk));
  const int steps = greater(end - first, 0) * products, at_first = lesser(steps, stages);
  const uint32_t ring = shared_address(memory) + uniform_warp_id() * stages * kStageBytes;
  float* const sums = reinterpret_cast<float*>(memory + kMaxSlices * stages * kStageBytes);  // [product][slice][output]
  touch_arguments(p, sink);
  // The second kernel starts only once all before the first have ended, so it may read the ids and weights at once.
  if (kGated) wait_for_earlier_kernels();
  let_next_kernel_start();

  // Thread j holds product j's expert. One that is no expert's is computed as expert 0's, and left out at the end.
  const int own_expert = p.expert_of(kGated ? owner : owner * p.top_k + lesser(lane_id(), p.top_k - 1));
  const auto matrix_of = [&](int product) {
    const int expert = greater(__shfl_sync(kFullMask, own_expert, product), 0);
    return kGated ? (product == 0 ? p.gate : p.up).of(expert) : p.down.of(expert);
  };
  const auto copier_of = [&](int product) {
    const T* const x = kGated ? p.x.row<T>(p.first_row + owner / p.top_k) : inner_row<T>(p, owner * p.top_k + product);
    return RowCopier<4>(1, shape.inputs, [&](int) { return x; });
  };
  StagedFragment<T, kFormat> weights(matrix_of(0), first_output);
  RowCopier<4> x = copier_of(0);
  Step next_weights{0, first}, next_x{0, first};
  const auto load_weights = [&](uint32_t stage) {
    weights.template copy<1>(shape, stage, next_weights.chunk);
    if (next_weights.advance(first, end) && next_weights.product < products)
      weights = StagedFragment<T, kFormat>(matrix_of(next_weights.product), first_output);
  };
  const auto load_x = [&](uint32_t stage) {
    x.copy_chunk(shape.aligned, stage + kWeightBytes, next_x.chunk);
    if (next_x.advance(first, end) && !kGated) x = copier_of(next_x.product);
  };
  if (!kGated) {
#pragma unroll 1
    for (int i = 0; i < at_first; ++i) load_weights(ring + i * kStageBytes);
    wait_for_earlier_kernels();
  }
#pragma unroll 1
  for (int i = 0; i < stages; ++i) {
    if (i < at_first && kGated) load_weights(ring + i * kStageBytes);
    if (i < at_first) load_x(ring + i * kStageBytes);
    commit_copies();
  }
  const float own_share = kGated ? 0 : p.weights_of(owner)[lesser(lane_id(), p.top_k - 1)];

  uint32_t stage = ring;
#pragma unroll 1
  for (int product = 0, step = 0; product < products; ++product) {
    float chain[4] = {};
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, ++step) {
      wait_for_copies<kMostStages - 1>(stages - 1);
      __syncwarp();
      HalfChunk fragment[2];
      uint32_t row[2][4];  // as all 8 of the tensor core's rows
      weights.read(fragment, stage);
#pragma unroll
      for (int h = 0; h < 2; ++h) load_matrices(row[h], stage + kWeightBytes + 64 * h + lane_id() / 8 * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma<T>(chain, fragment[i / 2][i % 2], row[i / 2][i % 2 * 2], row[i / 2][i % 2 * 2 + 1]);
      __syncwarp();
      if (step + stages < steps) load_weights(stage), load_x(stage);
      commit_copies();
      if ((stage += kStageBytes) == ring + stages * kStageBytes) stage = ring;
    }
    float* const own = sums + (product * kMaxSlices + warp_id()) * kFragment + lane_id() / 4;
    if (lane_id() % 4 == 0) own[0] = chain[0], own[8] = chain[2];
  }
  __syncthreads();

  if (warp_id() > 0) return;
  const int output = first_output + lane_id() % kFragment;
  const auto result_of = [&](int product) {
    float total = 0;
#pragma unroll
    for (int slice = 0; slice < kMaxSlices; ++slice)
      total += sums[(product * kMaxSlices + slice) * kFragment + lane_id() % kFragment];
    return widen(narrow<T>(total + bias_of<T>(matrix_of(product), output)));
  };
  float result = 0;
  if (kGated) {
    result = activate(p.activation, result_of(0), result_of(1));
  } else {
#pragma unroll 4
    for (int j = 0; j < products; ++j) {
      const float added = fmaf(__shfl_sync(kFullMask, own_share, j), result_of(j), result);
      if (__shfl_sync(kFullMask, own_expert, j) >= 0) result = added;
    }
  }
  T* const target = kGated ? inner_row<T>(p, owner) : p.out.row<T>(p.first_row + owner);
  if (lane_id() < kFragment && output < shape.outputs) target[output] = narrow<T>(result);
}

template <class T, WeightFormat kFormat, Stage kStage>
void launch_stage(const Backend& backend, const ExpertsParams& p) {
  constexpr bool kGated = kStage == Stage::kGated;
  const int fragments = ceil_div(kGated ? p.inner() : p.hidden(), kFragment);
  const int64_t blocks = int64_t{fragments} * (kGated ? p.pairs() : p.rows);
  const int neighbours = clamp_to_int(ceil_div<int64_t>(blocks, backend.sm_count), 1, 3);
  const int sums_bytes = (kGated ? 2 : p.top_k) * kSumsBytes, ring_bytes = kMaxSlices * stage_bytes(kFormat);
  const int stages = clamp_to_int((kSharedBytes / neighbours - sums_bytes) / ring_bytes, 2, kMostStages);
  const Grid grid{blocks, kThreads, stages * ring_bytes + sums_bytes, Carveout::kLargest};
  launch_kernel<lone_kernel<T, kFormat, kStage>>("experts", backend, grid, p, Divisor::of(fragments), stages);
}

}  // namespace

void launch_lone(const Backend& backend, const ExpertsParams& p) {
  with_expert_type(p, [&](auto element, auto format) {
    launch_stage<decltype(element), format(), Stage::kGated>(backend, p);
    launch_stage<decltype(element), format(), Stage::kDown>(backend, p);
  });
}

}  // namespace samebits::cuda
