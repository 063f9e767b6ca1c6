// The mode in which x86's vector arithmetic takes subnormals for zero. Include it after <immintrin.h>.
#pragma once

#include "core/views.h"

namespace samebits::cpu {

// Sets the mode for this thread while it exists. The compiler may move arithmetic past its ends, so that must stand in
// a function that is not inlined.
class Flushing {
 public:
  SAMEBITS_INLINE Flushing() : before_(_mm_getcsr()) { _mm_setcsr(before_ | kFlushResults | kFlushOperands); }
  SAMEBITS_INLINE ~Flushing() { _mm_setcsr(before_); }
  Flushing(const Flushing&) = delete;

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned before_;
};

}  // namespace samebits::cpu
