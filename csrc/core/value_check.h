// SAMEBITS_CHECK=1: values that kernels would silently bound become errors. Reading them waits for the stream.
#pragma once

#include <deque>
#include <vector>

#include "core/call.h"
#include "core/views.h"

namespace samebits {

class ValueCheck {
 public:
  // True if the variable is set and no graph is being captured.
  static bool wanted(const Call& call);

  explicit ValueCheck(const Call& call) : call_(call) {}

  // The same tensor, readable on the host for as long as this object lives.
  Tensor on_host(const Tensor& tensor);
  Indices indices(const OptionalTensor& tensor);

  // Throws unless low <= value <= high.
  void in_range(const char* name, int64_t value, int64_t low, int64_t high) const;
  // Throws unless the offsets never decrease and stay within the rows.
  void row_offsets(const Indices& offsets, int sequences, int rows) const;

 private:
  const Call& call_;
  std::deque<std::vector<int64_t>> copies_;
};

}  // namespace samebits
