// Keeps memory busy after a product's last read, by asking L2 for some rows of the matrix that is read next.
//
// The rows are whole and evenly spaced. Every block of the next product then gains alike, and still has reads for
// memory from its start to its end.
#pragma once

#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

class LookAhead {
 public:
  // A product's own rings load about kUnaidedBytes before its turn, and asking for those only delays the kernels in
  // between. kMostBytes is about what memory delivers from one product's last read to the next one's first.
  static constexpr int64_t kUnaidedBytes = 16 << 20, kMostBytes = 8 << 20;

  explicit LookAhead(const NextWeight& next) : data_(next.data) {
    if (next.row_bytes == 0 || next.row_bytes > kMostBytes) return;
    const int64_t wanted = lesser((next.rows - kUnaidedBytes / next.row_bytes) / 3, kMostBytes / next.row_bytes);
    if (wanted <= 0) return;
    rows_ = static_cast<int>(wanted);
    row_bytes_ = static_cast<int>(next.row_bytes);
    step_bytes_ = next.rows / wanted * next.stride_bytes;
  }

  // The share of one of the grid's `warps`.
  SAMEBITS_DEVICE void ask(int warp, int warps) const {
    if (!elect_one_lane()) return;
#pragma unroll 1
    for (int row = warp; row < rows_; row += warps) prefetch_to_l2(data_ + row * step_bytes_, row_bytes_);
  }

 private:
  const char* data_;
  int64_t step_bytes_ = 0;
  int rows_ = 0, row_bytes_ = 0;
};

}  // namespace samebits::cuda
