// linear. A task owns a range of outputs and a block of rows, and reads that range's weights from memory once.
// matrix.h has the order of sums, with the dot products of pairs.h for bfloat16; the bias comes last.
#include "ops/linear/params.h"

#include "core/cpu/matrix.h"
#include "core/cpu/pairs.h"
#include "core/cpu/parallel.h"
#include "ops/linear/cpu/expand.h"
#include "ops/linear/cpu/int4_rows.h"
#include "ops/linear/cpu/streams.h"

namespace samebits::cpu {
namespace {

constexpr int kTaskWeights = 1 << 18;  // a task's first weights are not prefetched, so it should be long

// A few rows take each fragment while it is in L1. More take a whole panel, so that a tile of rows stays there.
template <class T, class Product, class Write>
__attribute__((noinline)) void multiply_packed(const LinearParams& p, Product& product, int rows, Span outputs,
                                               Write write) {
  const int at_once = rows <= kTileRows ? kFragment : kPanel;
  alignas(64) ExpandedRow<T> expanded[kPanel];
  const void* panel[kPanel];
  for (int i = 0; i < kPanel; ++i) panel[i] = expanded[i % at_once];
  product.run_steps(outputs, write, [&](PanelRow* dots, int first, Span slice) {
    const int count = lesser(outputs.end - first, kPanel);
    if constexpr (kMostInt4Rows > 0 && std::is_same_v<T, BFloat16>) {
      if (p.format == WeightFormat::kInt4 && p.rows <= kMostInt4Rows && multiply_int4_rows(dots, p, first, slice)) {
        return;
      }
    }
    for (int begin = 0; begin < count; begin += at_once) {
      const Span span{begin, lesser(begin + at_once, count)};
      for (int i = span.begin; i < span.end; i += kFragment) {
        expand_fragment<T>(expanded + i - begin, p, first + i, slice);
      }
      product.multiply(dots, {p.dtype, panel, span, panel}, slice);
    }
  });
}

template <class T, class Dots>
void linear_block(const LinearParams& p, Dots kernel, Span rows, Span outputs) {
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
  if constexpr (kWideTileRows > 0) {
    if (can_stream(p)) return multiply_streams<T>(p, kernel, outputs, write);
  }
  MatrixProduct<T, Dots> product(rows.size(), p.inputs, [&](int r) { return p.x.row<T>(rows.begin + r); }, kernel);
  if (p.format == WeightFormat::kDense) {
    product.run(p.dtype, outputs, [&](int output) { return p.weight_row<T>(output); }, write);
  } else if constexpr (sizeof(T) == 2) {
    multiply_packed<T>(p, product, rows.size(), outputs, write);
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const LinearParams& p) {
  const double weights = 1.0 * p.outputs * p.inputs, work = weights * (p.rows + kElementWork);
  const int threads = threads_for(backend.context, work), row_blocks = ceil_div(p.rows, kRowBlock);
  // Every thread gets as many ranges, and each range is whole Vecs of outputs, or whole tiles.
  const int step = p.format == WeightFormat::kDense ? kVec : kPackedTile;
  const int rounds = threads > 1 ? clamp_to_int(static_cast<int64_t>(weights / kTaskWeights / threads), 1, 8) : 1;
  const int ranges = lesser(threads * rounds, ceil_div(p.outputs, step));
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(backend.context, int64_t{row_blocks} * ranges, work / row_blocks / ranges, [&](int64_t task) {
      const Span rows = even_part(p.rows, 1, task % row_blocks, row_blocks);
      const Span outputs = even_part(p.outputs, step, task / row_blocks, ranges);
      if constexpr (std::is_same_v<T, BFloat16>) {
        linear_block<T>(p, PairDots{backend.has_bfloat16_unit}, rows, outputs);
      } else {
        linear_block<T>(p, WideDots{}, rows, outputs);
      }
    });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const HeadLinearParams& p) {
  LinearParams one{};
  one.dtype = p.dtype, one.weight_stride = p.weight.row_stride;
  one.rows = p.rows, one.outputs = p.outputs, one.inputs = p.inputs;
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    for (int head = 0; head < p.heads; ++head) {
      const auto rows = [&](const HeadRows& of) { return Rows{of.row<T>(0, head, 0), 1, {p.rows}, {of.row_stride}}; };
      one.out = rows(p.out), one.x = rows(p.x), one.weight = p.weight.row<T>(0, head, 0);
      launch(backend, one);
    }
  });
}

template void launch(Backend<kIsa>, const LinearParams&);
template void launch(Backend<kIsa>, const HeadLinearParams&);

}  // namespace samebits::cpu
