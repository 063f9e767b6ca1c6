// The shortlist: low-rank scores of every token, of which only each row's best leave the SM.
//
// A block owns a slab of `up` and streams it in tiles of 128 or 256 tokens. A warp owns 16 tokens of the tile and all
// the pass's rows; up_products.cuh has the order of sums. The scores that reach their row's floor join the survivors,
// which at the end become the block's lists. With up to 8 rows, the scores of several tiles wait in registers until the
// blocks have found a floor together.
//
// The pilot is this same kernel over the first tile of sampled slabs, so its scores have the shortlist's very bits. It
// writes each warp's maximum.
#pragma once

#include "ops/candidate_head/cuda/kernels.cuh"
#include "ops/candidate_head/cuda/shared_floor.cuh"
#include "ops/candidate_head/cuda/survivors.cuh"
#include "ops/candidate_head/cuda/up_products.cuh"

namespace samebits::cuda {

// One thread's scores of the latest kTiles tiles, the newest first. Of a tile it has two tokens, by two rows of each
// fragment.
template <int kFragments, int kTiles = kFragments == 1 ? 6 : 1>
struct Scores {
  static constexpr int kPerTile = 4 * kFragments, kCount = kTiles * kPerTile;
  float sums[kTiles][kFragments][4] = {};
  uint32_t held = 0;  // bit i is set if score i is a real token's and has not been offered
  int first_id = 0;

  SAMEBITS_DEVICE void begin_tile(int warp_first, int end) {
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) (*this)[i] = i < kPerTile ? 0.0f : (*this)[i - kPerTile];
    first_id = warp_first + lane_id() / 4;
    const uint32_t real = (first_id < end ? 0x33333333 : 0) | (first_id + 8 < end ? 0xCCCCCCCC : 0);
    held = static_cast<uint32_t>(uint64_t{held} << kPerTile) | real >> (32 - kPerTile);
  }

  SAMEBITS_DEVICE float& operator[](int i) { return sums[i / kPerTile][i % kPerTile / 4][i % 4]; }
  SAMEBITS_DEVICE int id(unsigned i, int tile_rows) const {
    return first_id - i / kPerTile * tile_rows + i / 2 % 2 * 8;
  }
  SAMEBITS_DEVICE static int row(unsigned i) { return i % kPerTile / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  // Registers cannot be indexed, so each bit of `i` picks between halves.
  template <int kSpan = 32, int kFirst = 0>
  SAMEBITS_DEVICE float pick(int i) {
    if constexpr (kSpan == 1) {
      return (*this)[kFirst];
    } else if constexpr (kFirst + kSpan / 2 >= kCount) {
      return pick<kSpan / 2, kFirst>(i);
    } else {
      const float low = pick<kSpan / 2, kFirst>(i), high = pick<kSpan / 2, kFirst + kSpan / 2>(i);
      return i & kSpan / 2 ? high : low;
    }
  }

  // Over the warp's tokens of the newest tile, for the row of score i. NaN, which as a floor stops nothing, if it has
  // none.
  SAMEBITS_DEVICE float maximum(int i) {
    const auto real = [&](int j) { return held >> j & 1 ? (*this)[j] : NAN; };
    return warp_max<4>(fmaxf(real(i), real(i + 2)));
  }
};

template <class T, UpFormat kFormat, int kFragments>
SAMEBITS_DEVICE void score_tile(const CandidateHeadParams& p, const char* shared,
                                UpStream<kFormat, 8 * kFragments>& stream, Scores<kFragments>& scores, bool live) {
  T scales[2];
  if constexpr (kFormat == UpFormat::kInt8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = *p.up_scale.row<T>(lesser(scores.first_id + 8 * i, p.vocab - 1));
  }
#pragma unroll 1
  for (int chunk = 0; chunk < stream.chunks(); ++chunk) {
    const UpStage stage = stream.acquire(chunk, live);
    if (live) multiply_stage<T, kFormat>(scores.sums[0], shared, stage);
    stream.release();
  }
  if constexpr (kFormat == UpFormat::kInt8) {
#pragma unroll
    for (int i = 0; i < scores.kPerTile; ++i) scores[i] *= widen(scales[i / 2 % 2]);
  }
}

template <int kFragments>
SAMEBITS_DEVICE void write_pilot_maxima(const CandidateHeadParams& p, Scores<kFragments>& scores) {
#pragma unroll
  for (int pair = 0; pair < 2 * kFragments; ++pair) {
    const int i = pair / 2 * 4 + pair % 2;
    const float maximum = scores.maximum(i);
    if (lane_id() < 4 && scores.row(i) < p.rows) p.maxima(scores.row(i))[blockIdx.x * kHeadWarps + warp_id()] = maximum;
  }
}

// A score that finds its buffer full waits in its register until a compaction has made room. That takes the whole
// block: every other warp joins the barrier at the end of its current tile. With `must_meet`, which all warps give for
// the same tile, a warp joins it regardless, and leaves only when nothing waits.
template <int kFragments>
SAMEBITS_DEVICE void keep_survivors(const Survivors& survivors, Scores<kFragments>& scores, int tile_rows,
                                    bool must_meet) {
  uint32_t waiting = 0;
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i) {
    const float2 least = survivors.least_scores(scores.row(i / 2 * 2));
    if (!(scores[i] < (i % 2 ? least.y : least.x))) waiting |= 1u << i;
  }
  waiting &= scores.held;
  scores.held = 0;
  while (true) {
    for (uint32_t left = waiting; left != 0; left &= left - 1) {
      const int i = __ffs(left) - 1;
      if (survivors.offer(scores.row(i), candidate_key(scores.pick(i), scores.id(i, tile_rows)))) waiting ^= 1u << i;
    }
    if (!must_meet && !survivors.overflowed()) return;
    if (!__syncthreads_or(waiting != 0)) return;
    survivors.compact_full_rows();
    __syncthreads();
  }
}

// The register limit leaves room on the SM for a block of the stage before or after.
template <class T, UpFormat kFormat, int kFragments>
__global__ void __maxnreg__(kFragments < 4                                  ? 96
                            : kFragments < 8 || kFormat == UpFormat::kPlain ? 112
                                                                            : 128)
    shortlist_kernel(const __grid_constant__ CandidateHeadParams p, const __grid_constant__ UpBoxes boxes, bool pilot) {
  extern __shared__ __align__(1024) char shared[];
  const int begin = blockIdx.x * p.launch.blocks / gridDim.x * p.launch.slab;
  const int end = lesser(begin + (pilot ? kNarrowTile : p.launch.slab), p.vocab), tile_rows = p.launch.tile_rows;
  UpStream<kFormat, 8 * kFragments> stream(p, boxes, shared, begin, end, pilot);
  const Survivors survivors(p, shared);

  let_next_kernel_start();
  stream.prefetch();
  wait_for_earlier_kernels();
  if (!pilot) survivors.reset();
  stream.start();
  __syncthreads();

  Scores<kFragments> scores;
  for (int first = begin, tiles = 1; first < end; first += tile_rows, ++tiles) {
    const int warp_first = first + kWarpTokens * warp_id();
    const bool last = first + tile_rows >= end;
    scores.begin_tile(warp_first, end);
    score_tile<T>(p, shared, stream, scores, warp_first < end);
    if (pilot) return write_pilot_maxima(p, scores);
    if constexpr (kFragments == 1) {
      if (warp_first < end) raise_group_maxima(p, warp_first, scores.maximum(0), scores.maximum(1));
      if (!last && tiles % (scores.kCount / scores.kPerTile) != 0) continue;
      // The last warp has the fewest tokens.
      if (threadIdx.x + kWarp >= blockDim.x) survivors.raise_floors(read_shared_floor(p));
      __syncthreads();
    }
    keep_survivors(survivors, scores, tile_rows, kFragments == 1 || stream.in_step() || last);
  }
  survivors.publish(blockIdx.x);
}

template <class T, UpFormat kFormat, int kFragments = 1>
void launch_shortlist_bucket(const Backend& backend, const CandidateHeadParams& p, bool pilot) {
  if constexpr (kFragments < 8) {
    if (p.launch.rows > 8 * kFragments) return launch_shortlist_bucket<T, kFormat, 2 * kFragments>(backend, p, pilot);
  }
  Grid grid{pilot ? p.launch.pilot_tiles : p.launch.blocks,
            (pilot ? kNarrowTile : p.launch.tile_rows) / kWarpTokens * kWarp, p.launch.memory.bytes};
  grid.carveout = Carveout::kLargest;
  UpBoxes boxes{};
  boxes.usable = p.up_aligned && describe_rows(backend, boxes.map, p.up.data, UpChunk(kFormat).row_bytes(p.rank),
                                               {{p.vocab, p.up.stride}, {1, 0}, {1, 0}}, kUpChunkBytes, kWarpTokens);
  launch_kernel<shortlist_kernel<T, kFormat, kFragments>>(kHeadOp, backend, grid, p, boxes, pilot);
}

template <class T>
void launch_shortlist(const Backend& backend, const CandidateHeadParams& p, bool pilot) {
  if (p.format == UpFormat::kPlain) return launch_shortlist_bucket<T, UpFormat::kPlain>(backend, p, pilot);
  if (p.format == UpFormat::kInt8) return launch_shortlist_bucket<T, UpFormat::kInt8>(backend, p, pilot);
  launch_shortlist_bucket<T, UpFormat::kInt4>(backend, p, pilot);
}

}  // namespace samebits::cuda
