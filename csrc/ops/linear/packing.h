// How a quantised matrix is stored: in the order in which tensor cores take it, and the same on every device.
//
// A block is 64 outputs (a tile) by 64 inputs (a chunk). It holds four fragments of 16 outputs, one after another.
// Thread 4g + t of a warp owns outputs g and g + 8 of a fragment, and of every 8 inputs the pair 2t, 2t + 1.
//
//   int4:   a fragment is [thread][word w]. Nibbles r and r + 4 of a word are the pair at input 32 * (r / 2) + 8w + 2t,
//           of output g + 8 * (r % 2).
//   float8: a fragment is [half h][thread][word w]. A word is the pair at input 32h + 8w + 2t, of output g and then of
//           output g + 8.
//
// Each tile has a record of scales for each group of inputs. Word 8 * fragment + g of its first 32, and of its second
// 32 if it has them, belongs to a thread's two outputs.
//
//   int4:   the first word is their scales, and the second their zero points, in x's type. With no second, these are 8.
//   float8: the first word is the scale of output g, and the second that of g + 8. A record of 16 bytes holds one scale
//           for the whole tile.
//
// MXFP4 is stored as int4 is without zero points. Its nibbles are e2m1 numbers.
//
// Beyond the matrix's edges, codes and scales stand for zeros.
#pragma once

#include "core/views.h"
#include "samebits/linear.h"

namespace samebits {

inline constexpr int kInputChunk = 64;  // in 16 bits, 128 bytes of a row: one cache line, and one swizzle period
inline constexpr int kFragment = 16;    // outputs on the long side of one warp's tensor-core step
inline constexpr int kPackedTile = 64;
inline constexpr int kWholeTileRecord = 16, kShortRecord = 128, kLongRecord = 256;

SAMEBITS_INLINE constexpr bool has_nibbles(WeightFormat format) {
  return format == WeightFormat::kInt4 || format == WeightFormat::kMxfp4;
}

// Of one fragment and one chunk.
SAMEBITS_INLINE constexpr int fragment_bytes(WeightFormat format) {
  return kFragment * kInputChunk * (format == WeightFormat::kDense ? 16 : has_nibbles(format) ? 4 : 8) / 8;
}
SAMEBITS_INLINE constexpr int block_bytes(WeightFormat format) {
  return kPackedTile / kFragment * fragment_bytes(format);
}

struct PackedWeight {
  const char* codes;
  const char* scales;
  int tiles, chunks, groups;
  int group_shift;  // a group is 2^group_shift halves of a chunk
  int record_bytes;

  SAMEBITS_INLINE const char* block(WeightFormat format, int tile, int chunk) const {
    return codes + (int64_t{tile} * chunks + chunk) * block_bytes(format);
  }
  SAMEBITS_INLINE const char* record(int tile, int half_chunk) const {
    return scales + (int64_t{tile} * groups + (half_chunk >> group_shift)) * record_bytes;
  }
  // Where the two words of outputs 16 * fragment + g and + 8 lie in a record. One that is absent repeats the first.
  SAMEBITS_INLINE int first_word(int fragment, int g) const {
    return record_bytes == kWholeTileRecord ? 0 : 4 * (8 * fragment + g);
  }
  SAMEBITS_INLINE int second_word(int fragment, int g) const {
    return first_word(fragment, g) + (record_bytes == kLongRecord ? kShortRecord : 0);
  }
};

}  // namespace samebits
