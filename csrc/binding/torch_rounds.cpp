// torch.ops._samebits_rounds: private to the decoder, and free to change.
#include "binding/torch_bridge.h"
#include "ops/rounds/rounds.h"

namespace samebits::binding {
namespace {

void look_up(TorchTensor drafts, TorchTensor texts, TorchTensor lengths, TorchTensor limits, TorchTensor entries) {
  rounds::look_up(TorchContext(texts), view(drafts), {view(texts), view(lengths), view(limits)}, view(entries));
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, look_up,
                     "(Tensor(a!) drafts, Tensor texts, Tensor lengths, Tensor limits, Tensor entries) -> ()")

void pack(TorchTensor rows, TorchTensor draws, TorchTensor row_settings, TorchTensor block_table,
          TorchTensor row_offsets, TorchTensor logit_offsets, TorchTensor seq_lens, TorchTensor states,
          TorchTensor held, TorchTensor texts, TorchTensor lengths, TorchTensor limits, TorchTensor entries,
          TorchTensor drafts, TorchTensor leaves, TorchTensor pages, TorchTensor settings, int64_t page_size,
          int64_t model) {
  const rounds::PackedTensors out{view(rows),        view(draws),       view(row_settings),
                                  view(block_table), view(row_offsets), view(logit_offsets),
                                  view(seq_lens),    view(states),      view(held)};
  rounds::pack(TorchContext(texts), out, {view(texts), view(lengths), view(limits)}, view(entries), view(drafts),
               view(leaves), view(pages), view(settings), page_size, model);
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, pack,
                     "(Tensor(a!) rows, Tensor(b!) draws, Tensor(c!) row_settings, Tensor(d!) block_table, "
                     "Tensor(e!) row_offsets, Tensor(f!) logit_offsets, Tensor(g!) seq_lens, "
                     "Tensor(h!) states, Tensor(i!) held, Tensor(j!) texts, "
                     "Tensor lengths, Tensor limits, Tensor entries, Tensor drafts, Tensor leaves, Tensor pages, "
                     "Tensor settings, int page_size, int model) -> ()")

void penalize(TorchTensor out, TorchTensor logits, TorchTensor texts, TorchTensor lengths, TorchTensor limits,
              TorchTensor draws, TorchTensor penalties, TorchTensor prompt_lengths) {
  rounds::penalize(TorchContext(logits), view(out), view(logits), {view(texts), view(lengths), view(limits)},
                   view(draws), view(penalties), view(prompt_lengths));
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, penalize,
                     "(Tensor(a!) out, Tensor logits, Tensor texts, Tensor lengths, Tensor limits, Tensor draws, "
                     "Tensor penalties, Tensor prompt_lengths) -> ()")

void accept(TorchTensor counts, TorchTensor moves, TorchTensor texts, TorchTensor lengths, TorchTensor limits,
            TorchTensor entries, TorchTensor picks, TorchTensor draws, TorchTensor logit_offsets) {
  rounds::accept(TorchContext(texts), view(counts), view(moves), {view(texts), view(lengths), view(limits)},
                 view(entries), view(picks), view(draws), view(logit_offsets));
}
SAMEBITS_TORCH_OP_IN(_samebits_rounds, accept,
                     "(Tensor(a!) counts, Tensor(b!) moves, Tensor(c!) texts, Tensor(d!) lengths, Tensor limits, "
                     "Tensor entries, Tensor picks, Tensor draws, Tensor logit_offsets) -> ()")

}  // namespace
}  // namespace samebits::binding
