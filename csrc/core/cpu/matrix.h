// Rows times a range of a matrix's rows, one panel at a time, for linear and the candidate head.
//
// Order of sums: the input axis is cut into slices of 1,024. Each slice is one dot product, of products.h or of
// pairs.h, and slices are added left to right.
#pragma once

#include "core/cpu/products.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

inline constexpr int kRowBlock = 64;  // rows that share one read of the matrix from memory

// The dot products of products.h. prepare() writes a slice of a row in the form that multiply() reads.
struct WideDots {
  template <class T>
  void prepare(float* target, const T* source, int width) const {
    widen_row(target, source, width);
  }
  void multiply(PanelRow* dots, const WideRow* x, int rows, const Panel& panel, int width) const {
    dot_products(dots, x, rows, panel, {0, width});
  }
};

template <class T, class Dots = WideDots>
class MatrixProduct {
 public:
  // `input_at(r)` points to row r of at most kRowBlock.
  template <class InputAt>
  MatrixProduct(int rows, int width, InputAt input_at, Dots kernel = {}) : kernel_(kernel), rows_(rows), width_(width) {
    for (int r = 0; r < rows; ++r) inputs_[r] = input_at(r);
  }

  // Calls consume(first output, count, sums) for each panel of `outputs`. `row_at(o)` points to a row of `dtype`.
  template <class RowAt, class Consume>
  void run(DType dtype, Span outputs, RowAt row_at, Consume consume) {
    const auto locate = [&](const void** rows, Place at) {
      for (int i = 0; i < kPanel; ++i) rows[i] = row_at(lesser(at.first + i, outputs.end - 1)) + at.start;
    };
    const void* rows[2 * kPanel];  // this step's, then the next step's
    locate(rows + kPanel, {outputs.begin, 0});
    run_steps(outputs, consume, [&](PanelRow* dots, int first, Span slice) {
      std::memcpy(rows, rows + kPanel, kPanel * sizeof *rows);
      locate(rows + kPanel, after({first, slice.begin}, outputs));
      const Span span{0, lesser(outputs.end - first, kPanel)};
      const Panel panel{dtype, rows, span, rows + (rows_ <= kTileRows ? kLead : kPanel)};
      multiply(dots, panel, slice);
    });
  }

  // The same, for a caller that makes each panel itself: step(dots, first output, slice) must set all its dots.
  template <class Consume, class Step>
  void run_steps(Span outputs, Consume consume, Step step) {
    alignas(64) PanelRow band[kBandPanels][kRowBlock], dots[kRowBlock];
    std::memset(dots, 0, rows_ * sizeof *dots);
    for (Place at{outputs.begin, 0}; at.first < outputs.end; at = after(at, outputs)) {
      PanelRow* const sums = band[(at.first - outputs.begin) % band_ / kPanel];
      const Span slice{at.start, lesser(at.start + kSlice, width_)};
      if (slice.begin == 0) std::memset(sums, 0, rows_ * sizeof *sums);
      if (slice.size() > 0) step(dots, at.first, slice);
      for (int r = 0; r < rows_; ++r) {
        for (int i = 0; i < kPanel; i += kVec) spill(sums[r] + i, load(sums[r] + i) + load(dots[r] + i));
      }
      if (slice.end == width_) consume(at.first, lesser(outputs.end - at.first, kPanel), sums);
    }
  }

  void multiply(PanelRow* dots, const Panel& panel, Span slice) {
    prepare_inputs(slice);
    kernel_.multiply(dots, x_, rows_, panel, slice.size());
  }

 private:
  static constexpr int kLead = 8;  // rows between a prefetch and its use, where one tile holds all the rows
  static constexpr int kBandPanels = 4;

  struct Place {
    int first, start;  // an output, and an input
  };

  // A band of panels takes one slice after another, so that many rows are not prepared again for each panel.
  Place after(Place at, Span outputs) const {
    const int band_start = at.first - (at.first - outputs.begin) % band_, next = at.first + kPanel;
    if (next < lesser(band_start + band_, outputs.end)) return {next, at.start};
    return at.start + kSlice < width_ ? Place{band_start, at.start + kSlice} : Place{next, 0};
  }

  void prepare_inputs(Span slice) {
    if (prepared_ == slice.begin) return;
    for (int r = 0; r < rows_; ++r) kernel_.prepare(x_[r], inputs_[r] + slice.begin, slice.size());
    prepared_ = slice.begin;
  }

  alignas(64) WideRow x_[kRowBlock];
  const T* inputs_[kRowBlock];
  const Dots kernel_;
  const int rows_, width_;
  const int band_ = (rows_ > kTileRows && width_ > kSlice) ? kBandPanels * kPanel : kPanel;  // in outputs
  int prepared_ = -1;  // the start of the slice in x_
};

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
