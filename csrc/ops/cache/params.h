#pragma once

#include "core/backends.h"
#include "core/views.h"

namespace samebits {

// Bounds slots, rows and key starts, so that their sums and differences stay within an int.
inline constexpr int kMaxPositions = 1 << 28;
inline constexpr float kFloat8Max = 448.0f;

// A token's place. A contiguous cache is a pool with one page per sequence.
struct Place {
  int page = -1;  // negative: nowhere
  int offset = 0;
};

// A place whose page is as the block table has it, unchecked.
struct PendingPlace {
  IndexWords page = {~0u, 0};
  int offset = 0;
};

// The keys or the values.
struct CacheSide {
  HeadRows rows;
  HeadRows scales;  // float; null means 1; a stride is 0 where the scale is shared
  int width = 0;    // the head size
  bool token_scales = false;

  SAMEBITS_INLINE float* scale_address(Place place, int head) const {
    return scales.row<float>(place.page, head, place.offset);
  }
  // The part of the scale that a head's tokens share.
  SAMEBITS_INLINE float head_scale(int head) const {
    return scales && !token_scales ? *scale_address({0, 0}, head) : 1.0f;
  }
};

struct CacheView {
  DType dtype;
  CacheSide k, v;
  Indices block_table;
  Divisor page_size, heads;
  int pages;
  int capacity;  // slots per sequence

  SAMEBITS_INLINE int widest() const { return greater(k.width, v.width); }

  // `slot` is below the capacity, or negative for nowhere. Nothing here uses the table's entry, so a kernel can look up
  // now and wait later.
  SAMEBITS_INLINE PendingPlace look_up(int sequence, int slot) const {
    if (!block_table) return {{slot < 0 ? ~0u : static_cast<uint32_t>(sequence), 0}, slot};
    if (slot < 0) return {};
    return {block_table.words_at(static_cast<unsigned>(sequence), static_cast<unsigned>(slot / page_size)),
            slot % page_size};
  }
  SAMEBITS_INLINE Place bounded(PendingPlace place) const {
    const bool in_pool = place.page.high == 0 && place.page.low < static_cast<uint32_t>(pages);
    return in_pool ? Place{static_cast<int>(place.page.low), place.offset} : Place{};
  }
  SAMEBITS_INLINE Place place_of(int sequence, int64_t slot) const {
    return slot >= 0 && slot < capacity ? bounded(look_up(sequence, static_cast<int>(slot))) : Place{};
  }
  // `slot` is page * page_size + offset.
  SAMEBITS_INLINE Place place_in_pool(int64_t slot) const {
    if (slot < 0 || slot >= int64_t{pages} * page_size) return {};
    return {static_cast<int>(slot / page_size.value), static_cast<int>(slot % page_size.value)};
  }
};

// The last i in [0, count) with start(i) <= value, or 0. Ends, and stays in range, even if `start` is not sorted. The
// number of steps depends on `count` alone, so a warp stays together.
template <class Start>
SAMEBITS_INLINE int last_start_at_or_before(int count, int64_t value, Start start) {
  int low = 0;
  for (int left = count; left > 1; left -= left / 2) low += start(low + left / 2) <= value ? left / 2 : 0;
  return low;
}

struct KvWriteParams {
  DType dtype;  // of k and v
  CacheView cache;
  HeadRows k, v;
  Positions positions;
  Indices slots, row_offsets;
  int batch, rows;  // of k and v
  int sequences;

  SAMEBITS_INLINE Place destination(int b, int row) const {
    int sequence = b, first_row = 0;
    if (row_offsets) {
      sequence = last_start_at_or_before(sequences, row, [&](int i) { return row_offsets.at(i); });
      first_row = clamp_to_int(row_offsets.at(sequence), 0, rows);
      if (sequences == 0 || row < first_row || row >= row_offsets.at(sequence + 1)) return {};
    }
    if (!slots) return cache.place_of(sequence, positions.at(b, row, sequence, row - first_row));
    return cache.place_in_pool(slots.at(b, row));
  }
};

// The scale that takes a token's largest finite magnitude to the top of the float8 range. Never zero or subnormal.
SAMEBITS_INLINE float token_scale_for(float largest) { return greater(largest / kFloat8Max, 1.17549435e-38f); }

struct KvAcceptParams {
  CacheView cache;
  Indices starts, path;
  int batch, path_length;
  int element_bytes;

  // Moves the bytes `first`, `first + step`, ... of every accepted token of one head. A node is never ahead of its
  // depth, so going from the root down overwrites nothing that is still to be moved.
  SAMEBITS_INLINE void move_path(const CacheSide& side, int sequence, int head, int first, int step) const {
    const int64_t start = clamp_to_int(starts.at(sequence), -kMaxPositions, kMaxPositions);
    for (int depth = 0; depth < path_length; ++depth) {
      const int node = clamp_to_int(path.at(sequence, depth), -1, 2 * kMaxPositions);
      if (node < 0) return;
      const Place from = cache.place_of(sequence, start + node), to = cache.place_of(sequence, start + depth);
      if (node == depth || from.page < 0 || to.page < 0) continue;
      char* bytes = static_cast<char*>(side.rows.data);
      const char* source = bytes + side.rows.offset(from.page, head, from.offset) * element_bytes;
      char* target = bytes + side.rows.offset(to.page, head, to.offset) * element_bytes;
      for (int i = first; i < side.width * element_bytes; i += step) target[i] = source[i];
      if (side.token_scales && first == 0) *side.scale_address(to, head) = *side.scale_address(from, head);
    }
  }
};

SAMEBITS_DECLARE_LAUNCHERS(KvWriteParams)
SAMEBITS_DECLARE_LAUNCHERS(KvAcceptParams)

}  // namespace samebits
