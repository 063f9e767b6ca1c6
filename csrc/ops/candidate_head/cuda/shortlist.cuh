// The shortlist: low-rank scores of every token, of which only each row's best leave the SM.
//
// A block owns a slab of `up` and streams it in tiles of 128 or 256 tokens. A warp owns 16 tokens of the tile and all
// the pass's rows; up_products.cuh has the order of sums. Every few tiles, the block reads the floors that all blocks
// have found so far (shared_floor.cuh). The scores that reach them join the survivors, which at the end become the
// block's lists.
//
// Where shared floors would come too late, the plan asks for a pilot: this same kernel over the first tile of sampled
// slabs, so its scores have the shortlist's very bits. It writes each warp's maximum.
#pragma once

#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/scores.cuh"
#include "ops/candidate_head/cuda/shared_floor.cuh"
#include "ops/candidate_head/cuda/survivors.cuh"
#include "ops/candidate_head/cuda/up_products.cuh"

namespace samebits::cuda {

// A warp without tokens may still have to multiply for its group. Its scores are then never held.
template <class T, bool kWgmma, UpFormat kFormat, int kRows>
SAMEBITS_DEVICE void score_tile(const CandidateHeadParams& p, UpStream<kFormat, kRows>& stream, Scores<kRows>& scores,
                                int tokens) {
  const int warp = uniform_warp_id();
  const bool live = kWarpTokens * warp < tokens, multiplies = kWgmma ? kWarpTokens * (warp & -4) < tokens : live;
  T scales[2];
  if constexpr (kFormat == UpFormat::kInt8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = *p.up_scale.row<T>(lesser(scores.first_id + 8 * i, p.vocab - 1));
  }
#pragma unroll 1
  for (int chunk = 0; chunk < stream.chunks(); ++chunk) {
    const UpStage stage = stream.acquire(chunk, live);
    if (multiplies) multiply_stage<T, kFormat, kWgmma>(scores.sums[0], stage);
    stream.release();
  }
  if constexpr (kFormat == UpFormat::kInt8) {
#pragma unroll
    for (int i = 0; i < scores.kPerTile; ++i) scores[i] *= widen(scales[i / 2 % 2]);
  }
}

// By the whole block. A score that finds its buffer full waits in its register until a compaction has made room.
template <int kRows>
SAMEBITS_DEVICE void keep_survivors(const Survivors& survivors, Scores<kRows>& scores, int tile_rows) {
  uint32_t waiting[scores.kParts];
#pragma unroll
  for (int part = 0; part < scores.kParts; ++part) {
    uint32_t below = 0;
#pragma unroll
    for (int i = (part + 1) * scores.kPerPart - 1; i >= part * scores.kPerPart; --i) {
      const float2 margins = survivors.margins(scores.row(i / 2 * 2));
      below = __funnelshift_l(__float_as_uint(scores[i] + (i % 2 ? margins.y : margins.x)), below, 1);
    }
    waiting[part] = ~below & scores.held >> part * scores.kPerPart & (1 << scores.kPerPart) - 1;
  }
  scores.held = 0;
  while (true) {
    uint32_t any = 0;
#pragma unroll
    for (int part = 0; part < scores.kParts; ++part) {
      for (uint32_t left = waiting[part]; left != 0; left &= left - 1) {
        const int i = __ffs(left) - 1, index = part * scores.kPerPart + i;
        if (survivors.offer(scores.row(index), candidate_key(scores.pick(part, i), scores.id(index, tile_rows))))
          waiting[part] ^= 1 << i;
      }
      any |= waiting[part];
    }
    if (uniform(!__syncthreads_or(any != 0))) return;
    survivors.compact_full_rows();
    __syncthreads();
  }
}

// Up to 32 rows, the register limit leaves room on the SM for a block of the stage before or after.
template <class T, UpFormat kFormat, int kRows, bool kWgmma>
__global__ void __maxnreg__(kRows < 32   ? 96
                            : kRows < 64 ? 112
                                         : 128)
    shortlist_kernel(const __grid_constant__ CandidateHeadParams p, const __grid_constant__ UpBoxes boxes, bool pilot) {
  extern __shared__ __align__(1024) char shared[];
  const int begin = blockIdx.x * p.launch.blocks / gridDim.x * p.launch.slab;
  const int end = lesser(begin + (pilot ? kNarrowTile : p.launch.slab), p.vocab), tile_rows = p.launch.tile_rows;
  UpStream<kFormat, kRows> stream(p, boxes, shared, begin, end, pilot);
  const Survivors survivors(p, shared);

  let_next_kernel_start();
  touch_arguments(p, *reinterpret_cast<uint32_t*>(shared + p.launch.memory.bins));
  stream.prefetch();
  wait_for_earlier_kernels();
  if (!pilot) survivors.reset();
  stream.start();

  // With many rows a tile's maxima take long: only half of the held tiles give theirs, and none after a pilot.
  const bool shares_floors = kRows == kFirstBucket || p.launch.pilot_tiles == 0;
  constexpr int kSharingTiles = kRows == kFirstBucket ? held_tiles(kRows) : held_tiles(kRows) / 2;
  const int warp = uniform_warp_id(), warps = blockDim.x / kWarp;
  Scores<kRows> scores;
  for (int first = begin, held = 0; first < end; first += tile_rows) {
    const int warp_first = first + kWarpTokens * warp;
    const bool is_whole = warp_first + kWarpTokens <= end;
    scores.begin_tile(warp_first, end);
    score_tile<T, kWgmma>(p, stream, scores, end - first);
    if (pilot || (shares_floors && is_whole && held < kSharingTiles)) {
      scores.each_maximum(p.rows, [&](int row, float maximum) {
        if (!pilot) return raise_group_maximum(p, warp_first, row, maximum);
        p.maxima(row)[blockIdx.x * kHeadWarps + warp] = is_whole ? maximum : NAN;  // which as a floor stops nothing
      });
    }
    if (pilot) return;
    if (++held < scores.kTiles && first + tile_rows < end) continue;
    held = 0;
    if (shares_floors) {
      // The last warps have the fewest tokens.
#pragma unroll 1
      for (int row = 4 * (warps - 1 - warp); row < p.rows; row += 4 * warps)
        survivors.raise_floors(row, read_shared_floors(p, row));
      __syncthreads();
    }
    keep_survivors(survivors, scores, tile_rows);
  }
  survivors.publish(blockIdx.x);
}

template <class T, bool kWgmma, UpFormat kFormat, int kRows = kWgmma ? kLeastWgmmaBucket : kFirstBucket>
void launch_shortlist_bucket(const Backend& backend, const CandidateHeadParams& p, bool pilot) {
  if constexpr (kRows < kLastBucket) {
    if (p.launch.rows > kRows) return launch_shortlist_bucket<T, kWgmma, kFormat, 2 * kRows>(backend, p, pilot);
  }
  Grid grid{pilot ? p.launch.pilot_tiles : p.launch.blocks,
            (pilot ? kNarrowTile : p.launch.tile_rows) / kWarpTokens * kWarp, p.launch.memory.bytes};
  grid.carveout = Carveout::kLargest;
  UpBoxes boxes{};
  boxes.usable = p.up_aligned && describe_rows(backend, boxes.map, p.up.data, UpChunk(kFormat).row_bytes(p.rank),
                                               {{p.vocab, p.up.stride}, {1, 0}, {1, 0}}, kUpChunkBytes, kWarpTokens);
  launch_kernel<shortlist_kernel<T, kFormat, kRows, kWgmma>>(kHeadOp, backend, grid, p, boxes, pilot);
}

template <class T, bool kWgmma>
void launch_shortlist(const Backend& backend, const CandidateHeadParams& p, bool pilot) {
  if (p.format == UpFormat::kPlain) return launch_shortlist_bucket<T, kWgmma, UpFormat::kPlain>(backend, p, pilot);
  if (p.format == UpFormat::kInt8) return launch_shortlist_bucket<T, kWgmma, UpFormat::kInt8>(backend, p, pilot);
  launch_shortlist_bucket<T, kWgmma, UpFormat::kInt4>(backend, p, pilot);
}

}  // namespace samebits::cuda
