// A tile is up to kTileRows float rows by two or four accumulators. products.h has the order of sums.
#include "cpu/kernels/products.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {
namespace {

constexpr int kCacheLine = 64;

constexpr int tile_width(int rows) { return rows <= kWideTileRows ? 4 : 2; }

// Walks Panel::upcoming once in the time that all groups of rows take to walk the panel.
class Prefetcher {
 public:
  Prefetcher(const Panel& panel, int groups) : rows_(panel.upcoming), pace_(kOne / groups) {}

  SAMEBITS_INLINE uintptr_t address(int ahead) const {
    return reinterpret_cast<uintptr_t>(rows_[(place_ / kOne + ahead) % kPanel]);
  }
  SAMEBITS_INLINE void advance(int rows) { place_ += rows * pace_; }

 private:
  static constexpr unsigned kOne = 1 << 16;
  const void* const* rows_;
  unsigned pace_, place_ = 0;
};

SAMEBITS_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3); }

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

template <int kRows, int kWidth>
struct Tile {
  Reg sums[kRows][kWidth] = {};

  // sums[r][i] += left(r) * right(i)
  template <class Left, class Right>
  SAMEBITS_INLINE void add(Left left, Right right) {
    Reg rights[kWidth];
    SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) rights[i] = right(i);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Reg value = left(r);
      SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) sums[r][i] = fma(value, rights[i], sums[r][i]);
    }
  }
};

// With registers narrower than a Vec, each takes its own pass over the columns, and the tile can be that much larger.
template <int kRows, class T>
__attribute__((noinline)) void dot_group(PanelRow* dots, const WideRow* x, const Panel& panel, Span columns,
                                         Prefetcher& shared_prefetcher) {
  constexpr int kWidth = tile_width(kRows);
  const int whole_end = columns.end - columns.size() % kVec;
  Prefetcher prefetcher = shared_prefetcher;
  for (int first = panel.span.begin / kWidth * kWidth; first < panel.span.end; first += kWidth) {
    const T* rows[kWidth];
    uintptr_t upcoming[kWidth];
    alignas(64) float tails[kWidth][kVec];
    SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) {
      rows[i] = static_cast<const T*>(panel.rows[lesser(greater(first + i, panel.span.begin), panel.span.end - 1)]);
      upcoming[i] = prefetcher.address(i);
    }
    prefetcher.advance(kWidth);
    if (whole_end < columns.end) {
      for (int i = 0; i < kWidth; ++i) widen_row(tails[i], rows[i] + whole_end, columns.end - whole_end);
    }
    Vec sums[kRows * kWidth];
    for (int part = 0; part < kRegs; ++part) {
      Tile<kRows, kWidth> tile;
      int64_t c = columns.begin + part * kRegLanes;
      const auto input = [&](int r) { return load_reg(x[r] + c); };
      for (; c < whole_end; c += kVec) {
        SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) prefetch(upcoming[i] + c * sizeof(T));
        tile.add(input, [&](int i) { return load_reg(rows[i] + c); });
      }
      if (whole_end < columns.end) tile.add(input, [&](int i) { return load_reg(tails[i] + part * kRegLanes); });
      SAMEBITS_UNROLL for (int i = 0; i < kRows * kWidth; ++i) sums[i].regs[part] = tile.sums[i / kWidth][i % kWidth];
    }
    alignas(64) float results[round_up(kRows * kWidth, kRegLanes)];
    sum_each(sums, results);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) std::memcpy(dots[r] + first, results + r * kWidth, 4 * kWidth);
  }
  shared_prefetcher = prefetcher;
}

// kWidth registers of columns. A row that does not see a panel row skips it, because zero times NaN is NaN.
template <int kRows, int kWidth, bool kGuarded, class T, class Load>
SAMEBITS_INLINE void weigh_columns(TotalsRow* totals, const RowWeights& w, const Panel& panel, int64_t column,
                                   Prefetcher prefetcher, Load load_columns) {
  Tile<kRows, kWidth> tile;
  for (int64_t i = panel.span.begin; i < panel.span.end; ++i, prefetcher.advance(1)) {
    SAMEBITS_UNROLL for (size_t byte = 0; byte < kWidth * kRegLanes * sizeof(T); byte += kCacheLine) {
      prefetch(prefetcher.address(0) + column * sizeof(T) + byte);
    }
    const T* row = static_cast<const T*>(panel.rows[i]) + column;
    Reg values[kWidth];
    SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) values[c] = load_columns(row + c * kRegLanes);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
      if (kGuarded && w.seen && (i < w.seen[r].begin || i >= w.seen[r].end)) continue;
      const Reg weight = splat_reg(w.weights[r][i]);
      SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) tile.sums[r][c] = fma(weight, values[c], tile.sums[r][c]);
    }
  }
  SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
    SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) {
      float* total = totals[r] + column + c * kRegLanes;
      spill(total, fma(load_reg(total), splat_reg(w.rescale[r]), tile.sums[r][c]));
    }
  }
}

template <int kRows, class T>
__attribute__((noinline)) void weigh_group(TotalsRow* totals, const RowWeights& w, const Panel& panel, Span columns,
                                           const Prefetcher& prefetcher) {
  constexpr int kWidth = tile_width(kRows);
  const auto whole = [](const T* source) { return load_reg(source); };
  int c = columns.begin;
  for (; c + kWidth * kRegLanes <= columns.end; c += kWidth * kRegLanes) {
    w.seen ? weigh_columns<kRows, kWidth, true, T>(totals, w, panel, c, prefetcher, whole)
           : weigh_columns<kRows, kWidth, false, T>(totals, w, panel, c, prefetcher, whole);
  }
  for (; c < columns.end; c += kRegLanes) {
    weigh_columns<kRows, 1, true, T>(totals, w, panel, c, prefetcher, [&](const T* source) {
      return columns.end - c >= kRegLanes ? load_reg(source) : load_first(source, columns.end - c).regs[0];
    });
  }
}

}  // namespace

template <class T>
void dot_products(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, Span columns) {
  Prefetcher prefetcher(panel, ceil_div(rows, kTileRows));
  for_each_group(
      rows, [&](int first, auto count) { dot_group<count(), T>(dots + first, x + first, panel, columns, prefetcher); });
}

template <class T>
void add_weighted_rows(TotalsRow* totals, const RowWeights& w, int rows, const Panel& panel, Span columns) {
  Prefetcher prefetcher(panel, ceil_div(rows, kTileRows));
  for_each_group(rows, [&](int first, auto count) {
    const RowWeights group{w.weights + first, w.rescale + first, w.seen ? w.seen + first : nullptr};
    weigh_group<count(), T>(totals + first, group, panel, columns, prefetcher);
    prefetcher.advance(panel.span.size());
  });
}

template void dot_products<float>(PanelRow*, const WideRow*, int, const Panel&, Span);
template void dot_products<Float16>(PanelRow*, const WideRow*, int, const Panel&, Span);
template void dot_products<BFloat16>(PanelRow*, const WideRow*, int, const Panel&, Span);
template void dot_products<Float8>(PanelRow*, const WideRow*, int, const Panel&, Span);
template void dot_products<int8_t>(PanelRow*, const WideRow*, int, const Panel&, Span);
template void add_weighted_rows<float>(TotalsRow*, const RowWeights&, int, const Panel&, Span);
template void add_weighted_rows<Float16>(TotalsRow*, const RowWeights&, int, const Panel&, Span);
template void add_weighted_rows<BFloat16>(TotalsRow*, const RowWeights&, int, const Panel&, Span);
template void add_weighted_rows<Float8>(TotalsRow*, const RowWeights&, int, const Panel&, Span);

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
