// A cache line of a row is 16 pairs, one for each partial sum. pairs.h has the order of sums.
#include "core/cpu/pairs.h"

#include "core/cpu/tiles.h"
#include "core/cpu/unit_check.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {
namespace {

constexpr int kLine = 2 * kVec;

SAMEBITS_INLINE Reg load_pairs(const BFloat16* source) { return load_reg(reinterpret_cast<const float*>(source)); }

SAMEBITS_INLINE Reg load_again(const BFloat16* source) {
  using Unaligned = float __attribute__((vector_size(sizeof(Reg)), aligned(1), may_alias));
  return *reinterpret_cast<const volatile Unaligned*>(source);
}

// A line takes kSteps steps. Each multiplies the operand() of a line of x, which is stored, by that of a panel's line.
struct OnFma {
  static constexpr int kSteps = 2;
  SAMEBITS_INLINE static Reg operand(Reg pairs, int step) { return step == 0 ? odd_halves(pairs) : even_halves(pairs); }
  SAMEBITS_INLINE static Reg multiply_add(Reg a, Reg b, Reg c) { return flushing_fma(a, b, c); }
};

#if defined(SAMEBITS_ISA_AVX512)
struct OnUnit {
  static constexpr int kSteps = 1;
  SAMEBITS_INLINE static Reg operand(Reg pairs, int) { return pairs; }
  SAMEBITS_INLINE static Reg multiply_add(Reg a, Reg b, Reg c) { return dot_pairs(a, b, c); }
};
#else
using OnUnit = OnFma;
#endif

// The columns past a row's last whole line, and zeros.
__attribute__((noinline)) void copy_tail(BFloat16* line, const BFloat16* row, int width) {
  std::memset(line, 0, kLine * sizeof *line);
  std::memcpy(line, row + width / kLine * kLine, width % kLine * sizeof *line);
}

template <class On>
void prepare_row(float* target, const BFloat16* source, int width) {
  const auto prepare_line = [&](const BFloat16* line) {
    SAMEBITS_UNROLL for (int step = 0; step < On::kSteps; ++step, target += kVec) {
      SAMEBITS_UNROLL for (int i = 0; i < kVec; i += kRegLanes) {
        spill(target + i, On::operand(load_pairs(line + 2 * i), step));
      }
    }
  };
  for (int c = 0; c + kLine <= width; c += kLine) prepare_line(source + c);
  if (width % kLine == 0) return;
  BFloat16 tail[kLine];
  copy_tail(tail, source, width);
  prepare_line(tail);
}

// sums[r][i] += row r of x * pairs_at(i)
template <class On, int kRows, int kWidth, class PairsAt>
SAMEBITS_INLINE void line_step(Reg (&sums)[kRows][kWidth], const float* x, PairsAt pairs_at) {
  SAMEBITS_UNROLL for (int step = 0; step < On::kSteps; ++step) {
    Reg rights[kWidth];
    SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) {
      // A tall tile has no registers in which to keep a line from one step to the next.
      rights[i] = On::operand(kRows > 1 ? load_again(pairs_at(i)) : load_pairs(pairs_at(i)), step);
    }
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Reg left = in_register(load_reg(x + step * kVec + r * std::extent_v<WideRow>));
      SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) sums[r][i] = On::multiply_add(left, rights[i], sums[r][i]);
    }
  }
}

// With registers narrower than a Vec, each takes its own pass over the columns. One row would then have too few
// chains to hide their latency, so it takes two at once.
template <int kRows>
struct Tile {
  static constexpr int kWidth = tile_width(kRows), kParts = kRows == 1 && kRegs == 2 ? 2 : 1;

  Vec dots[kRows * kWidth];
  BFloat16 tails[kWidth][kLine];
};

// Fills the registers from `first` on of each of the tile's dots.
template <class On, int kRows>
SAMEBITS_INLINE void dot_pass(Tile<kRows>& tile, int first, const float* x, const void* const* rows, int width,
                              const void* const* upcoming) {
  constexpr int kWidth = Tile<kRows>::kWidth, kParts = Tile<kRows>::kParts;
  constexpr int kAhead = greater(kWidth * kParts / kRegs, 1);  // this pass's share of the rows to prefetch
  const int64_t lines = width / kLine, first_lane = first * kRegLanes;
  const BFloat16* starts[kWidth];
  SAMEBITS_UNROLL for (int i = 0; i < kWidth; ++i) starts[i] = static_cast<const BFloat16*>(rows[i]) + 2 * first_lane;
  Reg sums[kParts][kRows][kWidth] = {};
  const auto add_line = [&](int64_t line, auto line_of) __attribute__((always_inline)) {
    SAMEBITS_UNROLL for (int part = 0; part < kParts; ++part) {
      line_step<On>(sums[part], x + first_lane + line * On::kSteps * kVec + part * kRegLanes,
                    [&](int i) { return line_of(i) + 2 * part * kRegLanes; });
    }
  };
  for (int64_t line = 0; line < lines; ++line) {
    SAMEBITS_UNROLL for (int i = 0; i < kAhead; ++i) prefetch(upcoming[first * kWidth / kRegs + i], line * kCacheLine);
    add_line(line, [&](int i) { return starts[i] + line * kLine; });
  }
  if (width % kLine != 0) add_line(lines, [&](int i) { return tile.tails[i] + 2 * first_lane; });
  SAMEBITS_UNROLL for (int part = 0; part < kParts; ++part) {
    SAMEBITS_UNROLL for (int i = 0; i < kRows * kWidth; ++i) {
      tile.dots[i].regs[first + part] = sums[part][i / kWidth][i % kWidth];
    }
  }
}

// Where a tile's passes share a function, GCC 12 spills their sums.
template <class On, int kRows>
__attribute__((noinline)) void dot_pass_apart(Tile<kRows>& tile, int first, const float* x, const void* const* rows,
                                              int width, const void* const* upcoming) {
  dot_pass<On>(tile, first, x, rows, width, upcoming);
}

template <class On, int kRows>
__attribute__((noinline)) void dot_group(PanelRow* dots, const float* x, const Panel& panel, int width,
                                         Prefetcher prefetcher) {
  constexpr int kWidth = Tile<kRows>::kWidth, kParts = Tile<kRows>::kParts;
  for (int64_t first = panel.span.begin, end = panel.span.end; first < end; first += kWidth) {
    Tile<kRows> tile;
    const void *const *rows = panel.rows + first, *const *upcoming = prefetcher.take(kWidth);
    for (int i = 0; width % kLine != 0 && i < kWidth; ++i) {
      copy_tail(tile.tails[i], static_cast<const BFloat16*>(rows[i]), width);
    }
    if constexpr (kParts == kRegs) {
      dot_pass<On>(tile, 0, x, rows, width, upcoming);
    } else {
      for (int part = 0; part < kRegs; ++part) dot_pass_apart<On>(tile, part, x, rows, width, upcoming);
    }
    alignas(64) float results[round_up(kRows * kWidth, kRegLanes)];
    sum_each<FlushingAdd>(tile.dots, results);
    SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) std::memcpy(dots[r] + first, results + r * kWidth, 4 * kWidth);
  }
}

}  // namespace

void PairDots::prepare(float* target, const BFloat16* source, int width) const {
  on_unit ? prepare_row<OnUnit>(target, source, width) : prepare_row<OnFma>(target, source, width);
}

void PairDots::multiply(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, int width) const {
  const Flushing flushing;
  for_each_dot_group(rows, panel, [&](int first, auto count, const Panel& whole, const Prefetcher& prefetcher) {
    constexpr int kRows = decltype(count)::value;
    on_unit ? dot_group<OnUnit, kRows>(dots + first, x[first], whole, width, prefetcher)
            : dot_group<OnFma, kRows>(dots + first, x[first], whole, width, prefetcher);
  });
}

}  // namespace SAMEBITS_ISA

#if defined(SAMEBITS_ISA_AVX512)
bool bfloat16_unit_is_exact() {
  return equals_flushing_fmas([](Reg a, Reg b, Reg c) { return dot_pairs(a, b, c); });
}
#endif

}  // namespace samebits::cpu
