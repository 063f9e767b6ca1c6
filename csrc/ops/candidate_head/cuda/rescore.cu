// The last stage: merges the blocks' lists, takes the winners' exact logits, sorts them and normalises.
//
// A cluster owns a row. Its first block merges, and deals the winners to the cluster's warps; a warp takes one logit at
// a time and sends it back; the first block finishes. Before SM90 the cluster is one block.
//
// Order of sums: of each 256 columns, every 32 feed two chains of tensor-core steps, one with the columns that have
// column % 4 < 2 and one with the others. The two are added, then the eight results as in warp_sum(). The softmax's sum
// is block_sum() over the sorted logits.
#include "core/cuda/cluster.cuh"
#include "core/cuda/element.cuh"
#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/merge.cuh"

namespace samebits::cuda {
namespace {

// For each thread. A prefetch has the rest of the row on its way to L2, but no later row: 64 rows' would not fit.
constexpr int kPiecesInFlight = 8, kBytesInFlight = 16 * kWarp * kPiecesInFlight;

// A thread holds the same 8 columns of both rows, so the wanted sums lie on the diagonal of the tensor core's result.
template <class T>
SAMEBITS_DEVICE float exact_logit(const T* weights, const T* hidden, int width) {
  const auto piece = [&](const T* row, int index) {
    return index < width / 8 ? reinterpret_cast<const uint4*>(row)[index] : uint4{};
  };
  float low[4] = {}, high[4] = {};
#pragma unroll 1
  for (int first = 0; first < width / 8; first += kPiecesInFlight * kWarp) {
    uint4 loaded[kPiecesInFlight];
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) loaded[i] = piece(weights, first + i * kWarp + lane_id());
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const uint32_t a[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      const uint4 x = piece(hidden, first + i * kWarp + lane_id());
      mma<T>(low, a, x.x, x.z);
      mma<T>(high, a, x.y, x.w);
    }
  }
  const int g = lane_id() / 4;
  return warp_sum(lane_id() % 4 != g / 2 ? 0.0f : g % 2 ? low[1] + high[3] : low[0] + high[2]);
}

template <class T>
SAMEBITS_DEVICE void score_winners(const CandidateHeadParams& p, const T* hidden, int rank, RescoreMemory& memory,
                                   Mailbox& logits) {
  const int first = rank + warp_id() * p.launch.cluster_blocks, step = p.launch.cluster_blocks * kHeadWarps;
  for (int slot = first; slot < p.candidates; slot += step) {
    const int id = memory.ids[slot];
    if (const int rest = p.hidden_size * sizeof(T) - kBytesInFlight; rest > 0 && lane_id() == 0)
      prefetch_to_l2(p.lm_head.row(id) + kBytesInFlight, rest);
    const float logit = exact_logit(p.lm_head.row<T>(id), hidden, p.hidden_size);
    if (lane_id() == 0) logits.send(memory.logits + slot, logit_key(logit, id), 0, p.launch.cluster_blocks);
  }
}

// A key's place is the number of better ones. Four threads share the counting.
SAMEBITS_DEVICE void sort_logits(int count, RescoreMemory& memory) {
  for (int first = 0; first < count; first += kHeadThreads / 4) {
    const int index = lesser<int>(first + threadIdx.x / 4, count - 1);
    const CandidateKey own = memory.logits[index];
    int place = 0;
#pragma unroll 8
    for (int i = threadIdx.x % 4; i < count; i += 4) place += memory.logits[i] > own;
    place += __shfl_xor_sync(kFullMask, place, 1);
    place += __shfl_xor_sync(kFullMask, place, 2);
    if (threadIdx.x == 4 * (index - first)) memory.sorted[place] = own;
  }
}

SAMEBITS_DEVICE void write_sorted(const CandidateHeadParams& p, int row, RescoreMemory& memory) {
  const int thread = threadIdx.x;
  const bool live = thread < p.candidates;
  sort_logits(p.candidates, memory);
  __syncthreads();
  const CandidateKey key = live ? memory.sorted[thread] : kNoCandidate;
  const float shifted = score_of(key) - score_of(memory.sorted[0]);
  const bool finite = shifted == shifted;
  const float total = block_sum(finite ? expf(shifted) : 0.0f);
  if (!live) return;
  p.ids.row<int32_t>(row)[thread] = id_of(key);
  p.log_probs.row<float>(row)[thread] = finite ? shifted - logf(total) : -INFINITY;
}

template <class T>
__global__ void __launch_bounds__(kHeadThreads, kRescoreBlocksPerSm)
    rescore_kernel(const __grid_constant__ CandidateHeadParams p) {
  __shared__ RescoreMemory memory;
  __shared__ Mailbox ids, logits;
  const int blocks = p.launch.cluster_blocks, row = blockIdx.x / blocks, rank = blockIdx.x % blocks;
  const bool staged = p.hidden_size <= RescoreMemory::kStagedColumns;
  const T* hidden = p.hidden.row<T>(row);

  touch_arguments(p, memory.select.bins[0]);
  if (threadIdx.x == 0) {
    memory.opened_count = memory.follower_count = memory.id_count = 0;
    ids.open();
    logits.open();
  }
  meet_cluster();
  if (threadIdx.x == 0) {
    ids.expect(ceil_div(p.candidates - rank, blocks) * sizeof(int));  // slots are dealt to the blocks in turn
    if (rank == 0) logits.expect(p.candidates * sizeof(CandidateKey));
  }
  wait_for_earlier_kernels();
  for (int i = 8 * threadIdx.x; staged && i < p.hidden_size; i += 8 * kHeadThreads) {
    copy_async<16>(shared_address(memory.hidden + i), hidden + i);
  }
  commit_copies();
  if (rank == 0) {
    merge_lists(p, row, memory, [&](CandidateKey key) {
      const int slot = atomicAdd(&memory.id_count, 1);
      ids.send(memory.ids + slot, id_of(key), slot & (blocks - 1), blocks);
    });
  }
  wait_for_copies<0>();
  __syncthreads();
  ids.receive(blocks);
  score_winners(p, staged ? reinterpret_cast<const T*>(memory.hidden) : hidden, rank, memory, logits);
  let_next_kernel_start();  // no sooner: its prefetches would delay the loads above
  if (rank != 0) return;
  logits.receive(blocks);
  write_sorted(p, row, memory);
}

}  // namespace

void launch_rescore(const Backend& backend, const CandidateHeadParams& p) {
  const Grid grid = head_grid(p.rows, p.launch.cluster_blocks);
  if (p.dtype == DType::kFloat16) return launch_kernel<rescore_kernel<half>>(kHeadOp, backend, grid, p);
  launch_kernel<rescore_kernel<bfloat16>>(kHeadOp, backend, grid, p);
}

}  // namespace samebits::cuda
