// A warp's stream of weights in linear's resident kernel: TMA copies into a ring of its own.
//
// A step is two chunks of one fragment of 16 outputs. The fragments go in passes, and a pass goes along the warp's
// slice of the input axis, with a step for each of its fragments at every stop.
#pragma once

#include "core/cuda/tensor_copy.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

inline constexpr int kBoxBytes = kFragment * kChunkBytes, kStepBytes = kStepChunks * kBoxBytes;

// A warp's part of the matrix: fragments from `first` up to `end`, and chunks likewise.
struct WeightShare {
  int first, end, first_chunk, end_chunk, pass_fragments;

  SAMEBITS_DEVICE int pass_end(int pass_first) const { return lesser(pass_first + pass_fragments, end); }
};

struct StepCursor {
  int pass_first, chunk, fragment;

  SAMEBITS_DEVICE explicit StepCursor(const WeightShare& share)
      : pass_first(share.first_chunk < share.end_chunk ? share.first : share.end),
        chunk(share.first_chunk),
        fragment(pass_first) {}

  SAMEBITS_DEVICE bool has_ended(const WeightShare& share) const { return pass_first >= share.end; }
  SAMEBITS_DEVICE void advance(const WeightShare& share) {
    if (++fragment < share.pass_end(pass_first)) return;
    chunk += kStepChunks;
    if (chunk >= share.end_chunk) chunk = share.first_chunk, pass_first = fragment;
    fragment = pass_first;
  }
};

class WeightRing {
 public:
  // `filled` has a fresh barrier for each stage, which takes one arrival.
  SAMEBITS_DEVICE WeightRing(const CUtensorMap& map, const WeightShare& share, MBarrier* filled, uint32_t memory,
                             int stages)
      : map_(map), share_(share), filled_(filled), memory_(memory), stages_(stages), next_(share) {}

  // Asks L2 for the first steps. It is only a hint, so the weights may still change.
  SAMEBITS_DEVICE void prefetch(int steps) const {
    StepCursor step = next_;
#pragma unroll 1
    for (int i = 0; i < steps && !step.has_ended(share_); ++i, step.advance(share_)) {
      if (!elect_one_lane()) continue;
      for (int chunk = step.chunk; chunk < lesser(step.chunk + kStepChunks, share_.end_chunk); ++chunk)
        prefetch_box(map_, chunk * kInputChunk, step.fragment * kFragment);
    }
  }

  // Until `turn` has ended, other kernels are running, and each of their reads queues behind all that these rings have
  // asked for. So a warp then has one step on its way at a time: 4 MB in all, which just keeps memory busy. Asking for
  // everything at once adds 5 us to a layer of a decode step.
  SAMEBITS_DEVICE void fill(const MBarrier& turn) {
#pragma unroll 1
    for (int stage = 0; stage < stages_ && !next_.has_ended(share_); ++stage) {
      if (stage > 0 && !__any_sync(kFullMask, turn.has_ended(0))) filled_[stage - 1].wait(0);
      load(stage);
    }
  }

  // The address of the next step's weights, which stay there until release().
  SAMEBITS_DEVICE uint32_t acquire() const {
    filled_[at_.stage].wait(at_.parity);
    return memory_ + at_.stage * kStepBytes;
  }
  SAMEBITS_DEVICE void release() {
    __syncwarp();
    if (!next_.has_ended(share_)) load(at_.stage);
    at_.advance(stages_);
  }

 private:
  SAMEBITS_DEVICE void load(int stage) {
    const bool both = next_.chunk + 1 < share_.end_chunk;
    const uint32_t target = memory_ + stage * kStepBytes;
    const int input = next_.chunk * kInputChunk, output = next_.fragment * kFragment;
    if (elect_one_lane()) {
      arrive_expecting(filled_[stage], both ? kStepBytes : kBoxBytes);
      copy_box(target, filled_[stage], read_policy(true), map_, input, output);
      if (both) copy_box(target + kBoxBytes, filled_[stage], read_policy(true), map_, input + kInputChunk, output);
    }
    next_.advance(share_);
  }

  const CUtensorMap& map_;
  WeightShare share_;
  MBarrier* filled_;
  uint32_t memory_;
  int stages_;
  StepCursor next_;  // to load
  RingCursor at_;    // to multiply
};

}  // namespace samebits::cuda
