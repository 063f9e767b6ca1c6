// Between torch's stable ABI and the library's own types.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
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

}  // namespace samebits::binding

// Gives an op's CPU and CUDA calls to `function`: the library picks the backend from the tensors.
// Users call these schemas directly: only ever append an argument, and give it a default.
#define SAMEBITS_TORCH_OP(function, signature)                                             \
  STABLE_TORCH_LIBRARY_FRAGMENT(samebits, m) { m.def(#function signature); }               \
  STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, m) { m.impl(#function, TORCH_BOX(&function)); } \
  STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, m) { m.impl(#function, TORCH_BOX(&function)); }
