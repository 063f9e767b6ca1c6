// torch.ops.samebits.candidate_head. The number of candidates is the width of `ids`.
#include "binding/torch_bridge.h"
#include "samebits/candidate_head.h"

namespace samebits::binding {
namespace {

void candidate_head(TorchTensor ids, TorchTensor log_probs, TorchTensor hidden, MaybeTensor down, TorchTensor up,
                    TorchTensor lm_head, MaybeTensor up_scale, MaybeTensor workspace) {
  samebits::candidate_head(TorchContext(hidden), {view(ids), view(log_probs), view(hidden), view(down), view(up),
                                                  view(lm_head), view(up_scale), view(workspace)});
}
SAMEBITS_TORCH_OP(candidate_head,
                  "(Tensor(a!) ids, Tensor(b!) log_probs, Tensor hidden, Tensor? down, Tensor up, Tensor lm_head, "
                  "Tensor? up_scale=None, Tensor(c!)? workspace=None) -> ()")

}  // namespace
}  // namespace samebits::binding
