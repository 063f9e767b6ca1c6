// The vector interface's functions over arrays, for tests/ops/test_cpu_math.py. Counts are multiples of 16.
#include "core/cpu/simd/math.h"
#include "core/cpu/unit_check.h"

namespace samebits::cpu {

#define PROBE(name, In, Out, step, statement)                \
  extern "C" void name(Out* y, const In* x, int64_t count) { \
    for (int64_t i = 0; i < count; i += step) statement;     \
  }

PROBE(probe_exp2, float, float, kVec, store(y + i, exp2(load(x + i))))
PROBE(probe_tanh, float, float, kVec, store(y + i, tanh(load(x + i))))
PROBE(probe_log2, float, float, 1, y[i] = log2(x[i]))
PROBE(probe_sin, double, float, 1, y[i] = sincos_of_turns(x[i]).sin)
PROBE(probe_cos, double, float, 1, y[i] = sincos_of_turns(x[i]).cos)
PROBE(probe_fma, float, float, kVec, store(y + i, fma(load(x + i), load(x + count + i), load(x + 2 * count + i))))
PROBE(probe_widen_float16, Float16, float, kVec, store(y + i, load(x + i)))
PROBE(probe_widen_bfloat16, BFloat16, float, kVec, store(y + i, load(x + i)))
PROBE(probe_widen_float8_e4m3fn, Float8, float, kVec, store(y + i, load(x + i)))
PROBE(probe_narrow_float16, float, Float16, kVec, store(y + i, load(x + i)))
PROBE(probe_narrow_bfloat16, float, BFloat16, kVec, store(y + i, load(x + i)))
PROBE(probe_narrow_float8_e4m3fn, float, Float8, kVec, store(y + i, load(x + i)))

// Whether the library would trust a bfloat16 unit with each of these faults, of which the first is none.
enum Fault { kNone, kEvenFirst, kOneRounding, kKeepsSubnormals, kFlushesEarly };

__attribute__((noinline)) float dot_of_pair(Fault fault, uint32_t a, uint32_t b, float c) {
  const auto widened = [&](uint32_t bits) {  // by hand, since the processor's mode may flush
    if (bits & kInfinityBits) return static_cast<double>(float_of(bits));
    return (fault == kKeepsSubnormals ? (bits & ~kSignBit) * 0x1p-149 : 0.0) * (bits & kSignBit ? -1 : 1);
  };
  const auto rounded = [&](double sum) {
    const bool is_tiny = std::fabs(sum) < (fault == kFlushesEarly ? 0x1p-126 : 0x1p-126 - 0x1p-151);
    return static_cast<float>(is_tiny ? sum * 0 : sum);
  };
  double first = widened(a & 0xFFFF0000) * widened(b & 0xFFFF0000), second = widened(a << 16) * widened(b << 16);
  if (fault == kEvenFirst) std::swap(first, second);
  const double half = widened(bits_of(c)) + first;
  return rounded((fault == kOneRounding ? half : rounded(half)) + second);
}

bool is_trusted(Fault fault) {
  return equals_flushing_fmas([&](Reg a, Reg b, Reg c) {
    for (int i = 0; i < kRegLanes; ++i) c[i] = dot_of_pair(fault, bits_of(a[i]), bits_of(b[i]), c[i]);
    return c;
  });
}

PROBE(probe_trusts_unit, int, bool, 1, y[i] = is_trusted(static_cast<Fault>(x[i])))

}  // namespace samebits::cpu
