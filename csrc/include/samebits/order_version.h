#pragma once

namespace samebits {

// The version of the orders of sums. Two builds with the same number give every op the same bits, on one GPU generation
// or on the CPU. A change to any result's bits raises it.
inline constexpr int kOrderVersion = 5;

}  // namespace samebits
