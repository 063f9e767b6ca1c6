#include "core/overlap.h"

#include <algorithm>

namespace samebits {
namespace {

// The sums of step * i over a list of axes, with each i from 0 to its axis's `last`. Sorted by step, descending.
class Lattice {
 public:
  void add(int64_t step, int64_t last) {
    if (step == 0 || last == 0) return;
    int at = 0;
    while (at < count_ && axes_[at].step > step) ++at;
    if (at == count_ || axes_[at].step != step) {
      std::move_backward(axes_ + at, axes_ + count_, axes_ + count_ + 1);
      axes_[at] = {step, 0};
      ++count_;
    }
    axes_[at].last += last;
    reach_ += step * last;
  }

  void add(const Tensor& tensor) {
    const int bytes = element_bytes(tensor.dtype);
    add(1, bytes - 1);
    for (int dim = 0; dim < tensor.rank; ++dim) add(tensor.strides[dim] * bytes, tensor.sizes[dim] - 1);
  }

  bool contains(int64_t target) { return search(0, target, reach_); }

 private:
  struct Axis {
    int64_t step, last;
  };

  // Nested layouts leave one or two choices on each axis. A layout that uses up the budget counts as overlapping.
  bool search(int axis, int64_t target, int64_t reach) {
    if (axis == count_) return target == 0;
    const auto [step, last] = axes_[axis];
    const int64_t rest = reach - step * last;
    for (int64_t i = std::min(last, target / step); i >= 0 && target - i * step <= rest; --i) {
      if (--budget_ < 0 || search(axis + 1, target - i * step, rest)) return true;
    }
    return false;
  }

  Axis axes_[2 * kMaxRank + 1] = {};
  int count_ = 0;
  int64_t reach_ = 0;
  int64_t budget_ = 1 << 22;
};

}  // namespace

int64_t span_bytes(const Tensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.sizes[dim] == 0) return 0;
    last += tensor.strides[dim] * (tensor.sizes[dim] - 1);
  }
  return (last + 1) * element_bytes(tensor.dtype);
}

bool overlap(const Tensor& a, const Tensor& b) {
  const int64_t a_span = span_bytes(a), b_span = span_bytes(b);
  const int64_t gap = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (a_span == 0 || b_span == 0 || gap >= a_span || -gap >= b_span) return false;
  // Counting b's offsets back from its last byte turns "a + i == b + j" into one sum of non-negative terms.
  Lattice lattice;
  lattice.add(a);
  lattice.add(b);
  return lattice.contains(gap + b_span - 1);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.sizes[dim] == 1) continue;
    int64_t below = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        below += tensor.strides[other] * (tensor.sizes[other] - 1);
      }
    }
    if (tensor.strides[dim] <= below) return true;
  }
  return false;
}

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.sizes[dim] != b.sizes[dim] || (a.sizes[dim] > 1 && a.strides[dim] != b.strides[dim])) return false;
  }
  return true;
}

}  // namespace samebits
