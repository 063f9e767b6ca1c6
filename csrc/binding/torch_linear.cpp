// torch.ops.samebits.linear.
#include "binding/torch_bridge.h"
#include "samebits/linear.h"

namespace samebits::binding {
namespace {

void linear(TorchTensor out, TorchTensor x, TorchTensor weight, MaybeTensor bias, bool constant_weight,
            MaybeTensor next_weight) {
  samebits::linear(TorchContext(x), view(out), view(x), view(weight), view(bias), constant_weight, view(next_weight));
}
SAMEBITS_TORCH_OP(linear,
                  "(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias=None, bool constant_weight=False, "
                  "Tensor? next_weight=None) -> ()")

}  // namespace
}  // namespace samebits::binding
