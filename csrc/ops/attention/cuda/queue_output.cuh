// The queue kernel's output. A consumer warp leaves it in shared memory, and stores whole rows from there.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/queue_shape.cuh"

namespace samebits::cuda {

// A warp stores `count` rows of a pass from `first` on, up to 16, which lie in a panel at `staging`.
template <class S>
SAMEBITS_DEVICE void store_staged_rows(const AttentionParams& p, const Pass& pass, uint32_t staging, int first,
                                       int count, int first_column) {
  using T = typename S::Element;
  using Layout = typename S::template Wide<kValues>;
  constexpr int kPieces = S::kGroupColumns / 8, kRowsAtOnce = kWarp / kPieces, kBatch = 16 / kRowsAtOnce;
  const Unit& unit = pass.unit;
  const int column = first_column + lane_id() % kPieces * 8, folded = unit.first + first + lesser(lane_id(), count - 1);
  const T* own =
      RowIndex::of_folded(p, unit.sequence.batch, unit.sequence.first_row, pass.kv_head, folded).in<T>(p.out);
  const auto piece_of = [&](int row) {
    return load_shared_16(staging + Layout::offset_of((first + row) % kShortRowTile, lane_id() % kPieces));
  };
  const auto target_of = [&](int row) {
    return reinterpret_cast<T*>(__shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(own), row)) + column;
  };
  if (!p.aligned_out) {
#pragma unroll 1
    for (int done = 0; done < count; done += kRowsAtOnce) {
      const int row = done + lane_id() / kPieces;
      const uint4 piece = piece_of(row);
      Chunk<T> chunk;
      memcpy(&chunk, &piece, sizeof chunk);
      chunk.store(target_of(row), row < count ? p.cache.v.width - column : 0);
    }
    return;
  }
  uint4 pieces[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) pieces[i] = piece_of(i * kRowsAtOnce + lane_id() / kPieces);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int row = i * kRowsAtOnce + lane_id() / kPieces;
    store_global_16_if((row < count) & (column < p.cache.v.width), target_of(row), pieces[i]);
  }
}

}  // namespace samebits::cuda
