// torch.ops.samebits. Users call these schemas directly: only ever append an argument, and give it a default.
#include "binding/torch_bridge.h"
#include "samebits/attention.h"
#include "samebits/cache.h"
#include "samebits/linear.h"
#include "samebits/rows.h"
#include "samebits/sampling.h"

namespace samebits::binding {
namespace {

void attention(TorchTensor out, TorchTensor q, TorchTensor k_cache, TorchTensor v_cache, MaybeTensor seq_lens,
               MaybeTensor block_table, std::optional<double> scale, bool causal, std::optional<int64_t> window,
               std::optional<int64_t> window_right, std::optional<double> softcap, MaybeTensor sinks,
               MaybeTensor alibi_slopes, MaybeTensor k_scale, MaybeTensor v_scale, MaybeTensor key_starts,
               MaybeTensor row_offsets, MaybeTensor parents, std::optional<int64_t> lanes, MaybeTensor lse,
               MaybeTensor workspace, const std::optional<std::string>& schedule) {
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
                                        {causal, window, window_right, lanes, schedule}});
}
SAMEBITS_TORCH_OP(attention,
                  "(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor? seq_lens=None, "
                  "Tensor? block_table=None, float? scale=None, bool causal=True, int? window=None, "
                  "int? window_right=None, float? softcap=None, Tensor? sinks=None, Tensor? alibi_slopes=None, "
                  "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? key_starts=None, Tensor? row_offsets=None, "
                  "Tensor? parents=None, int? lanes=None, Tensor(b!)? lse=None, Tensor(c!)? workspace=None, "
                  "str? schedule=None) -> ()")

void merge_attention(TorchTensor out, TorchTensor lse, const std::vector<torch::stable::Tensor>& outs,
                     const std::vector<torch::stable::Tensor>& lses) {
  samebits::merge_attention(TorchContext(out), view(out), view(lse), view(outs), view(lses));
}
SAMEBITS_TORCH_OP(merge_attention, "(Tensor(a!) out, Tensor(b!) lse, Tensor[] outs, Tensor[] lses) -> ()")

void kv_write(TorchTensor k_cache, TorchTensor v_cache, TorchTensor k, TorchTensor v, MaybeTensor positions,
              MaybeTensor slots, MaybeTensor block_table, MaybeTensor row_offsets, MaybeTensor k_scale,
              MaybeTensor v_scale) {
  const KvCache cache{view(k_cache), view(v_cache), view(block_table), view(k_scale), view(v_scale)};
  samebits::kv_write(TorchContext(k_cache), cache, view(k), view(v), {view(positions), view(slots), view(row_offsets)});
}
SAMEBITS_TORCH_OP(kv_write,
                  "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? positions=None, "
                  "Tensor? slots=None, Tensor? block_table=None, Tensor? row_offsets=None, Tensor(c!)? k_scale=None, "
                  "Tensor(d!)? v_scale=None) -> ()")

void rope_kv_write(TorchTensor out, TorchTensor k_cache, TorchTensor v_cache, TorchTensor q, TorchTensor k,
                   TorchTensor v, TorchTensor positions, TorchTensor inv_freq, MaybeTensor slots,
                   MaybeTensor block_table, MaybeTensor row_offsets, MaybeTensor k_scale, MaybeTensor v_scale,
                   MaybeTensor q_weight, MaybeTensor k_weight, double eps, double weight_offset, bool interleaved,
                   double attention_factor) {
  const KvCache cache{view(k_cache), view(v_cache), view(block_table), view(k_scale), view(v_scale)};
  samebits::rope_kv_write(TorchContext(q), view(out), cache, view(q), view(k), view(v), view(positions), view(inv_freq),
                          {view(slots), view(row_offsets), view(q_weight), view(k_weight), eps, weight_offset,
                           interleaved, attention_factor});
}
SAMEBITS_TORCH_OP(rope_kv_write,
                  "(Tensor(a!) out, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor q, Tensor k, Tensor v, "
                  "Tensor positions, Tensor inv_freq, Tensor? slots=None, Tensor? block_table=None, "
                  "Tensor? row_offsets=None, Tensor(d!)? k_scale=None, Tensor(e!)? v_scale=None, "
                  "Tensor? q_weight=None, Tensor? k_weight=None, float eps=1e-06, float weight_offset=0.0, "
                  "bool interleaved=False, float attention_factor=1.0) -> ()")

void kv_accept(TorchTensor k_cache, TorchTensor v_cache, TorchTensor starts, TorchTensor path, MaybeTensor block_table,
               MaybeTensor k_scale, MaybeTensor v_scale) {
  const KvCache cache{view(k_cache), view(v_cache), view(block_table), view(k_scale), view(v_scale)};
  samebits::kv_accept(TorchContext(k_cache), cache, view(starts), view(path));
}
SAMEBITS_TORCH_OP(kv_accept,
                  "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor starts, Tensor path, Tensor? block_table=None, "
                  "Tensor(c!)? k_scale=None, Tensor(d!)? v_scale=None) -> ()")

void linear(TorchTensor out, TorchTensor x, TorchTensor weight, MaybeTensor bias, bool constant_weight) {
  samebits::linear(TorchContext(x), view(out), view(x), view(weight), view(bias), constant_weight);
}
SAMEBITS_TORCH_OP(linear,
                  "(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias=None, bool constant_weight=False) -> ()")

void embed(TorchTensor out, TorchTensor table, TorchTensor ids) {
  samebits::embed(TorchContext(table), view(out), view(table), view(ids));
}
SAMEBITS_TORCH_OP(embed, "(Tensor(a!) out, Tensor table, Tensor ids) -> ()")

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

void rope(TorchTensor out, TorchTensor x, TorchTensor positions, TorchTensor inv_freq, bool interleaved,
          double attention_factor) {
  samebits::rope(TorchContext(x), view(out), view(x), view(positions), view(inv_freq), interleaved, attention_factor);
}
SAMEBITS_TORCH_OP(rope,
                  "(Tensor(a!) out, Tensor x, Tensor positions, Tensor inv_freq, bool interleaved=False, "
                  "float attention_factor=1.0) -> ()")

void select(TorchTensor max, TorchTensor second, TorchTensor first, TorchTensor last, TorchTensor nan,
            TorchTensor logits) {
  samebits::select(TorchContext(logits), {view(max), view(second), view(first), view(last), view(nan)}, view(logits));
}
SAMEBITS_TORCH_OP(select,
                  "(Tensor(a!) max, Tensor(b!) second, Tensor(c!) first, Tensor(d!) last, Tensor(e!) nan, "
                  "Tensor logits) -> ()")

}  // namespace
}  // namespace samebits::binding
