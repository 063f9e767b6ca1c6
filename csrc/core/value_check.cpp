#include "core/value_check.h"

#include <cstdlib>
#include <string_view>

#include "core/overlap.h"
#include "core/tensor_views.h"

namespace samebits {

bool ValueCheck::wanted(const Call& call) {
  const char* setting = std::getenv("SAMEBITS_CHECK");
  if (!setting || !*setting || setting == std::string_view("0")) return false;
  if constexpr (kBuiltWithCuda) {
    if (call.facts().is_cuda()) return !cuda::is_capturing(call.context().stream);
  }
  return true;
}

Tensor ValueCheck::on_host(const Tensor& tensor) {
  Tensor host = tensor;
  if constexpr (kBuiltWithCuda) {
    if (const int64_t bytes = span_bytes(tensor); tensor.device.is_cuda() && bytes > 0) {
      host.data = copies_.emplace_back(ceil_div<int64_t>(bytes, sizeof(int64_t))).data();
      cuda::copy_to_host(host.data, tensor.data, bytes, call_.context().stream);
    }
  }
  return host;
}

Indices ValueCheck::indices(const OptionalTensor& tensor) { return tensor ? indices_of(on_host(*tensor)) : Indices{}; }

void ValueCheck::in_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  call_.require(value >= low && value <= high, name, " needs values from ", low, " to ", high, ", got ", value,
                " (SAMEBITS_CHECK)");
}

void ValueCheck::row_offsets(const Indices& offsets, int sequences, int rows) const {
  if (!offsets) return;
  for (int i = 0; i <= sequences; ++i) in_range("row_offsets", offsets.at(i), i ? offsets.at(i - 1) : 0, rows);
}

}  // namespace samebits
