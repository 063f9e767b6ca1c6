// The vector interface's functions over arrays, for tests/ops/test_cpu_math.py. Counts are multiples of 16.
#include "core/cpu/simd/math.h"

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

}  // namespace samebits::cpu
