// Moving rows from global into shared memory, 16 bytes at a time.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/views.h"

namespace samebits::cuda {

// Where 16-byte piece `piece` of row `row` lies in a tile. Pieces are permuted within their row, so that the same piece
// of eight consecutive rows, which is what ldmatrix reads at once, covers all 32 banks.
template <int kRowBytes>
SAMEBITS_DEVICE uint32_t swizzled(int row, int piece) {
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);
  return row * kRowBytes + (piece ^ (kRowBytes == 64 ? row >> 1 & 3 : row & 7)) * 16;
}

// How much of the piece at `offset` lies within a row of `row_bytes`.
SAMEBITS_DEVICE int piece_bytes(int row_bytes, int offset) { return lesser(greater(row_bytes - offset, 0), 16); }

struct Piece {
  uint32_t target;
  const void* source;
  int bytes;  // the rest of the 16 are zeros; negative leaves the target alone
};

template <class T>
SAMEBITS_DEVICE void copy_unaligned_piece(const Piece& piece) {
  using Word = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  uint32_t words[4] = {};
#pragma unroll
  for (int byte = 0; byte < 16; byte += sizeof(T)) {
    if (byte < piece.bytes)
      words[byte / 4] |= uint32_t{static_cast<const Word*>(piece.source)[byte / sizeof(T)]} << byte % 4 * 8;
  }
  store_shared_16(piece.target, words);
}

// Copies piece_at(0) to piece_at(kCount - 1), of elements T: asynchronously if each is aligned and whole or empty, and
// at once if not. Alignment picks the loader and nothing else, so it cannot change a result.
template <class T, int kCount, class PieceAt>
SAMEBITS_DEVICE void copy_pieces(bool aligned, PieceAt piece_at, uint64_t policy = read_policy(false)) {
  if (aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (const Piece piece = piece_at(i); piece.bytes >= 0)
        copy_async_under(policy, piece.target, piece.source, piece.bytes == 0);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (const Piece piece = piece_at(i); piece.bytes >= 0) copy_unaligned_piece<T>(piece);
    }
  }
}

}  // namespace samebits::cuda
