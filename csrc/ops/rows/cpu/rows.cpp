// The row-wise ops. A thread owns whole rows.
#include "ops/rows/params.h"

#include "core/cpu/parallel.h"
#include "core/cpu/simd/math.h"
#include "ops/rows/cpu/row_steps.h"

namespace samebits::cpu {
namespace {

template <class T>
void embed_row(const EmbedParams& p, int64_t row) {
  const T* source = p.source<T>(row);
  T* out = p.out.row<T>(row);
  if (!source) {
    std::memset(out, 0, p.width * sizeof(T));
  } else if (p.scale == 1) {
    std::memcpy(out, source, p.width * sizeof(T));
  } else {
    for (int64_t i = 0, left = p.width; left > 0; i += kVec, left -= kVec)
      store_first(out + i, load_first(source + i, left) * splat(p.scale), left);
  }
}

template <class T>
void gated_row(const GatedParams& p, int64_t row) {
  const T *gates = p.gate.row<T>(row), *ups = p.up.row<T>(row);
  T* out = p.out.row<T>(row);
  for (int64_t i = 0, left = p.width; left > 0; i += kVec, left -= kVec) {
    const Vec gate = p.one_gate ? splat(widen(*gates)) : load_first(gates + i, left), up = load_first(ups + i, left);
    const Vec result = p.kind == GatedParams::kTanh      ? tanh(gate)
                       : p.kind == GatedParams::kSigmoid ? up / (splat(1) + exp2(gate * splat(-kLog2e)))
                                                         : gated(gate, up, p.kind == GatedParams::kGelu);
    store_first(out + i, result, left);
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const EmbedParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.rows, kElementWork * p.width,
                 [&](int64_t row) { embed_row<decltype(element)>(p, row); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const RmsnormParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.rows, kElementWork * p.width,
                 [&](int64_t row) { rmsnorm_row<decltype(element)>(p, row); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const GatedParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.rows, kElementWork * p.width,
                 [&](int64_t row) { gated_row<decltype(element)>(p, row); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const RopeParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.batch * p.rows, kElementWork * p.heads * p.head_dim,
                 [&](int64_t token) { rope_token<decltype(element)>(p, token / p.rows, token % p.rows); });
  });
}

template void launch(Backend<kIsa>, const EmbedParams&);
template void launch(Backend<kIsa>, const RmsnormParams&);
template void launch(Backend<kIsa>, const GatedParams&);
template void launch(Backend<kIsa>, const RopeParams&);

}  // namespace samebits::cpu
