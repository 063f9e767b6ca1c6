// torch.ops.samebits.attention and merge_attention.
#include "binding/torch_bridge.h"
#include "samebits/attention.h"

namespace samebits::binding {
namespace {

void attention(TorchTensor out, TorchTensor q, TorchTensor k_cache, TorchTensor v_cache, MaybeTensor seq_lens,
               MaybeTensor block_table, std::optional<double> scale, bool causal, MaybeInt window,
               MaybeInt window_right, std::optional<double> softcap, MaybeTensor sinks, MaybeTensor alibi_slopes,
               MaybeTensor k_scale, MaybeTensor v_scale, MaybeTensor key_starts, MaybeTensor row_offsets,
               MaybeTensor parents, MaybeTensor lse, MaybeTensor workspace, MaybeText schedule) {
  const KvCache cache{view(k_cache), view(v_cache), view(block_table), view(k_scale), view(v_scale)};
  samebits::attention(TorchContext(q), {view(out),
                                        view(q),
                                        cache,
                                        view(seq_lens),
                                        view(key_starts),
                                        view(row_offsets),
                                        view(parents),
                                        view(sinks),
                                        view(alibi_slopes),
                                        view(lse),
                                        view(workspace),
                                        scale,
                                        softcap,
                                        {causal, window, window_right, schedule}});
}
SAMEBITS_TORCH_OP(attention,
                  "(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor? seq_lens=None, "
                  "Tensor? block_table=None, float? scale=None, bool causal=True, int? window=None, "
                  "int? window_right=None, float? softcap=None, Tensor? sinks=None, Tensor? alibi_slopes=None, "
                  "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? key_starts=None, Tensor? row_offsets=None, "
                  "Tensor? parents=None, Tensor(b!)? lse=None, Tensor(c!)? workspace=None, "
                  "str? schedule=None) -> ()")

void merge_attention(TorchTensor out, TorchTensor lse, const std::vector<torch::stable::Tensor>& outs,
                     const std::vector<torch::stable::Tensor>& lses) {
  samebits::merge_attention(TorchContext(out), view(out), view(lse), view(outs), view(lses));
}
SAMEBITS_TORCH_OP(merge_attention, "(Tensor(a!) out, Tensor(b!) lse, Tensor[] outs, Tensor[] lses) -> ()")

}  // namespace
}  // namespace samebits::binding
