// torch.ops.samebits.kv_write, rope_kv_write and kv_accept.
#include "binding/torch_bridge.h"
#include "samebits/cache.h"

namespace samebits::binding {
namespace {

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

}  // namespace
}  // namespace samebits::binding
