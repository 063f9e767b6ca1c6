#include "binding/torch_bridge.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <string>

#include "samebits/error.h"

namespace samebits::binding {
namespace {

DType dtype_of(TorchTensor tensor) {
  static const std::pair<int32_t, DType> kKnown[] = {
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16}, {aoti_torch_dtype_float16(), DType::kFloat16},
      {aoti_torch_dtype_float32(), DType::kFloat32},   {aoti_torch_dtype_int32(), DType::kInt32},
      {aoti_torch_dtype_int64(), DType::kInt64},       {aoti_torch_dtype_uint8(), DType::kUInt8},
      {aoti_torch_dtype_int8(), DType::kInt8},         {aoti_torch_dtype_bool(), DType::kBool},
      {aoti_torch_dtype_float64(), DType::kFloat64},   {aoti_torch_dtype_float8_e4m3fn(), DType::kFloat8E4M3}};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, dtype] : kKnown) {
    if (known == code) return dtype;
  }
  return DType::kOther;
}

// Looked up on first use, so that one build loads under a torch with CUDA and under one without.
void* current_cuda_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream")) : nullptr;
  }();
  void* stream = nullptr;
  if (!get || get(device, &stream) != AOTI_TORCH_SUCCESS) throw Error("samebits: torch gave no current CUDA stream");
  return stream;
}

}  // namespace

Tensor view(TorchTensor tensor) {
  Tensor result;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  if (tensor.is_cuda()) {
    result.device = {Device::Type::kCuda, tensor.get_device_index()};
  } else if (!tensor.is_cpu()) {
    throw Error("samebits: a tensor needs to be on the CPU or on a CUDA device");
  }
  result.data = tensor.data_ptr();
  result.dtype = dtype_of(tensor);
  result.rank = static_cast<int>(sizes.size());
  const int held = std::min(result.rank, kMaxRank);  // the op refuses more, by the argument's name
  std::copy_n(sizes.begin(), held, result.sizes);
  std::copy_n(strides.begin(), held, result.strides);
  return result;
}

OptionalTensor view(MaybeTensor tensor) { return tensor ? OptionalTensor(view(*tensor)) : std::nullopt; }

std::vector<Tensor> view(const std::vector<torch::stable::Tensor>& tensors) {
  std::vector<Tensor> views;
  for (TorchTensor tensor : tensors) views.push_back(view(tensor));
  return views;
}

// The stable ABI cannot reach the counter, but it can call an in-place op that changes nothing.
void mark_written(TorchTensor tensor) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  StableIValue stack[3] = {from(tensor)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::is_inference", "", stack, TORCH_ABI_VERSION));
  if (to<bool>(stack[0])) return;  // it has no counter
  stack[0] = from(tensor), stack[1] = stack[2] = from(int64_t{0});
  const bool recording = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = torch_call_dispatcher("aten::transpose_", "", stack, TORCH_ABI_VERSION);
  aoti_torch_grad_mode_set_enabled(recording);
  TORCH_ERROR_CODE_CHECK(status);
  to<torch::stable::Tensor>(stack[0]);  // releases the result
}

TorchContext::TorchContext(TorchTensor lead) {
  if (lead.is_cuda()) {
    guard_.emplace(lead.get_device_index());
    stream = current_cuda_stream(lead.get_device_index());
  } else {
    threads = static_cast<int>(torch::stable::get_num_threads());
    parallel_for = [](int64_t count, Task task, void* state) {
      TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, task, state));
    };
  }
  allocate = [this, &lead](int64_t bytes) {
    // Not torch::stable::new_empty, which looks its op up by name and boxes the arguments on every call.
    const int32_t device_type = lead.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
    const int64_t stride = 1;
    AtenTensorHandle memory = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type,
                                                    lead.get_device_index(), &memory));
    return scratch_.emplace_back(memory).data_ptr();
  };
}

}  // namespace samebits::binding
