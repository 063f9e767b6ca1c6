// torch.ops.samebits.select, sample, log_probs and top_tokens. A `row_` tensor takes the place of the option of that
// name.
#include "binding/torch_bridge.h"
#include "samebits/sampling.h"

namespace samebits::binding {
namespace {

void select(TorchTensor max, TorchTensor second, TorchTensor first, TorchTensor last, TorchTensor nan,
            TorchTensor logits) {
  samebits::select(TorchContext(logits), {view(max), view(second), view(first), view(last), view(nan)}, view(logits));
}
SAMEBITS_TORCH_OP(select,
                  "(Tensor(a!) max, Tensor(b!) second, Tensor(c!) first, Tensor(d!) last, Tensor(e!) nan, "
                  "Tensor logits) -> ()")

void sample(TorchTensor out, TorchTensor logits, TorchTensor seeds, TorchTensor positions, double temperature,
            int64_t top_k, double top_p, double min_p, MaybeTensor token_ids, MaybeTensor row_temperature,
            MaybeTensor row_top_k, MaybeTensor row_top_p, MaybeTensor row_min_p) {
  const SampleOptions options{{temperature, view(row_temperature)},
                              {top_k, view(row_top_k)},
                              {top_p, view(row_top_p)},
                              {min_p, view(row_min_p)},
                              view(token_ids)};
  samebits::sample(TorchContext(logits), view(out), view(logits), view(seeds), view(positions), options);
}
SAMEBITS_TORCH_OP(sample,
                  "(Tensor(a!) out, Tensor logits, Tensor seeds, Tensor positions, float temperature=1.0, "
                  "int top_k=0, float top_p=1.0, float min_p=0.0, Tensor? token_ids=None, "
                  "Tensor? row_temperature=None, Tensor? row_top_k=None, Tensor? row_top_p=None, "
                  "Tensor? row_min_p=None) -> ()")

void log_probs(TorchTensor out, TorchTensor logits, TorchTensor ids, double temperature, MaybeTensor row_temperature) {
  samebits::log_probs(TorchContext(logits), view(out), view(logits), view(ids), {temperature, view(row_temperature)});
}
SAMEBITS_TORCH_OP(log_probs,
                  "(Tensor(a!) out, Tensor logits, Tensor ids, float temperature=1.0, "
                  "Tensor? row_temperature=None) -> ()")

void top_tokens(TorchTensor out, TorchTensor logits) {
  samebits::top_tokens(TorchContext(logits), view(out), view(logits));
}
SAMEBITS_TORCH_OP(top_tokens, "(Tensor(a!) out, Tensor logits) -> ()")

}  // namespace
}  // namespace samebits::binding
