// torch.ops.samebits.mla_attention and mla_write. The values' width is that of `out`.
// `kernel_name` is the wrapper's `kernel`: torch.compile cannot lower an op that has an argument of that name.
#include "binding/torch_bridge.h"
#include "samebits/error.h"
#include "samebits/mla.h"

namespace samebits::binding {
namespace {

void mla_attention(TorchTensor out, TorchTensor q, TorchTensor kv_cache, double scale, MaybeTensor seq_lens,
                   MaybeTensor block_table, bool causal, MaybeInt window, MaybeTensor sinks, MaybeTensor key_starts,
                   MaybeTensor row_offsets, bool lens_include_rows, MaybeTensor q_scale, MaybeTensor kv_scale,
                   MaybeTensor rope_cache, MaybeTensor indices, MaybeTensor index_counts, MaybeTensor index_positions,
                   MaybeTensor extra_cache, MaybeTensor extra_scale, MaybeTensor extra_rope_cache,
                   MaybeTensor extra_indices, MaybeTensor extra_index_counts, MaybeTensor extra_index_positions,
                   MaybeTensor lse, MaybeTensor workspace, MaybeText schedule, MaybeText kernel, MaybeTensor max_logits,
                   bool lse_omits_sink) {
  if (!extra_cache && (extra_scale || extra_rope_cache)) {
    throw Error("mla_attention: extra_scale and extra_rope_cache need extra_cache, got none");
  }
  MlaArgs args;
  args.out = view(out);
  args.q = view(q);
  args.cache = {view(kv_cache), view(kv_scale), view(rope_cache)};
  args.scale = scale;
  args.seq_lens = view(seq_lens);
  args.block_table = view(block_table);
  args.key_starts = view(key_starts);
  args.row_offsets = view(row_offsets);
  args.sinks = view(sinks);
  args.lens_include_rows = lens_include_rows;
  args.q_scale = view(q_scale);
  args.keys = {view(indices), view(index_counts), view(index_positions)};
  if (extra_cache) args.extra_cache = {view(*extra_cache), view(extra_scale), view(extra_rope_cache)};
  args.extra_keys = {view(extra_indices), view(extra_index_counts), view(extra_index_positions)};
  args.lse = view(lse);
  args.lse_omits_sink = lse_omits_sink;
  args.max_logits = view(max_logits);
  args.workspace = view(workspace);
  args.options = {causal, window, schedule, kernel};
  samebits::mla_attention(TorchContext(q), args);
}
SAMEBITS_TORCH_OP(mla_attention,
                  "(Tensor(a!) out, Tensor q, Tensor kv_cache, float scale, Tensor? seq_lens=None, "
                  "Tensor? block_table=None, bool causal=True, int? window=None, Tensor? sinks=None, "
                  "Tensor? key_starts=None, Tensor? row_offsets=None, bool lens_include_rows=True, "
                  "Tensor? q_scale=None, Tensor? kv_scale=None, Tensor? rope_cache=None, Tensor? indices=None, "
                  "Tensor? index_counts=None, Tensor? index_positions=None, Tensor? extra_cache=None, "
                  "Tensor? extra_scale=None, Tensor? extra_rope_cache=None, Tensor? extra_indices=None, "
                  "Tensor? extra_index_counts=None, Tensor? extra_index_positions=None, "
                  "Tensor(b!)? lse=None, Tensor(c!)? workspace=None, str? schedule=None, str? kernel_name=None, "
                  "Tensor(d!)? max_logits=None, bool lse_omits_sink=False) -> ()")

void mla_write(TorchTensor kv_cache, TorchTensor content, MaybeTensor rotary, MaybeTensor positions, MaybeTensor slots,
               MaybeTensor block_table, MaybeTensor row_offsets, MaybeTensor kv_scale, MaybeTensor rope_cache) {
  samebits::mla_write(TorchContext(kv_cache), {view(kv_cache), view(kv_scale), view(rope_cache)}, view(content),
                      view(rotary), view(block_table), {view(positions), view(slots), view(row_offsets)});
}
SAMEBITS_TORCH_OP(mla_write,
                  "(Tensor(a!) kv_cache, Tensor content, Tensor? rotary, Tensor? positions=None, Tensor? slots=None, "
                  "Tensor? block_table=None, Tensor? row_offsets=None, Tensor(b!)? kv_scale=None, "
                  "Tensor(c!)? rope_cache=None) -> ()")

}  // namespace
}  // namespace samebits::binding
