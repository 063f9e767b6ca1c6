// linear. A task owns a range of outputs and a block of rows, and reads that range's weights from memory once.
// matrix.h has the order of sums; the bias comes last.
#include "ops/linear/params.h"

#include "core/cpu/matrix.h"
#include "core/cpu/parallel.h"

namespace samebits::cpu {
namespace {

constexpr int kTaskWeights = 1 << 18;  // a task's first weights are not prefetched, so it should be long

template <class T>
float stored_weight(const LinearParams& p, int output, int input) {
  const PackedWeight& w = p.packed;
  const int tile = output / 64, fragment = output / 16 % 4, lower = output / 8 % 2, g = output % 8;
  const int half = input / 32 % 2, word = input / 8 % 4, t = input / 2 % 4, odd = input % 2;
  const char* codes = w.block(p.format, tile, input / 64) + fragment * fragment_bytes(p.format);
  const char* record = w.record(tile, input / 32);
  if (p.format == WeightFormat::kFloat8) {
    const Float8 code{static_cast<uint8_t>(codes[half * 512 + (4 * g + t) * 16 + word * 4 + lower * 2 + odd])};
    const char* scale = record + (lower ? w.second_word(fragment, g) : w.first_word(fragment, g));
    return widen(narrow<T>(widen(code) * *reinterpret_cast<const float*>(scale)));
  }
  const int code = codes[(4 * g + t) * 16 + word * 4 + odd * 2 + half] >> 4 * lower & 15;
  const auto at = [&](int byte) { return widen(reinterpret_cast<const T*>(record + byte)[lower]); };
  const float zero = w.record_bytes == kLongRecord ? at(w.second_word(fragment, g)) : 8;
  return widen(narrow<T>((code - zero) * at(w.first_word(fragment, g))));
}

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
  if (p.format == WeightFormat::kDense) {
    return product.run(p.dtype, outputs, [&](int output) { return p.weight_row<T>(output); }, write);
  }
  product.run_steps(outputs, write, [&](PanelRow* dots, int first, Span slice) {
    alignas(64) WideRow widened[4];
    const void* panel[kPanel];
    for (int i = 0; i < kPanel; ++i) panel[i] = widened[i % 4];
    for (int i = 0, count = lesser(outputs.end - first, kPanel); i < count; i += 4) {
      const Span span{i, lesser(i + 4, count)};
      for (int o = span.begin; o < span.end; ++o) {
        for (int c = 0; c < slice.size(); ++c) widened[o % 4][c] = stored_weight<T>(p, first + o, slice.begin + c);
      }
      dot_products(dots, product.inputs(), rows.size(), {DType::kFloat32, panel, span, panel}, {0, slice.size()});
    }
  });
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const LinearParams& p) {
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
