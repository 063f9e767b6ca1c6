// torch.ops.samebits.embed, rmsnorm, add_rmsnorm, the gated activations, tanh and rope.
#include "binding/torch_bridge.h"
#include "samebits/rows.h"

namespace samebits::binding {
namespace {

void embed(TorchTensor out, TorchTensor table, TorchTensor ids, double scale) {
  samebits::embed(TorchContext(table), view(out), view(table), view(ids), scale);
}
SAMEBITS_TORCH_OP(embed, "(Tensor(a!) out, Tensor table, Tensor ids, float scale=1.0) -> ()")

void rmsnorm(TorchTensor out, TorchTensor x, TorchTensor weight, double eps, double weight_offset) {
  samebits::rmsnorm(TorchContext(x), view(out), view(x), view(weight), eps, weight_offset);
}
SAMEBITS_TORCH_OP(rmsnorm, "(Tensor(a!) out, Tensor x, Tensor weight, float eps, float weight_offset=0.0) -> ()")

void add_rmsnorm(TorchTensor out, TorchTensor residual, TorchTensor x, TorchTensor weight, double eps,
                 double weight_offset) {
  samebits::add_rmsnorm(TorchContext(x), view(out), view(residual), view(x), view(weight), eps, weight_offset);
}
SAMEBITS_TORCH_OP(add_rmsnorm,
                  "(Tensor(a!) out, Tensor(b!) residual, Tensor x, Tensor weight, float eps, "
                  "float weight_offset=0.0) -> ()")

void gated_silu(TorchTensor out, TorchTensor gate, TorchTensor up) {
  samebits::gated_silu(TorchContext(gate), view(out), view(gate), view(up));
}
SAMEBITS_TORCH_OP(gated_silu, "(Tensor(a!) out, Tensor gate, Tensor up) -> ()")

void gated_gelu(TorchTensor out, TorchTensor gate, TorchTensor up) {
  samebits::gated_gelu(TorchContext(gate), view(out), view(gate), view(up));
}
SAMEBITS_TORCH_OP(gated_gelu, "(Tensor(a!) out, Tensor gate, Tensor up) -> ()")

void gated_sigmoid(TorchTensor out, TorchTensor gate, TorchTensor up) {
  samebits::gated_sigmoid(TorchContext(gate), view(out), view(gate), view(up));
}
SAMEBITS_TORCH_OP(gated_sigmoid, "(Tensor(a!) out, Tensor gate, Tensor up) -> ()")

void tanh(TorchTensor out, TorchTensor x) { samebits::tanh(TorchContext(x), view(out), view(x)); }
SAMEBITS_TORCH_OP(tanh, "(Tensor(a!) out, Tensor x) -> ()")

void rope(TorchTensor out, TorchTensor x, TorchTensor positions, TorchTensor inv_freq, bool interleaved,
          double attention_factor) {
  samebits::rope(TorchContext(x), view(out), view(x), view(positions), view(inv_freq), interleaved, attention_factor);
}
SAMEBITS_TORCH_OP(rope,
                  "(Tensor(a!) out, Tensor x, Tensor positions, Tensor inv_freq, bool interleaved=False, "
                  "float attention_factor=1.0) -> ()")

}  // namespace
}  // namespace samebits::binding
