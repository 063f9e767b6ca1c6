// linear on Hopper, for decode and verify passes.
//
// One block on each SM owns a run of outputs, and all the rows. Each of its 8 consumer warps owns one slice of the
// input axis, and streams its weights through a ring (weight_ring.cuh). The rings take most of the SM and fill as soon
// as the block starts, so memory stays busy while the small kernels between two products run. Up to 64 outputs make a
// pass, and share one read of x. geometry.h has the order of sums.
#include "ops/linear/cuda/look_ahead.cuh"
#include "ops/linear/cuda/row_copier.cuh"
#include "ops/linear/cuda/weight_ring.cuh"

namespace samebits::cuda {
namespace {

constexpr int kComputeThreads = kMaxSlices * kWarp, kThreads = kComputeThreads + kWarp;
constexpr int kBoxBytes = kFragment * kChunkBytes, kStepBytes = kStepChunks * kBoxBytes, kXStages = 2;
constexpr int kSharedBytes = 226 * 1024;

struct Split {
  int block_fragments, pass_fragments, stages;
};

using Header = RingHeader<kMaxSlices>;  // the rings of weights follow it, and then those of x

struct DenseSteps {
  static constexpr int kChunks = kStepChunks, kBytes = kStepBytes;
  const CUtensorMap& map;

  SAMEBITS_DEVICE void prefetch(int fragment, int chunk, int chunks_left) const {
    prefetch_box(map, chunk * kInputChunk, fragment * kFragment);
    if (chunks_left > 1) prefetch_box(map, (chunk + 1) * kInputChunk, fragment * kFragment);
  }
  SAMEBITS_DEVICE void copy(uint32_t target, MBarrier& filled, int fragment, int chunk, int chunks_left) const {
    const int input = chunk * kInputChunk, output = fragment * kFragment;
    arrive_expecting(filled, chunks_left > 1 ? kStepBytes : kBoxBytes);
    copy_box(target, filled, read_policy(true), map, input, output);
    if (chunks_left > 1) copy_box(target + kBoxBytes, filled, read_policy(true), map, input + kInputChunk, output);
  }
};

// A warp's stages of x. At the end of a pass they hold its sums instead.
SAMEBITS_INLINE constexpr int x_ring_bytes(int rows) { return kXStages * kStepChunks * rows * kChunkBytes; }

// One step's columns of x, as the tensor cores take them. Rows past the edge repeat the last one.
template <int kRowFragments>
struct XStep {
  uint32_t words[2 * kStepChunks][kRowFragments][4];  // by half a chunk

  SAMEBITS_DEVICE XStep(uint32_t stage, int rows, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * kStepChunks * kRowFragments; ++i) {
      const int part = i / kRowFragments, f = i % kRowFragments;
      load_matrices(words[part][f],
                    stage + part / 2 * rows * kChunkBytes +
                        swizzled<kChunkBytes>(lesser(8 * f + lane % 8, rows - 1), part % 2 * 4 + lane / 8));
    }
  }

  template <class T>
  SAMEBITS_DEVICE void multiply(float (&sums)[kRowFragments][4], uint32_t stage, int chunks, int lane) const {
    uint32_t weights[4 * kStepChunks][4];
#pragma unroll
    for (int k = 0; k < 4 * kStepChunks; ++k)
      load_matrices(weights[k], stage + k / 4 * kBoxBytes + swizzled<kChunkBytes>(lane % 16, k % 4 * 2 + lane / 16));
#pragma unroll
    for (int k = 0; k < 4 * kStepChunks; ++k) {
      if (k >= 4 && chunks == 1) break;
#pragma unroll
      for (int f = 0; f < kRowFragments; ++f)
        mma<T>(sums[f], weights[k], words[k / 2][f][k % 2 * 2], words[k / 2][f][k % 2 * 2 + 1]);
    }
  }
};

// Each warp leaves its slice's sums [row][output] in its ring of x, and then a thread adds up an output.
template <class T, int kRowFragments>
SAMEBITS_DEVICE void fold_slices(const LinearParams& p, const float (&sums)[kPassFragments][kRowFragments][4],
                                 char* x_rings, int first_output, int outputs) {
  constexpr int kWidth = kPassFragments * kFragment, kPitch = kWidth + 4;  // padded, against bank conflicts
  static_assert(kPitch * sizeof(float) <= x_ring_bytes(1));
  const auto slice_sums = [&](int slice) { return reinterpret_cast<float*>(x_rings + slice * x_ring_bytes(p.rows)); };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPassFragments * kRowFragments * 4; ++i) {
    const int fragment = i / 4 / kRowFragments, f = i / 4 % kRowFragments, row = 8 * f + lane_id() % 4 * 2 + i % 2;
    const int output = fragment * kFragment + lane_id() / 4 + i / 2 % 2 * 8;
    if (row < p.rows) slice_sums(warp_id())[row * kPitch + output] = sums[fragment][f][i % 4];
  }
  sync_threads<kComputeThreads>(1);
  const int output = threadIdx.x % kWidth;
#pragma unroll
  for (int i = 0; i < 8 * kRowFragments; i += kComputeThreads / kWidth) {
    const int row = i + threadIdx.x / kWidth;
    if (row >= p.rows || output >= outputs) break;
    float total = 0;
#pragma unroll
    for (int slice = 0; slice < kMaxSlices; ++slice) total += slice_sums(slice)[row * kPitch + output];
    static_cast<T*>(p.out.data)[row * p.out.strides[0] + first_output + output] =
        finish_output<T>(p, first_output + output, total);
  }
  sync_threads<kComputeThreads>(1);
}

template <class T, int kRowFragments>
__global__ void __launch_bounds__(kThreads, kRowFragments == 1 ? 2 : 1)
    resident_kernel(const __grid_constant__ LinearParams p, const Split split, const LookAhead ahead,
                    const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(1024) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  if (threadIdx.x == 0) prefetch_map(map);
  let_next_kernel_start();
  touch_arguments(p, header.sink);
  header.init();
  const int slice = uniform_warp_id(), lane = kept_lane_id(), slice_chunks = chunks_per_slice(p.inputs);
  if (slice == kMaxSlices) {
    wait_for_earlier_kernels();
    header.turn.arrive_if(lane == 0);
    return;
  }

  const int first = blockIdx.x * split.block_fragments, ring_bytes = split.stages * kStepBytes;
  const WeightShare share{first, lesser(first + split.block_fragments, ceil_div(p.outputs, kFragment)),
                          slice * slice_chunks, lesser((slice + 1) * slice_chunks, ceil_div(p.inputs, kInputChunk)),
                          split.pass_fragments};
  WeightRing weights(DenseSteps{map}, share, header.filled[slice], shared_address(&header + 1) + slice * ring_bytes,
                     split.stages);
  if (!p.constant_weight) {
    weights.prefetch(2);
    wait_for_earlier_kernels();
    header.turn.wait(0);
  }
  weights.fill(header.turn);

  char* const x_rings = memory + sizeof(Header) + kMaxSlices * ring_bytes;
  const auto x_stage = [&](int chunk) {
    return shared_address(x_rings) + slice * x_ring_bytes(p.rows) +
           (chunk - share.first_chunk) % unsigned{kXStages * kStepChunks} * p.rows * kChunkBytes;
  };
  const RowCopier<8 * kRowFragments> x(p.rows, p.inputs, [&](int row) { return p.x.row<T>(row); });
  const auto load_x = [&](int chunk) {
#pragma unroll
    for (int i = 0; i < kStepChunks; ++i) {
      if (chunk + i < share.end_chunk) x.copy_chunk(true, x_stage(chunk + i), chunk + i);
    }
    commit_copies();
  };

#pragma unroll 1
  for (int pass_first = share.first; pass_first < share.end; pass_first += share.pass_fragments) {
    const int fragments = share.pass_end(pass_first) - pass_first;
    float sums[kPassFragments][kRowFragments][4] = {};
    wait_for_earlier_kernels();  // in the loop, so that all of the loop's set-up comes before it
#pragma unroll
    for (int stage = 0; stage < kXStages; ++stage) load_x(share.first_chunk + stage * kStepChunks);
#pragma unroll 1
    for (int chunk = share.first_chunk; chunk < share.end_chunk; chunk += kStepChunks) {
      wait_for_copies<kXStages - 1>();
      __syncwarp();
      const XStep<kRowFragments> step(x_stage(chunk), p.rows, lane);
      __syncwarp();
      load_x(chunk + kXStages * kStepChunks);
#pragma unroll
      for (int fragment = 0; fragment < kPassFragments; ++fragment) {
        if (fragment >= fragments) break;
        step.template multiply<T>(sums[fragment], weights.acquire(), share.end_chunk - chunk, lane);
        weights.release();
      }
    }
    const int first_output = pass_first * kFragment;
    fold_slices<T>(p, sums, x_rings, first_output, lesser(fragments * kFragment, p.outputs - first_output));
  }
  ahead.ask(slice * gridDim.x + blockIdx.x, kMaxSlices * gridDim.x);
}

// The reads of x queue behind the weights that are on their way, so a block that makes one at every step takes a
// shallower ring.
Split split_for(const LinearParams& p, int sm_count, int ring_room) {
  const int each = resident_fragments(p.outputs, p.inputs, sm_count);
  const int steps = ceil_div(chunks_per_slice(p.inputs), kStepChunks);
  const int most_stages = lesser(ring_room / (kMaxSlices * kStepBytes), each > 1 ? kMaxResidentStages : 4);
  return {each, ceil_div(each, ceil_div(each, +kPassFragments)), clamp_to_int(int64_t{each} * steps, 1, most_stages)};
}

}  // namespace

bool launch_resident(const Backend& backend, const LinearParams& p) {
  CUtensorMap map;
  if (p.rows > kFewRows || p.format != WeightFormat::kDense || !p.aligned || p.out.dims != 1 ||
      !describe_matrix(backend, map, p.weight, p.outputs, p.inputs, p.weight_stride, kFragment)) {
    return false;
  }
  const int other_bytes = sizeof(Header) + kMaxSlices * x_ring_bytes(p.rows);
  const Split split = split_for(p, backend.sm_count, kSharedBytes - other_bytes);
  const Grid grid{ceil_div(ceil_div(p.outputs, kFragment), split.block_fragments), kThreads,
                  other_bytes + kMaxSlices * split.stages * kStepBytes, Carveout::kLargest};
  const LookAhead ahead(p.next);
  const auto launch_type = [&](auto element) {
    using T = decltype(element);
    p.rows <= 8 ? launch_kernel<resident_kernel<T, 1>>("linear", backend, grid, p, split, ahead, map)
                : launch_kernel<resident_kernel<T, kFewRows / 8>>("linear", backend, grid, p, split, ahead, map);
  };
  p.dtype == DType::kFloat16 ? launch_type(half{}) : launch_type(bfloat16{});
  return true;
}

}  // namespace samebits::cuda
