// torch.ops.samebits.linear, quantized_linear and head_linear.
#include "binding/torch_bridge.h"
#include "samebits/linear.h"

namespace samebits::binding {
namespace {

void linear(TorchTensor out, TorchTensor x, TorchTensor weight, MaybeTensor bias, bool constant_weight,
            MaybeTensor next_weight, MaybeText schedule) {
  samebits::linear(TorchContext(x), view(out), view(x), view(weight), view(bias), constant_weight, view(next_weight),
                   schedule);
}
SAMEBITS_TORCH_OP(linear,
                  "(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias=None, bool constant_weight=False, "
                  "Tensor? next_weight=None, str? schedule=None) -> ()")

void quantized_linear(TorchTensor out, TorchTensor x, TorchTensor codes, TorchTensor scales, MaybeTensor bias,
                      bool constant_weight, MaybeText schedule) {
  samebits::quantized_linear(TorchContext(x), view(out), view(x), view(codes), view(scales), view(bias),
                             constant_weight, schedule);
}
SAMEBITS_TORCH_OP(quantized_linear,
                  "(Tensor(a!) out, Tensor x, Tensor codes, Tensor scales, Tensor? bias=None, "
                  "bool constant_weight=False, str? schedule=None) -> ()")

void head_linear(TorchTensor out, TorchTensor x, TorchTensor weight) {
  samebits::head_linear(TorchContext(x), view(out), view(x), view(weight));
}
SAMEBITS_TORCH_OP(head_linear, "(Tensor(a!) out, Tensor x, Tensor weight) -> ()")

}  // namespace
}  // namespace samebits::binding
