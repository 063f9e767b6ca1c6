// Between torch's stable ABI and the library's own types.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits::binding {

using TorchTensor = const torch::stable::Tensor&;
using MaybeTensor = const std::optional<torch::stable::Tensor>&;
using MaybeInt = std::optional<int64_t>;
using MaybeText = const std::optional<std::string>&;

Tensor view(TorchTensor tensor);
OptionalTensor view(MaybeTensor tensor);
std::vector<Tensor> view(const std::vector<torch::stable::Tensor>& tensors);

// For the length of one op: makes the tensor's device current, and lends torch's stream, threads and allocator.
class TorchContext : public Context {
 public:
  explicit TorchContext(TorchTensor lead);
  TorchContext(const TorchContext&) = delete;

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<torch::stable::Tensor> scratch_;
};

// Raises a tensor's version counter, as torch's in-place ops do, so that autograd notices a saved tensor's change.
void mark_written(TorchTensor tensor);
inline void mark_written(MaybeTensor tensor) {
  if (tensor) mark_written(*tensor);
}
template <class NotATensor>
void mark_written(const NotATensor&) {}

// Bit i is set if a schema's argument i is written, as `Tensor(a!) out` is.
constexpr uint64_t written_arguments(std::string_view signature) {
  uint64_t written = 0, bit = 1;
  for (const char c : signature) {
    if (c == '!') written |= bit;
    if (c == ',') bit <<= 1;
  }
  return written;
}

// Calls `function`, and then marks the arguments that it wrote. A call that is refused marks nothing.
template <auto function, uint64_t written>
struct Marking;
template <class... Arguments, void (*function)(Arguments...), uint64_t written>
struct Marking<function, written> {
  static void call(Arguments... arguments) {
    function(arguments...);
    int index = 0;
    ((written >> index++ & 1 ? mark_written(arguments) : void()), ...);
  }
};

}  // namespace samebits::binding

// Gives an op's CPU and CUDA calls to `function`: the library picks the backend from the tensors.
#define SAMEBITS_TORCH_OP_IN(library, function, signature)                                           \
  using function##_op = Marking<&function, written_arguments(signature)>;                            \
  STABLE_TORCH_LIBRARY_FRAGMENT(library, m) { m.def(#function signature); }                          \
  STABLE_TORCH_LIBRARY_IMPL(library, CPU, m) { m.impl(#function, TORCH_BOX(&function##_op::call)); } \
  STABLE_TORCH_LIBRARY_IMPL(library, CUDA, m) { m.impl(#function, TORCH_BOX(&function##_op::call)); }

// Users call these schemas directly: only ever append an argument, and give it a default.
#define SAMEBITS_TORCH_OP(function, signature) SAMEBITS_TORCH_OP_IN(samebits, function, signature)
