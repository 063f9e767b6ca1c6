// The decoder's bookkeeping. Only the penalties are enough work for a second thread.
#include "ops/rounds/params.h"

#include "core/cpu/parallel.h"
#include "core/cpu/simd/vec.h"

namespace samebits::cpu {

template <Isa isa>
void launch(Backend<isa>, const LookUpParams& p) {
  for (int entry = 0; entry < p.entries.count; ++entry) {
    const Segment segment = p.entries.segment(entry, p.texts);
    p.write_draft(entry, segment, p.best_match(segment, 0, 1), 0, 1);
  }
}

template <Isa isa>
void launch(Backend<isa>, const PackParams& p) {
  int64_t rows = 0, logit_rows = 0;
  for (int entry = 0; entry < p.entries.count; ++entry) {
    p.fill(entry, rows, logit_rows, 0, 1);
    const Segment segment = p.segment(entry);
    rows += segment.rows(), logit_rows += segment.logit_rows();
  }
  p.pad(rows, logit_rows, 0, 1);
}

template <Isa isa>
void launch(Backend<isa> backend, const PenalizeParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.rows, kElementWork * p.width, [&](int64_t row) {
      p.clear(row, 0, 1);
      p.tally(row, 0, 1, [](int32_t* tally) { *tally |= PenalizeParams::kInPrompt; }, [](int32_t* tally) { ++*tally; });
      const auto* logits = p.logits.row<decltype(element)>(row);
      int32_t* out = p.out.row<int32_t>(row);
      for (int token = 0; token < p.width; ++token)
        out[token] = bits_of(p.penalized(row, widen(logits[token]), out[token]));
    });
  });
}

template <Isa isa>
void launch(Backend<isa>, const AcceptParams& p) {
  for (int entry = 0; entry < p.entries.count; ++entry) p.accept(entry);
}

template void launch(Backend<kIsa>, const LookUpParams&);
template void launch(Backend<kIsa>, const PackParams&);
template void launch(Backend<kIsa>, const PenalizeParams&);
template void launch(Backend<kIsa>, const AcceptParams&);

}  // namespace samebits::cpu
