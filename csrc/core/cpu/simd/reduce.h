// Joining a Vec's elements: those 8 apart, then 4, 2 and 1 apart. Several Vecs share the shuffles, in the same order.
#pragma once

#include "core/cpu/simd/vec.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

struct Add {
  SAMEBITS_INLINE static Reg of(Reg a, Reg b) { return a + b; }
};
struct FlushingAdd {
  SAMEBITS_INLINE static Reg of(Reg a, Reg b) { return flushing_add(a, b); }
};
struct Max {
  SAMEBITS_INLINE static Reg of(Reg a, Reg b) { return max(a, b); }
};

// Joins the elements down to those kGap apart. With a gap of 1, element i of the result belongs to vecs[kFirst + i].
template <class Join, int kFirst, int kGap = 1, int kCount>
SAMEBITS_INLINE Reg join_lanes(const Vec (&vecs)[kCount]) {
  if constexpr (kGap == kRegLanes) {
    Vec vec = vecs[kFirst];
    SAMEBITS_UNROLL for (int gap = kRegs / 2; gap > 0; gap /= 2) {
      SAMEBITS_UNROLL for (int i = 0; i < gap; ++i) vec.regs[i] = Join::of(vec.regs[i], vec.regs[i + gap]);
    }
    return vec.regs[0];
  } else {
    // Undoes the interleaving of pair_lanes().
    constexpr int kSecond = kFirst + (kGap == 1 ? 2 : kGap == 2 ? 1 : 2 * kRegLanes / kGap);
    const Reg first = join_lanes<Join, kFirst, 2 * kGap>(vecs);
    Reg second = first, near, far;
    if constexpr (kSecond < kCount) second = join_lanes<Join, kSecond, 2 * kGap>(vecs);
    pair_lanes<kGap>(first, second, near, far);
    return Join::of(near, far);
  }
}

SAMEBITS_INLINE float sum(const Vec& a) { return join_lanes<Add, 0>({a})[0]; }

// `a` must hold no NaN.
SAMEBITS_INLINE float largest_lane(const Vec& a) { return join_lanes<Max, 0>({a})[0]; }

// The sum of each Vec's elements. `sums` needs room for whole registers.
template <class Join = Add, int kFirst = 0, int kCount>
SAMEBITS_INLINE void sum_each(const Vec (&vecs)[kCount], float* sums) {
  spill(sums + kFirst, join_lanes<Join, kFirst>(vecs));
  if constexpr (kFirst + kRegLanes < kCount) sum_each<Join, kFirst + kRegLanes>(vecs, sums);
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
