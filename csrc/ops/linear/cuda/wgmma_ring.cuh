// The wgmma kernel's place in the matrix, and its producers: one warp for the weights and one for x.
#pragma once

#include "core/cuda/cluster.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

struct WgmmaMaps {
  CUtensorMap x, weight, out;
  bool has_out;
};

// The stages follow this struct.
struct alignas(kWgmmaHeaderBytes) WgmmaRing : RingBarriers<kMaxWgmmaStages> {
  MBarrier turn;  // ends once earlier kernels have, since the wait for them cannot be polled
  MBarrier mail;  // counts the bytes of the first half's total
  uint32_t sink;

  SAMEBITS_DEVICE uint32_t memory() const { return shared_address(this + 1); }
  SAMEBITS_DEVICE uint32_t stage(const WgmmaTiling& tiling, RingCursor at) const {
    return memory() + at.stage * tiling.stage_bytes;
  }
};

SAMEBITS_DEVICE int log2_of(int power_of_two) { return __ffs(power_of_two) - 1; }

// A block's share of its cluster's work. Ranks count row blocks first, then output blocks, then parts of the split.
struct BlockPlace {
  int rank, row_block, output_block, part;
  int first_chunk, end_chunk, slice_chunks, rows;

  SAMEBITS_DEVICE explicit BlockPlace(const LinearParams& p) {
    const WgmmaTiling& t = p.tiling;
    rank = blockIdx.x & (t.cluster_blocks() - 1);
    row_block = rank & (t.row_blocks - 1);
    output_block = rank >> log2_of(t.row_blocks) & (t.output_blocks - 1);
    part = rank >> log2_of(t.sharers());
    rows = p.rows;
    slice_chunks = chunks_per_slice(p.inputs);
    const int part_chunks = (kMaxSlices >> log2_of(t.split)) * slice_chunks;
    first_chunk = part * part_chunks;
    end_chunk = lesser(first_chunk + part_chunks, ceil_div(p.inputs, kInputChunk));
  }

  SAMEBITS_DEVICE static int first_tile(const WgmmaTiling& t) { return blockIdx.x >> log2_of(t.cluster_blocks()); }

  // The first row and the first output of this block's part of a cluster's tile.
  SAMEBITS_DEVICE int2 corner(const WgmmaTiling& t, int tile) const {
    const int top = tile / t.band_tiles * kBandRowTiles, place = tile % t.band_tiles;
    const bool is_last = top + kBandRowTiles > t.row_tiles;
    const int column = is_last ? place / t.last_band_rows : place / unsigned{kBandRowTiles};
    const int row = top + place - column * (is_last ? t.last_band_rows : kBandRowTiles);
    // The last tile moves back to lie inside x. Rows that two tiles share are stored twice, with the same bits.
    return {lesser((row * t.row_blocks + row_block) * t.live_rows, rows - t.live_rows),
            (column * t.output_blocks + output_block) * t.outputs()};
  }

  // Calls body(first row, first output) for each of this block's tiles.
  template <class Body>
  SAMEBITS_DEVICE void for_each_tile(const WgmmaTiling& t, Body body) const {
#pragma unroll 1
    for (int tile = first_tile(t); tile < t.row_tiles * t.output_tiles; tile += t.clusters) {
      const int2 first = corner(t, tile);
      body(first.x, first.y);
    }
  }
};

// A producer is one thread, and its loop is the limit for small tiles: each instruction in it costs about 5 cycles.
//
// copier_for(first row, first output) gives a tile's copy(stage, barrier, chunk, is_pair), which brings `bytes` for
// one chunk or for each of two. No stage holds chunks of two slices. `before_first` runs just before the first copy,
// with all of the loop's set-up behind it.
template <class BeforeFirst, class CopierFor>
SAMEBITS_DEVICE void fill_ring(const WgmmaTiling& t, const BlockPlace& place, WgmmaRing& ring, int bytes,
                               BeforeFirst before_first, CopierFor copier_for) {
  RingCursor at;
  bool is_first = true;
  place.for_each_tile(t, [&](int first_row, int first_output) {
    const auto copy = copier_for(first_row, first_output);
#pragma unroll 1
    for (int chunk = place.first_chunk; chunk < place.end_chunk;) {
      const int end = lesser(chunk + place.slice_chunks, place.end_chunk);
#pragma unroll 1
      do {
        const int chunks = lesser(end - chunk, t.stage_chunks);
        ring.wait_until_empty(at);
        arrive_expecting(ring.filled[at.stage], bytes * chunks);
        if (is_first) before_first(), is_first = false;
        copy(ring.stage(t, at), ring.filled[at.stage], chunk, chunks > 1);
        chunk += chunks;
        at.advance(t.stages);
      } while (chunk < end);
    }
  });
  // Not sooner: the next call's prefetch then queues behind this one's last reads, and fills the gap between the two.
  let_next_kernel_start();
  // The block must outlive the other blocks' last arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; t.sharers() > 1 && i < t.stages; ++i, at.advance(t.stages)) ring.wait_until_empty(at);
}

// The blocks of a cluster that need the same boxes. Their ranks are `step` apart.
struct Sharers {
  int count, step;
};

// One operand's boxes, at `offset` in each chunk of a stage. Its sharers fetch them in turns, each for all.
// row_of(first row, first output) is where a tile's boxes start.
template <class BeforeFirst, class RowOf>
SAMEBITS_DEVICE void fill_with_boxes(const WgmmaTiling& t, const BlockPlace& place, WgmmaRing& ring,
                                     const CUtensorMap& map, uint64_t policy, Sharers sharers, int offset, int bytes,
                                     BeforeFirst before_first, RowOf row_of) {
  if (sharers.count == 1) {
    return fill_ring(t, place, ring, bytes, before_first, [&](int first_row, int first_output) {
      return [&, row = row_of(first_row, first_output)](uint32_t stage, MBarrier& filled, int chunk, bool is_pair) {
        copy_box(stage + offset, filled, policy, map, chunk * kInputChunk, row);
        if (is_pair) copy_box(stage + offset + t.chunk_bytes, filled, policy, map, (chunk + 1) * kInputChunk, row);
      };
    });
  }
  const int turn = place.rank >> log2_of(sharers.step) & (sharers.count - 1);
  int blocks = 0;
#pragma unroll 1
  for (int i = 0; i < sharers.count; ++i) blocks |= 1 << (place.rank + (i - turn) * sharers.step);
  fill_ring(t, place, ring, bytes, before_first, [&](int first_row, int first_output) {
    return [&, row = row_of(first_row, first_output)](uint32_t stage, MBarrier& filled, int chunk, bool is_pair) {
      const int own = (turn - chunk) & (sharers.count - 1);
      if (own <= is_pair)
        multicast_box(stage + offset + own * t.chunk_bytes, filled, policy, blocks, map, (chunk + own) * kInputChunk,
                      row);
    };
  });
}

SAMEBITS_DEVICE void produce_x(const WgmmaTiling& t, const BlockPlace& place, const CUtensorMap& map, WgmmaRing& ring) {
  const auto take_turn = [&] { wait_for_earlier_kernels(), ring.turn.arrive_if(true); };
  fill_with_boxes(t, place, ring, map, read_policy(false), {t.output_blocks, t.row_blocks}, 0,
                  t.live_rows * kChunkBytes, take_turn, [](int first_row, int) { return first_row; });
}

// A group past the last tile repeats that one; its results are never stored.
SAMEBITS_DEVICE int packed_tile(const LinearParams& p, int first_output, int group) {
  return lesser(first_output / kPackedTile + group, p.packed.tiles - 1);
}

// Until `turn` has ended, asks L2 for the block's first weights. It is only a hint, so they may still change.
template <WeightFormat kFormat>
SAMEBITS_DEVICE void prefetch_weights(const LinearParams& p, const BlockPlace& place, const CUtensorMap& map,
                                      const MBarrier& turn) {
  const WgmmaTiling& t = p.tiling;
  const int2 first = place.corner(t, BlockPlace::first_tile(t));
  const int chunks = lesser(place.end_chunk - place.first_chunk, t.prefetched_chunks);
  if (first.x > 0 || chunks <= 0) return;
  if constexpr (kFormat == WeightFormat::kDense) {
#pragma unroll 1
    for (int i = 0; i < chunks && !turn.has_ended(0); ++i)
      prefetch_box(map, (place.first_chunk + i) * kInputChunk, first.y);
  } else {
#pragma unroll 1
    for (int group = 0; group < t.groups; ++group) {
      const int tile = packed_tile(p, first.y, group);
      const char* records = p.packed.record(tile, 2 * place.first_chunk);
      const char* last_record = p.packed.record(tile, 2 * (place.first_chunk + chunks) - 1);
      prefetch_to_l2(records, last_record - records + p.packed.record_bytes);
      prefetch_to_l2(p.packed.block(kFormat, tile, place.first_chunk), chunks * block_bytes(kFormat));
    }
  }
}

template <WeightFormat kFormat>
SAMEBITS_DEVICE void produce_weights(const LinearParams& p, const BlockPlace& place, const CUtensorMap& map,
                                     WgmmaRing& ring) {
  const WgmmaTiling& t = p.tiling;
  const uint64_t policy = read_policy(t.row_tiles == 1);
  const int x_bytes = t.rows * kChunkBytes;
  if (!p.constant_weight) prefetch_weights<kFormat>(p, place, map, ring.turn);
  const auto take_turn = [&] {
    if (!p.constant_weight) wait_for_earlier_kernels();
  };
  if constexpr (kFormat == WeightFormat::kDense) {
    fill_with_boxes(t, place, ring, map, policy, {t.row_blocks, 1}, x_bytes, t.groups * block_bytes(kFormat), take_turn,
                    [](int, int first_output) { return first_output; });
  } else {
    const int record_bytes = (p.packed.group_shift == 0 ? 2 : 1) * p.packed.record_bytes;
    fill_ring(t, place, ring, t.groups * (block_bytes(kFormat) + record_bytes), take_turn, [&](int, int output) {
      const int tiles[kMaxGroups] = {packed_tile(p, output, 0), packed_tile(p, output, 1)};
      const char* const codes[kMaxGroups] = {p.packed.block(kFormat, tiles[0], 0),
                                             p.packed.block(kFormat, tiles[1], 0)};
      const char* const records[kMaxGroups] = {p.packed.record(tiles[0], 0), p.packed.record(tiles[1], 0)};
      const auto copy_chunk = [=, &p](uint32_t target, MBarrier& filled, unsigned chunk) {
        const unsigned record = (2 * chunk >> p.packed.group_shift) * p.packed.record_bytes;
#pragma unroll
        for (int group = 0; group < kMaxGroups; ++group, target += group_stage_bytes(kFormat)) {
          if (group > 0 && group == p.tiling.groups) break;
          copy_bytes(target, filled, policy, codes[group] + uint64_t{chunk} * block_bytes(kFormat),
                     block_bytes(kFormat));
          copy_bytes(target + block_bytes(kFormat), filled, policy, records[group] + record, record_bytes);
        }
      };
      return [=, &t](uint32_t stage, MBarrier& filled, int chunk, bool is_pair) {
        copy_chunk(stage + x_bytes, filled, chunk);
        if (is_pair) copy_chunk(stage + x_bytes + t.chunk_bytes, filled, chunk + 1);
      };
    });
  }
}

}  // namespace samebits::cuda
