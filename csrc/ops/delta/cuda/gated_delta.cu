// gated_delta. recurrence.cuh has a block's map and the order of sums.
//
// Four warps hold the state and apply the tokens. The others stage the next tokens meanwhile: one warp for steps, whose
// time goes to moving the states, and four for prompts.
#include "core/cuda/barriers.cuh"
#include "ops/delta/cuda/recurrence.cuh"

namespace samebits::cuda {
namespace {

constexpr int kStepTokens = kWarp / kTeam, kPromptTokens = kTeams;

SAMEBITS_INLINE constexpr int threads_for(int tokens) { return kDeltaThreads + kTeam * tokens; }

template <class T, int kColumns, int kTokens, bool kWhole>
__global__ void __launch_bounds__(threads_for(kTokens), kTokens == kStepTokens ? 3
                                                        : kWhole               ? 2
                                                                               : 1)
    gated_delta_kernel(const __grid_constant__ DeltaParams p, Divisor parts, Divisor heads) {
  __shared__ StagedTokens<kColumns, kTokens> staged[2];
  DeltaBlock<T, kColumns> block;
  if (!block.start(p, parts, heads)) return;
  const DeltaTokens& t = block.tokens;
  if (uniform_warp_id() >= kDeltaThreads / kWarp) {
    TokenLoader<T, kColumns, kTokens, kWhole> loader;
    loader.fetch(p, block, t.held);
#pragma unroll 1
    for (int first = t.held, buffer = 0; first < t.end; first += kTokens, buffer ^= 1) {
      loader.stage(staged[buffer], p, block, first, -expf(widen(block.a_log)), widen(block.dt_bias));
      if (first + kTokens < t.end) loader.fetch(p, block, first + kTokens);
      sync_threads<threads_for(kTokens)>(1);
    }
    return;
  }
  Row state[kColumns];
  block.template load<kWhole>(p, state);
  T* out = block.first_output(p);
#pragma unroll 1
  for (int first = t.held, buffer = 0; first < t.end; first += kTokens, buffer ^= 1) {
    sync_threads<threads_for(kTokens)>(1);
    if (kTokens == kPromptTokens && block.is_inside_prompt(first, kTokens)) {
      block.apply_all(p, staged[buffer], state, out);
    } else {
      block.template apply_each<kWhole>(p, staged[buffer], first, state, out);
    }
  }
}

// Loads wait in L1, so the states arrive faster if shared memory leaves it room.
template <class T, int kColumns, int kTokens, bool kWhole = true>
void launch_instance(const Backend& backend, const DeltaParams& p) {
  const int parts = ceil_div(p.value_dim, kTeams * kColumns);
  const int64_t items = p.sequences.count + (p.sequences.row_offsets ? 1 : 0);  // one more, for the rows of none
  const Grid grid{items * p.heads * parts, threads_for(kTokens), 0,
                  kTokens == kStepTokens ? Carveout::kAsNeeded : Carveout::kLargest};
  launch_kernel<gated_delta_kernel<T, kColumns, kTokens, kWhole>>("gated_delta", backend, grid, p, Divisor::of(parts),
                                                                  Divisor::of(p.heads));
}

}  // namespace

// Four columns need fewer reads of shared memory for each, but make half the blocks.
void launch(const Backend& backend, const DeltaParams& p) {
  const SequenceList& list = p.sequences;
  const int64_t wide_blocks = int64_t{list.count} * p.heads * ceil_div(p.value_dim, 4 * kTeams);
  // A ragged call's mean may hide a prompt.
  const bool is_short = list.rows <= (list.row_offsets ? int64_t{list.count} * kPromptTokens / 2 : kPromptTokens);
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (!p.whole) return launch_instance<T, 2, kPromptTokens, false>(backend, p);
    if (!is_short) return launch_instance<T, 2, kPromptTokens>(backend, p);
    wide_blocks >= 4 * backend.sm_count ? launch_instance<T, 4, kStepTokens>(backend, p)
                                        : launch_instance<T, 2, kStepTokens>(backend, p);
  });
}

}  // namespace samebits::cuda
