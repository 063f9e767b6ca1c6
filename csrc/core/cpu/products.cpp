// A tile is up to kTileRows float rows by two or four accumulators. products.h has the order of sums.
#include "core/cpu/products.h"

#include "core/cpu/tiles.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {
namespace {

// sums[r][i] += row r of x * right(i)
template <int kRows, int kWidth, class Right>
SAMEBITS_INLINE void dot_step(Reg (&sums)[kRows][kWidth], const float* x, Right right) {
  Reg rights[kWidth];
  SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) rights[i] = right(i);
  SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
    const Reg left = in_register(load_reg(x + r * std::extent_v<WideRow>));
    SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) sums[r][i] = fma(left, rights[i], sums[r][i]);
  }
}

// The columns past a row's last whole cache line, widened.
using Tail = float[kCacheLine];

template <class T>
__attribute__((noinline)) void widen_tails(Tail* tails, const void* const* rows, int count, Span columns) {
  for (int i = 0; i < count; ++i) widen_row(tails[i], static_cast<const T*>(rows[i]) + columns.begin, columns.size());
}

// With registers narrower than a Vec, each takes its own pass over the columns, and the tile can be that much larger.
template <int kRows, class T>
__attribute__((noinline)) void dot_group(PanelRow* dots, const float* x, const Panel& panel, Span columns,
                                         Prefetcher prefetcher) {
  constexpr int kWidth = tile_width(kRows), kLine = kCacheLine / sizeof(T);
  const Span tail{columns.end - columns.size() % kLine, columns.end};
  for (int64_t first = panel.span.begin, end = panel.span.end; first < end; first += kWidth) {
    alignas(64) Tail tails[kWidth];
    if (tail.size() > 0) widen_tails<T>(tails, panel.rows + first, kWidth, tail);
    const void *const *rows = panel.rows + first, *const *upcoming = prefetcher.take(kWidth);
    Vec dot[kRows * kWidth];
    SAMEBITS_UNROLL for (int part = 0; part < kRegs; ++part) {
      Reg sums[kRows][kWidth] = {};
      int64_t c = columns.begin + part * kRegLanes;
      for (; c < tail.begin; c += kLine) {
        SAMEBITS_UNROLL for (int i = part; i < kWidth; i += kRegs) prefetch(upcoming[i], c * sizeof(T));
        SAMEBITS_UNROLL for (int step = 0; step < kLine; step += kVec) {
          dot_step(sums, x + c + step, [&](int i) { return load_reg(static_cast<const T*>(rows[i]) + c + step); });
        }
      }
      for (; c - part * kRegLanes < tail.end; c += kVec) {
        dot_step(sums, x + c, [&](int i) { return load_reg(tails[i] + (c - tail.begin)); });
      }
      SAMEBITS_UNROLL for (int i = 0; i < kRows * kWidth; ++i) dot[i].regs[part] = sums[i / kWidth][i % kWidth];
    }
    alignas(64) float results[round_up(kRows * kWidth, kRegLanes)];
    sum_each(dot, results);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) std::memcpy(dots[r] + first, results + r * kWidth, 4 * kWidth);
  }
}

// kWidth registers of columns. A row that does not see a panel row skips it, because zero times NaN is NaN.
template <int kRows, int kWidth, bool kGuarded, class T, class Load>
SAMEBITS_INLINE void weigh_columns(float* totals, const RowWeights& w, const Panel& panel, int64_t column,
                                   Prefetcher prefetcher, Load load_columns) {
  Reg sums[kRows][kWidth] = {};
  for (int64_t i = panel.span.begin; i < panel.span.end; ++i) {
    const void* upcoming = *prefetcher.take(1);
    SAMEBITS_UNROLL for (size_t byte = 0; byte < kWidth * kRegLanes * sizeof(T); byte += kCacheLine) {
      prefetch(upcoming, column * sizeof(T) + byte);
    }
    const T* row = static_cast<const T*>(panel.rows[i]) + column;
    Reg values[kWidth];
    SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) values[c] = load_columns(row + c * kRegLanes);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
      if (kGuarded && w.seen && (i < w.seen[r].begin || i >= w.seen[r].end)) continue;
      const Reg weight = splat_reg(w.weights[r][i]);
      SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c] = fma(weight, values[c], sums[r][c]);
    }
  }
  SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
    SAMEBITS_UNROLL for (int c = 0; c < kWidth; ++c) {
      float* total = totals + r * std::extent_v<TotalsRow> + column + c * kRegLanes;
      spill(total, fma(load_reg(total), splat_reg(w.rescale[r]), sums[r][c]));
    }
  }
}

template <int kRows, class T>
__attribute__((noinline)) void weigh_group(float* totals, const RowWeights& w, const Panel& panel, Span columns,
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

void dot_products(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, Span columns, int x_shift) {
  for_each_dot_group(rows, panel, [&](int first, auto count, const Panel& whole, const Prefetcher& prefetcher) {
    const auto multiply = [&](auto stored) {
      dot_group<decltype(count)::value, decltype(stored)>(dots + first, x[first] + x_shift, whole, columns, prefetcher);
    };
    panel.dtype == DType::kInt8 ? multiply(int8_t{}) : with_stored(panel.dtype, multiply);
  });
}

void add_weighted_rows(TotalsRow* totals, const RowWeights& w, int rows, const Panel& panel, Span columns,
                       int totals_shift) {
  Prefetcher prefetcher(panel, ceil_div(rows, kTileRows));
  for_each_group(rows, [&](int first, auto count) {
    const RowWeights group{w.weights + first, w.rescale + first, w.seen ? w.seen + first : nullptr};
    with_stored(panel.dtype, [&](auto stored) {
      weigh_group<decltype(count)::value, decltype(stored)>(totals[first] + totals_shift, group, panel, columns,
                                                            prefetcher);
    });
    prefetcher.take(panel.span.size());
  });
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
