// Synchronising part of a block: named barriers, and the mbarriers of a producer-consumer ring. All from SM80 on.
#pragma once

#include "core/cuda/ptx.cuh"

namespace samebits::cuda {

// Like __syncthreads() for kThreads threads that give the same `id`, which is from 1 to 15.
template <int kThreads>
SAMEBITS_DEVICE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

SAMEBITS_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards a sync_threads() without waiting for it.
template <int kThreads>
SAMEBITS_DEVICE void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// sync_threads(), and whether any of them voted true.
template <int kThreads>
SAMEBITS_DEVICE bool any_of_threads(int id, bool vote) {
  int any;
  asm volatile(
      "{ .reg .pred vote, any; setp.ne.b32 vote, %1, 0; bar.red.or.pred any, %2, %3, vote; selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(static_cast<int>(vote)), "r"(id), "n"(kThreads)
      : "memory");
  return any;
}

// Between blocks, through global memory. One thread adds 1 for all the writes that it has synchronised with, and
// whoever sees the count also sees those.
SAMEBITS_DEVICE void publish_one_more(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
SAMEBITS_DEVICE void wait_as_warp_for(const int* flag, int value) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  } while (__any_sync(kFullMask, seen != value));
}

// A value that is the same across the warp, in a form in which the compiler knows that.
SAMEBITS_DEVICE int uniform(int value) { return __shfl_sync(kFullMask, value, 0); }
SAMEBITS_DEVICE int uniform_warp_id() { return uniform(warp_id()); }

#if __CUDA_ARCH__ >= 900
#define SAMEBITS_POLL "mbarrier.try_wait"
#else
#define SAMEBITS_POLL "mbarrier.test_wait"
#endif

// Lives in shared memory. A phase ends when the expected number of arrivals is reached.
//
// racecheck follows a chain of these, but not one with another kind of barrier in it. So a thread that has touched the
// data arrives for itself, which costs no more than one thread arriving for its warp.
struct MBarrier {
  uint64_t state;

  SAMEBITS_DEVICE uint32_t address() const { return shared_address(this); }
  SAMEBITS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  // Without a branch, which could make the compiler take the code after it for divergent.
  SAMEBITS_DEVICE void arrive_if(bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; .reg .b64 state; setp.ne.b32 wanted, %1, 0; @wanted mbarrier.arrive.shared.b64 state, "
        "[%0]; }" ::"r"(address()),
        "r"(static_cast<int>(wanted))
        : "memory");
  }
  // One arrival for each thread.
  SAMEBITS_DEVICE void arrive_as_warp() {
    __syncwarp();
    arrive_if(true);
  }
  // Arrives once this thread's asynchronous copies so far have landed.
  SAMEBITS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Whether wait() would return at once.
  SAMEBITS_DEVICE bool has_ended(uint32_t parity) const {
    int ended;
    asm volatile("{ .reg .pred ended; mbarrier.test_wait.parity.shared.b64 ended, [%1], %2; selp.b32 %0, 1, 0, ended; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended;
  }
  // Waits for the end of the latest phase with this parity. On a fresh barrier, parity 1 has ended.
  SAMEBITS_DEVICE void wait(uint32_t parity) const {
    asm volatile("{\n.reg .pred ended;\nagain: " SAMEBITS_POLL
                 ".parity.shared.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
  }
  // Arrives, and waits for the end of that phase.
  SAMEBITS_DEVICE void meet() {
    asm volatile(
        "{\n.reg .pred ended;\n.reg .b64 phase;\n"
        "mbarrier.arrive.shared.b64 phase, [%0];\n"
        "again: " SAMEBITS_POLL
        ".shared.b64 ended, [%0], phase;\n"
        "@!ended bra again;\n}" ::"r"(address())
        : "memory");
  }
};
#undef SAMEBITS_POLL

// A producer's or a consumer's place in a ring of stages.
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  SAMEBITS_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// The barriers of a ring: a stage is filled, read, and emptied again.
template <int kMaxStages>
struct RingBarriers {
  MBarrier filled[kMaxStages], emptied[kMaxStages];

  SAMEBITS_DEVICE void init_stage(int stage, int producer_arrivals, int consumer_arrivals) {
    filled[stage].init(producer_arrivals);
    emptied[stage].init(consumer_arrivals);
  }
  SAMEBITS_DEVICE void wait_until_empty(RingCursor at) const { emptied[at.stage].wait(at.parity ^ 1); }
  SAMEBITS_DEVICE void wait_until_filled(RingCursor at) const { filled[at.stage].wait(at.parity); }
};

}  // namespace samebits::cuda
