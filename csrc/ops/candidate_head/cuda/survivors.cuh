// A shortlist block's running best keys for each row, in shared memory.
//
// A row has a floor and an unordered buffer. A key is dropped only if it is below the floor, and a floor is always one
// that Kc real keys reach, so no candidate is ever lost.
#pragma once

#include "ops/candidate_head/cuda/radix_select.cuh"

namespace samebits::cuda {

// One warp keeps the best `kept` of `count` keys, and returns their floor. Not inlined: it is rare, and long.
static __device__ __noinline__ CandidateKey compact_keys(CandidateKey* keys, int count, int kept, uint32_t* bins) {
  __builtin_assume(__isShared(keys));
  __builtin_assume(__isShared(bins));
  const CandidateKey floor = select_floor<WarpTeam>(bins, kept, {}, [&](auto visit) {
#pragma unroll 4
    for (int i = lane_id(); i < count; i += kWarp) visit(keys[i]);
  });
  for (int first = 0, written = 0; first < count; first += kWarp) {
    const CandidateKey key = first + lane_id() < count ? keys[first + lane_id()] : kNoCandidate;
    const unsigned staying = __ballot_sync(kFullMask, key >= floor);
    __syncwarp();
    if (key >= floor) keys[written + __popc(staying & ((1u << lane_id()) - 1))] = key;
    written += __popc(staying);
  }
  return floor;
}

SAMEBITS_DEVICE CandidateKey warp_best_key(CandidateKey key) {
  const uint32_t high = __reduce_max_sync(kFullMask, static_cast<uint32_t>(key >> 32));
  return CandidateKey{high} << 32 | __reduce_max_sync(kFullMask, key >> 32 == high ? static_cast<uint32_t>(key) : 0u);
}

class Survivors {
 public:
  SAMEBITS_DEVICE Survivors(const CandidateHeadParams& p, char* shared)
      : p_(p),
        keys_(reinterpret_cast<CandidateKey*>(shared + p.launch.memory.survivors)),
        floors_(reinterpret_cast<CandidateKey*>(shared + p.launch.memory.floors)),
        margins_(reinterpret_cast<float*>(shared + p.launch.memory.margins)),
        counts_(reinterpret_cast<int*>(shared + p.launch.memory.counts)),
        bins_(reinterpret_cast<uint32_t*>(shared + p.launch.memory.bins) + warp_id() * kRadixBins) {}

  // A barrier must follow. The bucket's spare rows are zeros, and get a floor that they cannot reach.
  SAMEBITS_DEVICE void reset() const {
    const int row = threadIdx.x;
    if (row >= p_.launch.rows) return;
    restart(row, row >= p_.rows ? candidate_key(INFINITY, 0) : p_.launch.pilot_tiles ? p_.floor(row) : kNoCandidate, 0);
  }

  // By one warp, whose first four threads have a row's floor each, while no other offers. A barrier must follow.
  SAMEBITS_DEVICE void raise_floors(int first_row, CandidateKey floor) const {
    const int row = first_row + lane_id();
    if (lane_id() < 4 && row < p_.rows) restart(row, greater(floors_[row], floor), counts_[row]);
  }

  // For an even row and the next: a score cannot survive if its sum with this has the sign bit. A margin is never -0,
  // and a sum that is NaN has no sign bit.
  SAMEBITS_DEVICE float2 margins(int row) const { return *reinterpret_cast<const float2*>(margins_ + row); }

  // False if the key deserves a place and the buffer is full: offer it again after compact_full_rows().
  SAMEBITS_DEVICE bool offer(int row, CandidateKey key) const {
    if (key < floors_[row]) return true;
    const int slot = atomicAdd(counts_ + row, 1);
    if (slot < p_.launch.capacity) keys_[row * p_.launch.capacity + slot] = key;
    return slot < p_.launch.capacity;
  }

  // Between two barriers. Each of the first eight warps takes every eighth row.
  SAMEBITS_DEVICE void compact_full_rows() const {
    for (int row = warp_id(); row < p_.rows && warp_id() < kHeadWarps; row += kHeadWarps) {
      if (counts_[row] <= p_.launch.capacity) continue;
      const CandidateKey floor =
          compact_keys(keys_ + row * p_.launch.capacity, p_.launch.capacity, p_.candidates, bins_);
      if (lane_id() == 0) restart(row, greater(floors_[row], floor), p_.candidates);
    }
  }

  // After a barrier.
  SAMEBITS_DEVICE void publish(int block) const {
#pragma unroll 1
    for (int row = warp_id(); row < p_.rows; row += blockDim.x / kWarp) publish_row(row, block);
  }

 private:
  SAMEBITS_DEVICE void restart(int row, CandidateKey floor, int count) const {
    floors_[row] = floor;
    margins_[row] = 0.0f - score_of(floor);
    counts_[row] = count;
  }

  // Writes the list, and a copy of its leaders: the best of each thread's best. The header bounds all the others, so
  // the merge knows when it must read the whole list.
  SAMEBITS_DEVICE void publish_row(int row, int block) const {
    const CandidateKey* keys = keys_ + row * p_.launch.capacity;
    const int count = counts_[row], lane = lane_id(), leaders = p_.launch.leaders;
    CandidateKey best = lane < count ? keys[lane] : kNoCandidate, best_follower = kNoCandidate;
    int place = lane;
    if (count > leaders) {
      CandidateKey* list = p_.list(row, block);
      if (lane < count) list[lane] = best;
#pragma unroll 1
      for (int i = lane + kWarp; i < count; i += kWarp) {
        const CandidateKey key = list[i] = keys[i];
        best_follower = greater(best_follower, lesser(best, key));
        best = greater(best, key);
      }
      place = 0;
#pragma unroll 4
      for (int other = 0; other < lesser(count, kWarp); ++other) place += __shfl_sync(kFullMask, best, other) > best;
      best_follower = warp_best_key(place < leaders ? best_follower : best);
    }
    if (place < leaders) p_.leaders(row, block)[place] = best;
    if (lane == 0) p_.header(row, block) = {best_follower, count};
  }

  const CandidateHeadParams& p_;
  CandidateKey *keys_, *floors_;
  float* margins_;
  int* counts_;
  uint32_t* bins_;
};

}  // namespace samebits::cuda
