// How the products cut their work into register tiles, and prefetch.
#pragma once

#include "core/cpu/products.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kCacheLine = 64, kWidestTile = 4;

constexpr int tile_width(int rows) { return rows <= kWideTileRows ? kWidestTile : kWidestTile / 2; }

// Walks Panel::upcoming once in the time that all groups of rows take to walk the panel.
class Prefetcher {
 public:
  Prefetcher(const Panel& panel, int groups) : rows_(panel.upcoming), pace_(kOne / groups) {}

  // The rows to prefetch while one group works on the next `count`.
  SAMEBITS_INLINE const void* const* take(int count) {
    const void* const* rows = rows_ + lesser<unsigned>(place_ / kOne, kPanel - count);
    place_ += count * pace_;
    return rows;
  }

 private:
  static constexpr unsigned kOne = 1 << 16;
  const void* const* rows_;
  unsigned pace_, place_ = 0;
};

SAMEBITS_INLINE void prefetch(const void* row, uintptr_t byte) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + byte));
}

// Cuts rows into the fewest tiles, of even sizes, and calls body(first row, std::integral_constant of the size).
template <int kRows = kTileRows, class Body>
SAMEBITS_INLINE void with_tile_rows(int first, int count, Body body) {
  if constexpr (kRows > 1) {
    if (count < kRows) return with_tile_rows<kRows - 1>(first, count, body);
  }
  body(first, std::integral_constant<int, kRows>());
}
template <class Body>
SAMEBITS_INLINE void for_each_group(int rows, Body body) {
  for (int first = 0, groups = ceil_div(rows, kTileRows), count; groups > 0; first += count, --groups) {
    with_tile_rows(first, count = ceil_div(rows - first, groups), body);
  }
}

// Calls body(first row, size, panel, prefetcher) for each group of rows. Tiles of dot products take whole runs of four
// panel rows, so the span is extended with copies of its ends.
template <class Body>
SAMEBITS_INLINE void for_each_dot_group(int rows, const Panel& panel, Body body) {
  const Span span = panel.span, runs{span.begin / kWidestTile * kWidestTile, round_up(span.end, kWidestTile)};
  const void* padded[kPanel];
  for (int i = runs.begin; runs.size() != span.size() && i < runs.end; ++i) {
    padded[i] = panel.rows[lesser(greater(i, span.begin), span.end - 1)];
  }
  const Panel whole{panel.dtype, runs.size() != span.size() ? padded : panel.rows, runs, panel.upcoming};
  Prefetcher prefetcher(panel, ceil_div(rows, kTileRows));
  for_each_group(rows, [&](int first, auto count) {
    body(first, count, whole, prefetcher);
    prefetcher.take(runs.size());
  });
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
