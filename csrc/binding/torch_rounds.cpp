// torch.ops._samebits_rounds: private to the decoder, and free to change.
#include "binding/torch_bridge.h"
#include "ops/rounds/rounds.h"

namespace samebits::binding {
namespace {

void look_up(TorchTensor drafts, TorchTensor texts, TorchTensor lengths, TorchTensor limits) {
  rounds::look_up(TorchContext(texts), view(drafts), {view(texts), view(lengths), view(limits)});
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, look_up,
                     "(Tensor(a!) drafts, Tensor texts, Tensor lengths, Tensor limits) -> ()")

void pack(TorchTensor rows, TorchTensor row_seeds, TorchTensor row_offsets, TorchTensor seq_lens, TorchTensor texts,
          TorchTensor lengths, TorchTensor limits, TorchTensor drafts, TorchTensor seeds) {
  rounds::pack(TorchContext(texts), view(rows), view(row_seeds), view(row_offsets), view(seq_lens),
               {view(texts), view(lengths), view(limits)}, view(drafts), view(seeds));
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, pack,
                     "(Tensor(a!) rows, Tensor(b!) row_seeds, Tensor(c!) row_offsets, Tensor(d!) seq_lens, "
                     "Tensor texts, Tensor lengths, Tensor limits, Tensor drafts, Tensor seeds) -> ()")

void accept(TorchTensor counts, TorchTensor texts, TorchTensor lengths, TorchTensor limits, TorchTensor tokens,
            TorchTensor picks, TorchTensor row_offsets, TorchTensor is_end) {
  rounds::accept(TorchContext(texts), view(counts), {view(texts), view(lengths), view(limits)}, view(tokens),
                 view(picks), view(row_offsets), view(is_end));
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, accept,
                     "(Tensor(a!) counts, Tensor(b!) texts, Tensor(c!) lengths, Tensor(d!) limits, "
                     "Tensor tokens, Tensor picks, Tensor row_offsets, Tensor is_end) -> ()")

}  // namespace
}  // namespace samebits::binding
