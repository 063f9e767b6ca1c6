// Dot products of bfloat16 rows, in the order of x86's instruction for them, `vdpbf16ps`.
//
// Order of sums: both rows are padded with zeros to a multiple of 32 columns. Columns 2i and 2i + 1 are pair i, which
// goes to partial sum i % 16, a chain of FMAs that takes each pair's odd column first. Those are then added up. Every
// subnormal operand and result counts as zero.
#pragma once

#include "core/cpu/products.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// The counterpart of matrix.h's WideDots, for a panel of bfloat16.
struct PairDots {
  bool on_unit;  // only for AVX-512; otherwise FMAs give the same bits

  void prepare(float* target, const BFloat16* source, int width) const;
  void multiply(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, int width) const;
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
