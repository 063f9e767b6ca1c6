// merge_attention. A thread owns whole rows, and adds the parts left to right under their largest LSE.
#include "core/cpu/parallel.h"
#include "ops/attention/cpu/softmax.h"

namespace samebits::cpu {
namespace {

template <class T>
void merge_row(const MergeAttentionParams& p, int64_t batch, int64_t head, int64_t row) {
  float lses[kMaxMergeParts], weights[kMaxMergeParts], top = -INFINITY, total = 0;
  for (int part = 0; part < p.parts; ++part)
    top = greater(top, lses[part] = *p.lses[part].row<float>(batch, head, row));
  for (int part = 0; part < p.parts; ++part) {
    total += weights[part] = lses[part] == -INFINITY ? 0 : exp2((lses[part] - top) * kLog2e);
  }
  for (int i = 0, left = p.head_dim; left > 0; i += kVec, left -= kVec) {
    Vec value = splat(0);
    for (int part = 0; part < p.parts; ++part) {
      if (lses[part] == -INFINITY) continue;  // a part with no keys may hold anything
      value = fma(load_first(p.outs[part].row<T>(batch, head, row) + i, left), splat(weights[part]), value);
    }
    store_first(p.out.row<T>(batch, head, row) + i, total == 0 ? value : value / splat(total), left);
  }
  *p.lse.row<float>(batch, head, row) = narrow<float>(total == 0 ? top : top + log2(total) * kLn2);
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const MergeAttentionParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.batch * p.heads * p.rows, kElementWork * p.parts * p.head_dim, [&](int64_t i) {
      merge_row<decltype(element)>(p, i / p.rows / p.heads, i / p.rows % p.heads, i % p.rows);
    });
  });
}

template void launch(Backend<kIsa>, const MergeAttentionParams&);

}  // namespace samebits::cpu
