#include "ops/attention/checks.h"

#include <cmath>

#include "core/tensor_views.h"
#include "ops/attention/geometry.h"
#include "ops/attention/plan.h"
#include "ops/cache/checks.h"

namespace samebits {

void check_query_rows(Call& call, const QueryTensors& t, double scale, const AttentionOptions& options,
                      AttentionParams& p) {
  call.output("lse", t.lse).dtype(DType::kFloat32).shape(Shape(t.q).without_last());
  call.input("seq_lens", t.seq_lens).index().shape({p.sequences});
  call.input("key_starts", t.key_starts).index().shape({p.sequences});
  call.input("sinks", t.sinks).dtype({DType::kFloat32, p.dtype}).shape({t.q.size(1)});
  p.score_scale = static_cast<float>(scale * M_LOG2E);
  call.require(std::isfinite(p.score_scale), "scale needs to be finite, got ", scale);

  p.out = head_rows_of(t.out);
  p.q = head_rows_of(t.q);
  if (t.lse) p.lse = head_rows_of(*t.lse);
  if (t.sinks) {
    p.sinks = {t.sinks->data, 0, t.sinks->stride(0), 0};
    p.float_sinks = t.sinks->dtype == DType::kFloat32;
  }
  p.seq_lens = indices_of(t.seq_lens);
  p.key_starts = indices_of(t.key_starts);
  p.row_offsets = indices_of(t.row_offsets);
  p.rows = static_cast<int>(t.q.size(2));
  p.group = Divisor::of(t.q.size(1) / p.cache.heads.value);
  p.keys_before = keys_before(options);
  p.keys_after = keys_after(options);
}

AttentionParams check_sequence_values(ValueCheck& check, const SequenceTensors& tensors, AttentionParams p) {
  p.cache.block_table = check.indices(tensors.block_table);
  p.seq_lens = check.indices(tensors.seq_lens);
  p.key_starts = check.indices(tensors.key_starts);
  p.row_offsets = check.indices(tensors.row_offsets);
  check.row_offsets(p.row_offsets, p.sequences, p.rows);
  for (int index = 0; index < p.sequences; ++index) {
    const Sequence s = read_sequence(p, index);
    if (p.seq_lens)
      check.in_range("seq_lens", p.seq_lens.at(index), 0, p.cache.capacity - (p.lens_omit_rows ? s.rows : 0));
    if (p.key_starts) check.in_range("key_starts", p.key_starts.at(index), -kMaxPositions, p.cache.capacity);
    if (s.rows == 0) continue;
    const KeyRange keys = visible_keys(p, s, 0, s.rows - 1);
    check_pages(check, p.cache, index, s.start + keys.begin, s.start + keys.end);
  }
  return p;
}

}  // namespace samebits
