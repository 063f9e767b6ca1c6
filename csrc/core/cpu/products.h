// The two register-tiled products that linear, attention, MLA and the candidate head are made of. Each multiplies float
// rows in scratch memory by a panel: up to 64 rows of the caller's data, widened in registers.
//
// Order of sums: dot_products() sends column c to partial sum c % 16, a chain of FMAs, then adds those up.
// add_weighted_rows() makes each column one chain over the panel's rows, ascending, which starts at zero and is then
// added to the rescaled total. Neither depends on the shape of a register tile, which follows the row count.
#pragma once

#include "core/cpu/simd/reduce.h"
#include "core/cpu/span.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kPanel = 64;
inline constexpr int kSlice = 1024;  // the widest dot product: a tile's rows stay in L1

// An odd number of cache lines, so that the starts of consecutive rows fall into different sets.
using WideRow = float[kSlice + kVec];
using TotalsRow = float[kSlice / 2 + kVec];
using PanelRow = float[kPanel];  // a number for each row of a panel

struct Panel {
  DType dtype;
  const void* const* rows;  // only those in `span` are used
  Span span;
  // The addresses of the rows that the caller will want next. They are prefetched at an even pace.
  const void* const* upcoming;
};

// dots[r][i] = x[r] . panel row i, over `columns`, which in x lie `x_shift` further on. x is padded with zeros to whole
// Vecs. Entries outside the panel's span may be overwritten. The panel may also be int8.
void dot_products(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, Span columns, int x_shift = 0);

struct RowWeights {
  const PanelRow* weights;
  const float* rescale;
  const Span* seen;  // the panel rows that each row takes, or null if all take the whole span
};

// totals[r] = totals[r] * rescale[r] + the sum of weights[r][i] * panel row i, in `columns`, which in totals lie
// `totals_shift` further on.
void add_weighted_rows(TotalsRow* totals, const RowWeights& weights, int rows, const Panel& panel, Span columns,
                       int totals_shift = 0);

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
