// From packed codes to the 16-bit weights that they stand for, one fragment and one slice at a time.
#pragma once

#include "core/cpu/products.h"
#include "ops/linear/params.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// An odd number of cache lines, like WideRow.
template <class T>
using ExpandedRow = T[kSlice + 2 * kVec];

// Writes the kFragment outputs from `first`, for the whole chunks that hold `slice`. Calls that go through a tile's
// fragments, then its slices and then the tiles find their codes prefetched.
template <class T>
void expand_fragment(ExpandedRow<T>* rows, const LinearParams& p, int first, Span slice);

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
