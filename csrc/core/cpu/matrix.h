// Rows times a range of a matrix's rows, one panel at a time, for linear and the candidate head.
//
// Order of sums: the input axis is cut into slices of 1,024. Each slice is one dot product of products.h, and slices
// are added left to right.
#pragma once

#include "core/cpu/products.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kRowBlock = 64;  // rows that share one read of the matrix from memory

template <class T>
class MatrixProduct {
 public:
  // `input_at(r)` points to row r of at most kRowBlock.
  template <class InputAt>
  MatrixProduct(int rows, int width, InputAt input_at) : rows_(rows), width_(width) {
    for (int r = 0; r < rows; ++r) inputs_[r] = input_at(r);
  }

  // Calls consume(first output, count, sums) for each panel of `outputs`. `row_at(o)` points to a row of `dtype`.
  template <class RowAt, class Consume>
  void run(DType dtype, Span outputs, RowAt row_at, Consume consume) {
    const auto locate = [&](const void** rows, int first, int start) {
      for (int i = 0; i < kPanel; ++i) rows[i] = row_at(lesser(first + i, outputs.end - 1)) + start;
    };
    const void* rows[2 * kPanel];  // this step's, then the next step's
    locate(rows + kPanel, outputs.begin, 0);
    run_steps(outputs, consume, [&](PanelRow* dots, int first, Span slice) {
      std::memcpy(rows, rows + kPanel, kPanel * sizeof *rows);
      slice.end < width_ ? locate(rows + kPanel, first, slice.end) : locate(rows + kPanel, first + kPanel, 0);
      const Span span{0, lesser(outputs.end - first, kPanel)};
      const Panel panel{dtype, rows, span, rows + (rows_ <= kTileRows ? kLead : kPanel)};
      dot_products(dots, x_, rows_, panel, {0, slice.size()});
    });
  }

  // The same, for a caller that makes the dot products of a panel and a slice itself, from inputs().
  template <class Consume, class Multiply>
  void run_steps(Span outputs, Consume consume, Multiply multiply) {
    alignas(64) PanelRow sums[kRowBlock], dots[kRowBlock];
    std::memset(dots, 0, rows_ * sizeof *dots);
    for (int first = outputs.begin; first < outputs.end; first += kPanel) {
      std::memset(sums, 0, rows_ * sizeof *sums);
      for (int start = 0; start < width_; start += kSlice) {
        const Span slice{start, lesser(start + kSlice, width_)};
        widen_inputs(slice);
        multiply(dots, first, slice);
        for (int r = 0; r < rows_; ++r) {
          for (int i = 0; i < kPanel; i += kVec) spill(sums[r] + i, load(sums[r] + i) + load(dots[r] + i));
        }
      }
      consume(first, lesser(outputs.end - first, kPanel), sums);
    }
  }

  const WideRow* inputs() const { return x_; }

 private:
  static constexpr int kLead = 8;  // rows between a prefetch and its use, where one tile holds all the inputs

  void widen_inputs(Span slice) {
    if (widened_ == slice.begin) return;
    for (int r = 0; r < rows_; ++r) widen_row(x_[r], inputs_[r] + slice.begin, slice.size());
    widened_ = slice.begin;
  }

  alignas(64) WideRow x_[kRowBlock];
  const T* inputs_[kRowBlock];
  const int rows_, width_;
  int widened_ = -1;  // the start of the slice in x_
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
