// A warp's stream of weights in linear's resident kernels: TMA copies into a ring of its own.
//
// A step is a few chunks of one fragment of 16 outputs. The fragments go in passes, and a pass goes along the warp's
// slice of the input axis, with a step for each of its fragments at every stop.
#pragma once

#include "core/cuda/tensor_copy.cuh"
#include "ops/linear/cuda/linear.cuh"

namespace samebits::cuda {

// The start of a block's shared memory. kWarps warps have rings, which follow it.
template <int kWarps>
struct alignas(kResidentHeaderBytes) RingHeader {
  MBarrier filled[kWarps][kMaxResidentStages];
  MBarrier turn;  // the next warp waits for earlier kernels and then ends it, since that wait cannot be polled
  uint32_t sink;

  SAMEBITS_DEVICE void init() {
    // A warp sets up one barrier at a time, whichever of its threads ask, so each takes its own.
    if (const int warp = uniform_warp_id(); warp < kWarps && elect_one_lane()) {
#pragma unroll
      for (MBarrier& barrier : filled[warp]) barrier.init(1);
    }
    if (threadIdx.x == kWarps * kWarp) turn.init(1);
    fence_async_proxy();
    __syncthreads();
  }
};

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
  SAMEBITS_DEVICE void advance(const WeightShare& share, int step_chunks) {
    if (++fragment < share.pass_end(pass_first)) return;
    chunk += step_chunks;
    if (chunk >= share.end_chunk) chunk = share.first_chunk, pass_first = fragment;
    fragment = pass_first;
  }
};

// Steps has kChunks and kBytes. Its prefetch() and copy() take a step's fragment, its first chunk and how many chunks
// the slice has left, and one thread calls them.
template <class Steps>
class WeightRing {
 public:
  // `filled` has a fresh barrier for each stage, which takes one arrival.
  SAMEBITS_DEVICE WeightRing(Steps steps, const WeightShare& share, MBarrier* filled, uint32_t memory, int stages)
      : steps_(steps), share_(share), filled_(filled), memory_(memory), stages_(stages), next_(share) {}

  // Asks L2 for the first steps. It is only a hint, so the weights may still change.
  SAMEBITS_DEVICE void prefetch(int steps) const {
    StepCursor step = next_;
#pragma unroll 1
    for (int i = 0; i < steps && !step.has_ended(share_); ++i, step.advance(share_, Steps::kChunks)) {
      if (elect_one_lane()) steps_.prefetch(step.fragment, step.chunk, share_.end_chunk - step.chunk);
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
    return memory_ + at_.stage * Steps::kBytes;
  }
  SAMEBITS_DEVICE void release() {
    __syncwarp();
    if (!next_.has_ended(share_)) load(at_.stage);
    at_.advance(stages_);
  }

 private:
  SAMEBITS_DEVICE void load(int stage) {
    if (elect_one_lane()) {
      steps_.copy(memory_ + stage * Steps::kBytes, filled_[stage], next_.fragment, next_.chunk,
                  share_.end_chunk - next_.chunk);
    }
    next_.advance(share_, Steps::kChunks);
  }

  Steps steps_;
  WeightShare share_;
  MBarrier* filled_;
  uint32_t memory_;
  int stages_;
  StepCursor next_;  // to load
  RingCursor at_;    // to multiply
};

}  // namespace samebits::cuda
