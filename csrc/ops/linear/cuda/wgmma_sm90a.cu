// linear on Hopper, above 16 rows.
//
// A block stays on its SM and takes one tile after another: 64 or 128 rows, by 32 to 192 outputs. One warp copies the
// weights into a ring and another copies x; a warp group multiplies each 64 rows. L2 cannot feed every block on its
// own, so the two blocks of a cluster take the same rows or the same outputs, whichever are the more, and each fetches
// half of those for both. linear.cuh has the order of sums.
#include "core/cuda/cluster.cuh"
#include "core/cuda/reduce.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {
namespace {

constexpr int kGroupRows = 64, kMaxGroups = 2, kClusterBlocks = 2;
constexpr int kHeaderBytes = 1024, kRingBytes = 224 * 1024, kMaxStages = 24;
constexpr int kBandRowTiles = 8;  // the clusters' row tiles that run side by side, and so share weights through L2
// A multiplying thread holds up to two sets of 96 accumulators. Together these fit the SM's 65,536.
constexpr int kComputeRegisters = 232, kLoaderRegisters = 40;

struct Tiling {
  int groups, outputs;          // of a block
  int row_tiles, output_tiles;  // of a cluster
  int stages;
  bool shares_weights;  // and not x

  static Tiling of(const LinearParams& p, int groups, int outputs) {
    Tiling t{groups, outputs, ceil_div(p.rows, groups * kGroupRows), ceil_div(p.outputs, outputs), 0, false};
    t.shares_weights = outputs > t.rows() && t.row_tiles % kClusterBlocks == 0;
    int& shared_tiles = t.shares_weights ? t.row_tiles : t.output_tiles;
    shared_tiles = ceil_div(shared_tiles, +kClusterBlocks);
    t.stages = lesser(kRingBytes / t.stage_bytes(), kMaxStages);
    return t;
  }
  SAMEBITS_INLINE int rows() const { return groups * kGroupRows; }
  SAMEBITS_INLINE int x_box_rows() const { return shares_weights ? rows() : rows() / kClusterBlocks; }
  SAMEBITS_INLINE int weight_box_rows() const { return shares_weights ? outputs / kClusterBlocks : outputs; }
  SAMEBITS_INLINE int stage_bytes() const { return (rows() + outputs) * kChunkBytes; }  // x, then the weights

  // A chunk's time is that of its trips through shared memory, at a row a cycle: in once, and out to each group.
  // A call that leaves half of the SMs to the next one, whose weights then load meanwhile, gains about a fifth.
  int64_t cycles_a_chunk(int clusters) const {
    const int64_t tiles = int64_t{row_tiles} * output_tiles, cycles = 2 * rows() + (1 + groups) * outputs;
    return 2 * tiles <= clusters ? cycles * 4 / 5 : ceil_div<int64_t>(tiles, clusters) * cycles;
  }

  // Calls body(first row, first output) for each of this block's tiles.
  template <class Body>
  SAMEBITS_DEVICE void for_each_tile(Body body) const {
    const int band_tiles = kBandRowTiles * output_tiles;
    for (int tile = blockIdx.x / kClusterBlocks; tile < row_tiles * output_tiles; tile += gridDim.x / kClusterBlocks) {
      const int top = tile / band_tiles * kBandRowTiles, height = lesser(row_tiles - top, +kBandRowTiles);
      const int place = tile % band_tiles, member = blockIdx.x % kClusterBlocks;
      int row = top + place % height, column = place / height;
      shares_weights ? row = row* kClusterBlocks + member : column = column * kClusterBlocks + member;
      body(row * rows(), column * outputs);
    }
  }
};

struct Maps {
  CUtensorMap x, weight;
};

// The stages follow this struct.
struct alignas(kHeaderBytes) Ring : RingBarriers<kMaxStages> {
  SAMEBITS_DEVICE uint32_t stage(const Tiling& tiling, RingCursor at) const {
    return shared_address(this + 1) + at.stage * tiling.stage_bytes();
  }
};

// One warp's copies of the weights, or of x.
template <bool kWeights>
SAMEBITS_DEVICE void fill_ring(const LinearParams& p, const Tiling& tiling, const CUtensorMap& map, Ring& ring) {
  const bool is_shared = tiling.shares_weights == kWeights;
  const int rows = kWeights ? tiling.outputs : tiling.rows();
  const int own = is_shared ? blockIdx.x % kClusterBlocks * (rows / kClusterBlocks) : 0;
  const int offset = ((kWeights ? tiling.rows() : 0) + own) * kChunkBytes;
  const uint64_t policy = read_policy(kWeights && tiling.row_tiles == 1);
  RingCursor at;
  tiling.for_each_tile([&](int first_row, int first_output) {
    const int first = (kWeights ? first_output : first_row) + own;
    const auto copy_chunks = [&](auto copy) {
#pragma unroll 1
      for (int byte = 0; byte < 2 * p.inputs; byte += kChunkBytes, at.advance(tiling.stages)) {
        ring.wait_until_empty(at);
        if (!elect_one_lane()) continue;
        arrive_expecting(ring.filled[at.stage], rows * kChunkBytes);
        copy(ring.stage(tiling, at) + offset, ring.filled[at.stage], byte);
      }
    };
    if (is_shared) {
      copy_chunks([&](uint32_t target, MBarrier& filled, int byte) {
        copy_box_to_cluster<kClusterBlocks>(target, filled, map, byte, first, 0, 0);
      });
    } else {
      copy_chunks([&](uint32_t target, MBarrier& filled, int byte) {
        copy_box(target, filled, policy, map, byte, first, 0, 0);
      });
    }
  });
  // The block must outlive the other one's last arrivals at its barriers.
  for (int i = 0; i < tiling.stages; ++i, at.advance(tiling.stages)) ring.wait_until_empty(at);
}

// Adds the next `chunks` stages, which are one slice, to `totals`.
template <class T, int kCount>
SAMEBITS_DEVICE void add_slice(float (&totals)[kCount], const Tiling& tiling, Ring& ring, RingCursor& at, int group,
                               int chunks) {
  float sums[kCount];
  int last_stage = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, at.advance(tiling.stages)) {
    const uint64_t x = swizzled_operand(ring.stage(tiling, at) + group * kGroupRows * kChunkBytes);
    const uint64_t weights = swizzled_operand(ring.stage(tiling, at) + tiling.rows() * kChunkBytes);
    ring.wait_until_filled(at);
    begin_products();
#pragma unroll
    for (int step = 0; step < kInputChunk / 16; ++step)
      wgmma_rows_by_rows<T>(sums, moved_operand(x, 32 * step), moved_operand(weights, 32 * step),
                            step > 0 || chunk > 0);
    commit_products();
    wait_for_products<1>();
    arrive_in_block(ring.emptied[last_stage], lane_id() % kClusterBlocks, chunk > 0 && lane_id() < kClusterBlocks);
    last_stage = at.stage;
  }
  wait_for_products<0>();
  arrive_in_block(ring.emptied[last_stage], lane_id() % kClusterBlocks, lane_id() < kClusterBlocks);
  pin_registers(sums);
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
}

// A warp's 16 rows. Four threads swap their pairs of 16 outputs, so that each stores 16 bytes of one of their two rows.
template <class T, int kCount>
SAMEBITS_DEVICE void store_rows(const LinearParams& p, const float (&totals)[kCount], int first_row, int first_output) {
  const int quarter = lane_id() % 4, row = first_row + lane_id() / 4 + quarter / 2 * 8;
  T* const out = p.out.row<T>(lesser(row, p.rows - 1));
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    T pairs[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int output = first_output + 2 * first + i / 4 * 8 + 2 * quarter + i % 2;
      pairs[i / 4 + (i & 2)][i % 2] = finish_output<T>(p, lesser(output, p.outputs - 1), totals[first + i]);
    }
    uint32_t words[4];
    memcpy(words, pairs, sizeof words);
    transpose_quad(words);
    Chunk<T> chunk;
    memcpy(&chunk, words, sizeof chunk);
    const int output = first_output + 2 * first + quarter % 2 * 8;
    if (row < p.rows) chunk.store(out + output, p.outputs - output);
  }
}

template <class T, int kOutputs>
__global__ void __launch_bounds__((1 + kMaxGroups) * kWarpGroup, 1)
    wgmma_kernel(const __grid_constant__ LinearParams p, const __grid_constant__ Maps maps, const Tiling tiling) {
  extern __shared__ __align__(kHeaderBytes) char memory[];
  Ring& ring = *reinterpret_cast<Ring*>(memory);
  if (threadIdx.x < kMaxStages) ring.init_stage(threadIdx.x, 2, kClusterBlocks * 4 * tiling.groups);
  fence_async_proxy();
  let_next_kernel_start();
  meet_cluster();

  const int warp = uniform_warp_id() - 4;  // the loaders' group comes first
  if (warp < 0) {
    lower_register_limit<kLoaderRegisters>();
    if (warp == -4) {
      if (!p.constant_weight) wait_for_earlier_kernels();
      fill_ring<true>(p, tiling, maps.weight, ring);
    } else if (warp == -3) {
      wait_for_earlier_kernels();
      fill_ring<false>(p, tiling, maps.x, ring);
    }
  } else {
    raise_register_limit<kComputeRegisters>();
    wait_for_earlier_kernels();
    const int chunks = ceil_div(p.inputs, kInputChunk), slice = chunks_per_slice(p.inputs);
    RingCursor at;
    tiling.for_each_tile([&](int first_row, int first_output) {
      float totals[kOutputs / 2] = {};
      for (int left = chunks; left > 0; left -= slice)
        add_slice<T>(totals, tiling, ring, at, warp / 4, lesser(left, slice));
      store_rows<T>(p, totals, first_row + 16 * warp, first_output);
    });
  }
}

template <int... kOutputs>
bool launch_best(const Backend& backend, const LinearParams& p) {
  const int clusters = backend.sm_count / kClusterBlocks;
  Tiling tiling = Tiling::of(p, 1, 32);
  for (int groups = 1; groups <= kMaxGroups; ++groups) {
    for (const Tiling other : {Tiling::of(p, groups, kOutputs)...}) {
      if (other.cycles_a_chunk(clusters) < tiling.cycles_a_chunk(clusters)) tiling = other;
    }
  }
  Maps maps;
  const int64_t tiles = int64_t{tiling.row_tiles} * tiling.output_tiles;
  if (tiles > INT32_MAX / 2 ||
      !describe_matrix(backend, maps.x, p, p.x.data, p.rows, p.x.strides[0], tiling.x_box_rows()) ||
      !describe_matrix(backend, maps.weight, p, p.weight, p.outputs, p.weight_stride, tiling.weight_box_rows())) {
    return false;
  }
  const Grid grid{kClusterBlocks * lesser<int64_t>(tiles, clusters), (1 + tiling.groups) * kWarpGroup,
                  kHeaderBytes + kRingBytes, Carveout::kLargest, kClusterBlocks};
  const auto launch_type = [&](auto element) {
    using T = decltype(element);
    ((tiling.outputs == kOutputs ? launch_kernel<wgmma_kernel<T, kOutputs>>("linear", backend, grid, p, maps, tiling)
                                 : void()),
     ...);
  };
  p.dtype == DType::kFloat16 ? launch_type(half{}) : launch_type(bfloat16{});
  return true;
}

}  // namespace

bool launch_wgmma(const Backend& backend, const LinearParams& p) {
  return p.aligned && p.x.dims == 1 && launch_best<32, 48, 64, 128, 192>(backend, p);
}

}  // namespace samebits::cuda
