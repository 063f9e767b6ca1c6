// linear. A task owns a block of outputs and a block of rows, and reads that block's weights from memory once.
//
// Order of sums: the input axis is cut into slices of 1,024. Within a slice, input i goes to lane i % 16 of a chain of
// fused multiply-adds, and the lanes are summed. Slices are added left to right, and the bias comes last.
#include "params/linear.h"

#include "cpu/parallel.h"
#include "cpu/simd/vec.h"

namespace samebits::cpu {
namespace {

constexpr int kSlice = 1024;      // a row group's widened slice stays in L1
constexpr int kRowGroup = 6;      // AVX2 has registers for six Vec accumulators
constexpr int kOutputBlock = 32;  // a slice of these weights stays in L2 from one row group to the next
constexpr int kRowBlock = 96;

using Inputs = float[kRowGroup][kSlice];
using Totals = float[kOutputBlock];

template <class T, int kRows, int kOutputs>
SAMEBITS_INLINE void multiply_tile(const Inputs& x, const T* weights, int64_t stride, int width, Totals* totals,
                                   int output) {
  Vec sums[kRows * kOutputs];
#pragma GCC unroll 8
  for (Vec& each : sums) each = splat(0);
  const auto step = [&](int i, auto load_weights) {
#pragma GCC unroll 4
    for (int o = 0; o < kOutputs; ++o) {
      const Vec weight = load_weights(weights + o * stride + i);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) sums[r * kOutputs + o] = fma(weight, load(x[r] + i), sums[r * kOutputs + o]);
    }
  };
  int i = 0;
  for (; i + kVec <= width; i += kVec) {
    step(i, [&](const T* from) {
      __builtin_prefetch(from + 4 * stride);  // the hardware's prefetcher loses track of short rows
      return load(from);
    });
  }
  if (i < width) step(i, [&](const T* from) { return load_first(from, width - i); });
  float results[kRows * kOutputs];
  sum_each(sums, results);
  for (int r = 0; r < kRows; ++r) {
    for (int o = 0; o < kOutputs; ++o) totals[r][output + o] += results[r * kOutputs + o];
  }
}

// One slice of `rows` rows, at most kRows, against `outputs` weight rows.
template <class T, int kRows = kRowGroup>
void multiply_group(const Inputs& x, int rows, const T* weights, int64_t stride, int outputs, int width,
                    Totals* totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_group<T, kRows - 1>(x, rows, weights, stride, outputs, width, totals);
  }
  constexpr int kOutputs = kRows == 1 ? 4 : kRows <= 3 ? 2 : 1;
  int o = 0;
  for (; o + kOutputs <= outputs; o += kOutputs) {
    multiply_tile<T, kRows, kOutputs>(x, weights + o * stride, stride, width, totals, o);
  }
  for (; o < outputs; ++o) multiply_tile<T, kRows, 1>(x, weights + o * stride, stride, width, totals, o);
}

template <class T>
void linear_block(const LinearParams& p, int first_row, int first_output) {
  const int rows = lesser(p.rows - first_row, kRowBlock), outputs = lesser(p.outputs - first_output, kOutputBlock);
  const int group = ceil_div(rows, ceil_div(rows, kRowGroup));  // even groups: 8 rows are 4 + 4, not 6 + 2
  alignas(64) Inputs x;
  alignas(64) Totals totals[kRowBlock];
  std::memset(totals, 0, rows * sizeof(Totals));
  for (int start = 0; start < p.inputs; start += kSlice) {
    const int width = lesser(p.inputs - start, kSlice);
    for (int row = 0; row < rows; row += group) {
      const int count = lesser(rows - row, group);
      for (int r = 0; r < count; ++r) widen_row(x[r], p.x.row<T>(first_row + row + r) + start, width);
      multiply_group(x, count, p.weight_row<T>(first_output) + start, p.weight_stride, outputs, width, totals + row);
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int o = 0; o < outputs; o += kVec) {
      Vec total = load(totals[row] + o);
      if (p.bias) total = total + load_first(static_cast<const T*>(p.bias) + first_output + o, outputs - o);
      store_first(p.out.row<T>(first_row + row) + first_output + o, total, outputs - o);
    }
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const LinearParams& p) {
  const int64_t row_blocks = ceil_div(p.rows, kRowBlock), output_blocks = ceil_div(p.outputs, kOutputBlock);
  const double work = 1.0 * lesser(p.rows, kRowBlock) * kOutputBlock * p.inputs;
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, row_blocks * output_blocks, work, [&](int64_t block) {
      linear_block<decltype(element)>(p, static_cast<int>(block % row_blocks) * kRowBlock,
                                      static_cast<int>(block / row_blocks) * kOutputBlock);
    });
  });
}

template void launch(Backend<kIsa>, const LinearParams&);

}  // namespace samebits::cpu
