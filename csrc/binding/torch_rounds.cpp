// torch.ops._samebits_rounds: private to the decoder, and free to change.
#include "binding/torch_bridge.h"
#include "ops/rounds.h"

namespace samebits::binding {
namespace {

void look_up(TorchTensor drafts, TorchTensor texts, TorchTensor lengths, TorchTensor limits) {
  rounds::look_up(TorchContext(texts), view(drafts), {view(texts), view(lengths), view(limits)});
}

void pack(TorchTensor rows, TorchTensor row_seeds, TorchTensor row_offsets, TorchTensor seq_lens, TorchTensor texts,
          TorchTensor lengths, TorchTensor limits, TorchTensor drafts, TorchTensor seeds) {
  rounds::pack(TorchContext(texts), view(rows), view(row_seeds), view(row_offsets), view(seq_lens),
               {view(texts), view(lengths), view(limits)}, view(drafts), view(seeds));
}

void accept(TorchTensor counts, TorchTensor texts, TorchTensor lengths, TorchTensor limits, TorchTensor tokens,
            TorchTensor picks, TorchTensor row_offsets, TorchTensor is_end) {
  rounds::accept(TorchContext(texts), view(counts), {view(texts), view(lengths), view(limits)}, view(tokens),
                 view(picks), view(row_offsets), view(is_end));
}

template <class Library>
void implement(Library& m) {
  m.impl("look_up", TORCH_BOX(&look_up));
  m.impl("pack", TORCH_BOX(&pack));
  m.impl("accept", TORCH_BOX(&accept));
}

STABLE_TORCH_LIBRARY_FRAGMENT(_samebits_rounds, m) {
  m.def("look_up(Tensor(a!) drafts, Tensor texts, Tensor lengths, Tensor limits) -> ()");
  m.def(
      "pack(Tensor(a!) rows, Tensor(b!) row_seeds, Tensor(c!) row_offsets, Tensor(d!) seq_lens, Tensor texts, "
      "Tensor lengths, Tensor limits, Tensor drafts, Tensor seeds) -> ()");
  m.def(
      "accept(Tensor(a!) counts, Tensor(b!) texts, Tensor(c!) lengths, Tensor(d!) limits, Tensor tokens, "
      "Tensor picks, Tensor row_offsets, Tensor is_end) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(_samebits_rounds, CPU, m) { implement(m); }
STABLE_TORCH_LIBRARY_IMPL(_samebits_rounds, CUDA, m) { implement(m); }

}  // namespace
}  // namespace samebits::binding
