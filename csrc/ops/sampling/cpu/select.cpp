// select. A thread owns whole rows, and passes over 16 logits at once when none of them can matter.
#include "ops/sampling/select.h"

#include "core/cpu/parallel.h"
#include "core/cpu/simd/reduce.h"

namespace samebits::cpu {
namespace {

template <class T>
void select_row(const SelectParams& p, int64_t row) {
  const T* logits = p.logits.row<T>(row);
  Pick pick;
  for (int first = 0; first < p.width; first += kVec) {
    const int count = lesser(p.width - first, kVec);
    if (sum(if_less(load_first(logits + first, count), splat(pick.second), splat(0), splat(1))) == 0) continue;
    for (int i = first; i < first + count; ++i) pick.add(widen(logits[i]), i);
  }
  p.store(row, pick);
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const SelectParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.rows, kElementWork * p.width,
                 [&](int64_t row) { select_row<decltype(element)>(p, row); });
  });
}

template void launch(Backend<kIsa>, const SelectParams&);

}  // namespace samebits::cpu
