// linear. A task owns a range of outputs and a block of rows, and reads that range's weights from memory once.
// matrix.h has the order of sums; the bias comes last.
#include "ops/linear/params.h"

#include "core/cpu/matrix.h"
#include "core/cpu/parallel.h"
#include "samebits/error.h"

namespace samebits::cpu {
namespace {

constexpr int kTaskWeights = 1 << 18;  // a task's first weights are not prefetched, so it should be long

template <class T>
void linear_block(const LinearParams& p, Span rows, Span outputs) {
  MatrixProduct<T> product(rows.size(), p.inputs, [&](int r) { return p.x.row<T>(rows.begin + r); });
  const auto write = [&](int first, int count, const PanelRow* sums) {
    for (int r = 0; r < rows.size(); ++r) {
      T* out = p.out.row<T>(rows.begin + r) + first;
      for (int i = 0; i < count; i += kVec) {
        Vec total = load(sums[r] + i);
        if (p.bias) total = total + load_first(static_cast<const T*>(p.bias) + first + i, count - i);
        store_first(out + i, total, count - i);
      }
    }
  };
  product.run(p.dtype, outputs, [&](int output) { return p.weight_row<T>(output); }, write);
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const LinearParams& p) {
  if (p.format != WeightFormat::kDense) throw Error("quantized_linear: not built for the CPU");
  const double weights = 1.0 * p.outputs * p.inputs, work = weights * (p.rows + kElementWork);
  const int threads = threads_for(backend.context, work), row_blocks = ceil_div(p.rows, kRowBlock);
  // Every thread gets as many ranges, and each range is whole Vecs of outputs.
  const int rounds = threads > 1 ? clamp_to_int(static_cast<int64_t>(weights / kTaskWeights / threads), 1, 8) : 1;
  const int ranges = lesser(threads * rounds, ceil_div(p.outputs, kVec));
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, int64_t{row_blocks} * ranges, work / row_blocks / ranges, [&](int64_t task) {
      linear_block<decltype(element)>(p, even_part(p.rows, 1, task % row_blocks, row_blocks),
                                      even_part(p.outputs, kVec, task / row_blocks, ranges));
    });
  });
}

template void launch(Backend<kIsa>, const LinearParams&);

}  // namespace samebits::cpu
