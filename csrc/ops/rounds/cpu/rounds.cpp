// The decoder's bookkeeping, which is too little for a second thread.
#include "ops/rounds/params.h"

#include "core/cpu/simd/vec.h"

namespace samebits::cpu {

template <Isa isa>
void launch(Backend<isa>, const LookUpParams& p) {
  for (int sequence = 0; sequence < p.texts.batch; ++sequence)
    p.write_draft(sequence, p.best_match(sequence, 0, 1), 0, 1);
}

template <Isa isa>
void launch(Backend<isa>, const PackParams& p) {
  for (int sequence = 0; sequence < p.texts.batch; ++sequence) p.measure(sequence);
  for (int sequence = 0; sequence <= p.texts.batch; ++sequence) p.place(sequence);
  for (int row = 0; row < p.rows; ++row) p.fill(row);
}

template <Isa isa>
void launch(Backend<isa>, const AcceptParams& p) {
  for (int sequence = 0; sequence < p.texts.batch; ++sequence) p.accept(sequence);
}

template void launch(Backend<kIsa>, const LookUpParams&);
template void launch(Backend<kIsa>, const PackParams&);
template void launch(Backend<kIsa>, const AcceptParams&);

}  // namespace samebits::cpu
