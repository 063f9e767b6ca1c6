// Moving rows from global into shared memory, 16 bytes at a time.
#pragma once

#include "cuda/common/ptx.cuh"
#include "params/views.h"

namespace samebits::cuda {

// Where 16-byte piece `piece` of row `row` lies in a tile. Pieces are permuted within their row, so that the same piece
// of eight consecutive rows, which is what ldmatrix reads at once, covers all 32 banks.
template <int kRowBytes>
SAMEBITS_DEVICE uint32_t swizzled(int row, int piece) {
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);
  return row * kRowBytes + (piece ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// How much of the piece at `offset` lies within a row of `row_bytes`.
SAMEBITS_DEVICE int piece_bytes(int row_bytes, int offset) { return lesser(greater(row_bytes - offset, 0), 16); }

static __device__ __noinline__ void copy_unaligned_piece(uint32_t target, const void* source, int bytes) {
  uint32_t values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] = i < bytes ? static_cast<const uint8_t*>(source)[i] : 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) store_shared_byte(target + i, values[i]);
}

// Calls body(copy), where copy(target, source, bytes) acts like copy_async_16 at any alignment. Alignment picks the
// loader and nothing else, so it cannot change a result.
template <class Body>
SAMEBITS_DEVICE void with_piece_copier(bool aligned, Body body) {
  if (aligned) {
    body([](uint32_t target, const void* source, int bytes) { copy_async_16(target, source, bytes); });
  } else {
    body([](uint32_t target, const void* source, int bytes) { copy_unaligned_piece(target, source, bytes); });
  }
}

}  // namespace samebits::cuda
