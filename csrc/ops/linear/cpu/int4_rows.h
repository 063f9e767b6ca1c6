// A few bfloat16 rows times int4 weights that never leave the registers, in pairs.h's order of sums.
#pragma once

#include "core/cpu/products.h"
#include "ops/linear/params.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// The most rows whose sums fit in the registers. The portable code has no such kernel.
inline constexpr int kMostInt4Rows = kIsa == Isa::kAvx512 ? 6 : kIsa == Isa::kAvx2 ? 2 : 0;

// The dot products of all rows with the tile of outputs from `first`, over a slice. It declines, and returns false, if
// the slice is not whole chunks, or has a zero or extreme scale or a zero point that is not a code.
bool multiply_int4_rows(PanelRow* dots, const LinearParams& p, int first, Span slice);

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
