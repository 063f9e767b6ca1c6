// Exact selection of the best keys, by narrowing their range 256 times a round. Every stage that keeps a top-k uses it.
#pragma once

#include "core/cuda/reduce.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// The threads that select together.
struct WarpTeam {
  static constexpr int kSize = kWarp;
  SAMEBITS_DEVICE static void sync() { __syncwarp(); }
};
struct BlockTeam {
  static constexpr int kSize = kHeadThreads;
  SAMEBITS_DEVICE static void sync() { __syncthreads(); }
};

// The bin that holds the wanted key.
struct RadixStep {
  int bin;     // -1 if there are too few keys
  int wanted;  // from that bin; 0 if all of it
};

// Each warp works this out for itself. A thread takes eight bins, the first thread the highest.
SAMEBITS_DEVICE RadixStep find_bin(const uint32_t* bins, int wanted) {
  const int lowest = kRadixBins - 8 * (lane_id() + 1);
  const uint4 low = *reinterpret_cast<const uint4*>(bins + lowest);
  const uint4 high = *reinterpret_cast<const uint4*>(bins + lowest + 4);
  const uint32_t counts[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const int own = (low.x + low.y + low.z + low.w) + (high.x + high.y + high.z + high.w);
  int left = wanted - (warp_running_sum(own) - own), found = -1;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const int count = counts[i];
    if (left > 0 && left <= count) found = (lowest + i) << 16 | (left == count ? 0 : left);
    left -= count;
  }
  found = __reduce_max_sync(kFullMask, found);
  return {found >> 16, found & 0xFFFF};
}

struct KeyRange {
  CandidateKey least = kNoCandidate + 1, most = ~kNoCandidate;
};

// Of the keys in `range`: a floor that exactly `wanted` reach, or if there are fewer, one that every key reaches.
// each_key(visit) calls visit(key) for this thread's share of the keys, which must be distinct. `bins` is the team's.
template <class Team, class EachKey>
SAMEBITS_DEVICE CandidateKey select_floor(uint32_t* bins, int wanted, KeyRange range, const EachKey& each_key) {
  CandidateKey floor = range.least, span = range.most - range.least;
  while (wanted > 0) {
    const int shift = greater(56 - __clzll(span), 0);
#pragma unroll
    for (int i = 0; i < kRadixBins; i += Team::kSize) bins[i + threadIdx.x % Team::kSize] = 0;
    Team::sync();
    each_key([&](CandidateKey key) {
      if (key - floor <= span) atomicAdd(bins + ((key - floor) >> shift), 1);
    });
    Team::sync();
    const RadixStep step = find_bin(bins, wanted);
    Team::sync();
    if (step.bin < 0) return kNoCandidate + 1;
    const CandidateKey skipped = static_cast<CandidateKey>(step.bin) << shift;
    floor += skipped;
    span = lesser(span - skipped, (CandidateKey{1} << shift) - 1);
    wanted = shift > 0 ? step.wanted : 0;
  }
  return floor;
}

// Up to kMaxLeaders keys in a block's registers, at least one of them real.
struct BlockKeys {
  static constexpr int kPerThread = kMaxLeaders / kHeadThreads;
  CandidateKey keys[kPerThread];
  int count;

  SAMEBITS_DEVICE static int index(int i) { return i * kHeadThreads + threadIdx.x; }

  template <class KeyAt>
  SAMEBITS_DEVICE BlockKeys(int key_count, KeyAt key_at) : count(key_count) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) keys[i] = index(i) < count ? key_at(index(i)) : kNoCandidate;
  }

  template <class Visit>
  SAMEBITS_DEVICE void operator()(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (i * kHeadThreads >= count) break;
      visit(keys[i]);
    }
  }

  // From their least score to their greatest. Starting there, one round usually finishes a selection.
  SAMEBITS_DEVICE KeyRange range(SelectMemory& memory) const {
    uint32_t least = UINT32_MAX, most = 0;  // `least` is one less, so that kNoCandidate wraps around
    (*this)([&](CandidateKey key) {
      least = lesser(least, static_cast<uint32_t>(key >> 32) - 1);
      most = greater(most, static_cast<uint32_t>(key >> 32));
    });
    least = __reduce_min_sync(kFullMask, least);
    most = __reduce_max_sync(kFullMask, most);
    if (lane_id() == 0) {
      memory.least[warp_id()] = least;
      memory.most[warp_id()] = most;
    }
    __syncthreads();
    least = __reduce_min_sync(kFullMask, memory.least[lane_id() % kHeadWarps]) + 1;
    most = __reduce_max_sync(kFullMask, memory.most[lane_id() % kHeadWarps]);
    return {CandidateKey{least} << 32, CandidateKey{most} << 32 | UINT32_MAX};
  }
};
static_assert(kMaxLists * kHeadWarps <= kMaxLeaders, "the pilot's maxima fit too");

}  // namespace samebits::cuda
