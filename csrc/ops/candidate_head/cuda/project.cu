// The first stage: s = hidden @ down^T. `down` is small, so the time is latency, and the work is spread over many SMs
// whose every load is issued at once.
//
// A cluster owns 16 outputs of up to 32 rows, and a block owns one split of H. Before SM90 one block takes the splits
// in turn. The rows are dealt to the cluster's blocks for the last sum.
//
// Order of sums: runs of 512 columns are dealt to the splits in turn, and warp w takes columns 64w to 64w + 63 of each
// run, in one chain of tensor-core steps of 16 consecutive columns. A split's warps are added left to right, and then
// the splits. Their number depends on H alone.
#include "core/cuda/cluster.cuh"
#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/shared_floor.cuh"
#include "ops/candidate_head/cuda/up_products.cuh"

namespace samebits::cuda {
namespace {

constexpr int kOutputs = 16;
constexpr int kWarpColumns = kProjectionRun / kHeadWarps, kWarpBytes = 2 * kWarpColumns;
static_assert(kWarpBytes == kUpChunkBytes && kOutputs == kWarpTokens, "multiply_rows() takes a chunk");

struct Tile {
  int first_row, rows, first_output;
};

template <int kRows>
struct ProjectMemory {
  using Sums = float[kRows * kOutputs];  // [row][output]

  union alignas(128) {
    char operands[(kOutputs + kRows) * kWarpBytes];  // rows of `down`, then of `hidden`
    Sums sums;
  } warps[kHeadWarps];
  Sums splits[kMaxCluster];
  Mailbox mailbox;
};

// A thread copies the same piece of every fourth row.
template <class T, int kRows>
SAMEBITS_DEVICE void load_operands(const CandidateHeadParams& p, Tile tile, uint32_t target, int first_column) {
  const int piece = lane_id() % 8, column = first_column + 8 * piece;
#pragma unroll
  for (int i = 0; i < kOutputs + kRows; i += 4) {
    const int row = i + lane_id() / 8;
    const T* source =
        i < kOutputs ? p.down.row<T>(tile.first_output + row) : p.hidden.row<T>(tile.first_row + row - kOutputs);
    copy_async<16>(target + swizzled<kWarpBytes>(row, piece), source + column,
                   column >= p.hidden_size || row >= kOutputs + tile.rows);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();
}

// Leaves each warp's sums in its part of `memory`.
template <class T, int kRows>
SAMEBITS_DEVICE void multiply_split(const CandidateHeadParams& p, Tile tile, int split, ProjectMemory<kRows>& memory) {
  const int lane = lane_id();
  const uint32_t operands = shared_address(memory.warps[warp_id()].operands);
  float sums[kRows / 8][4] = {};
#pragma unroll 1
  for (int first = split * kProjectionRun + warp_id() * kWarpColumns; first < p.hidden_size;
       first += projection_splits(p.hidden_size) * kProjectionRun) {
    load_operands<T, kRows>(p, tile, operands, first);
    multiply_rows<T>(sums, operands, [&](int fragment, int half_chunk) {
      return operands + swizzled<kWarpBytes>(kOutputs + 8 * fragment + lane % 8, 4 * half_chunk + lane / 8);
    });
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, output = lane / 4 + i / 2 % 2 * 8;
    memory.warps[warp_id()].sums[row * kOutputs + output] = sums[i / 4][i % 4];
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kHeadThreads, kRows == 8 ? 8 : 3)
    project_kernel(const __grid_constant__ CandidateHeadParams p, int blocks) {
  extern __shared__ __align__(1024) char shared[];
  auto& memory = *reinterpret_cast<ProjectMemory<kRows>*>(shared);
  const int rank = blockIdx.x % blocks, cluster = blockIdx.x / blocks, across = p.rank / kOutputs;
  const int first_row = cluster / across * kRows, splits = projection_splits(p.hidden_size);
  const Tile tile{first_row, lesser(p.rows - first_row, kRows), cluster % across * kOutputs};
  const int own_sums = ceil_div(tile.rows - rank, blocks) * kOutputs;

  let_next_kernel_start();
  if (const int first = rank * kProjectionRun; threadIdx.x < kOutputs && first < p.hidden_size) {
    prefetch_to_l2(p.down.row<T>(tile.first_output + threadIdx.x) + first,
                   lesser(p.hidden_size - first, kProjectionRun) * sizeof(T));
  }
  if (threadIdx.x == 0) memory.mailbox.open();
  meet_cluster();
  if (threadIdx.x == 0) memory.mailbox.expect(splits * own_sums * sizeof(float));
  wait_for_earlier_kernels();

  for (int split = rank; split < splits; split += blocks) {
    if (split != rank) __syncthreads();
    multiply_split<T>(p, tile, split, memory);
    __syncthreads();
    for (int i = threadIdx.x; i < tile.rows * kOutputs; i += kHeadThreads) {
      float total = 0;
#pragma unroll
      for (const auto& warp : memory.warps) total += warp.sums[i];
      memory.mailbox.send(&memory.splits[split][i], total, i / kOutputs & (blocks - 1), blocks);
    }
  }
  if (blockIdx.x == gridDim.x - 1) clear_group_maxima(p);
  memory.mailbox.receive(blocks);
  for (int i = threadIdx.x; i < own_sums; i += kHeadThreads) {
    const int row = rank + i / kOutputs * blocks, output = i % kOutputs;
    float total = 0;
#pragma unroll
    for (int split = 0; split < kMaxCluster; ++split) {
      if (split < splits) total += memory.splits[split][row * kOutputs + output];
    }
    p.projected.row<T>(first_row + row)[tile.first_output + output] = narrow<T>(total);
  }
}

template <class T, int kRows>
void launch_instance(const Backend& backend, const CandidateHeadParams& p) {
  const int blocks = p.launch.clusters ? projection_splits(p.hidden_size) : 1;
  Grid grid = head_grid(int64_t{p.rank / kOutputs} * ceil_div(p.rows, kRows), blocks);
  static_assert(sizeof(ProjectMemory<kRows>) <= kHeadSharedBytes);
  grid.shared_bytes = sizeof(ProjectMemory<kRows>);
  launch_kernel<project_kernel<T, kRows>>(kHeadOp, backend, grid, p, blocks);
}

template <class T>
void launch_for_rows(const Backend& backend, const CandidateHeadParams& p) {
  p.rows <= 8 ? launch_instance<T, 8>(backend, p) : launch_instance<T, 32>(backend, p);
}

}  // namespace

void launch_projection(const Backend& backend, const CandidateHeadParams& p) {
  p.dtype == DType::kFloat16 ? launch_for_rows<half>(backend, p) : launch_for_rows<bfloat16>(backend, p);
}

}  // namespace samebits::cuda
