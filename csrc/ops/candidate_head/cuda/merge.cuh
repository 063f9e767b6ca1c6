// One block merges a row's lists.
//
// The leaders alone give a floor, and usually the winners. A list with a follower that reaches this floor is opened: it
// is read whole, in place of its leaders, and the selection runs again.
#pragma once

#include "ops/candidate_head/cuda/radix_select.cuh"

namespace samebits::cuda {

template <class Visit>
SAMEBITS_DEVICE void each_opened_key(const CandidateHeadParams& p, int row, const RescoreMemory& memory, Visit visit) {
  constexpr int kInFlight = 4;
  const unsigned capacity = p.launch.capacity, places = memory.opened_count * capacity;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < places; first += kInFlight * kHeadThreads) {
    CandidateKey keys[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned place = first + i * kHeadThreads;
      if (place >= places) break;
      const auto opened = memory.opened[place / capacity];
      if (place % capacity < opened.count) keys[i] = p.list(row, opened.list)[place % capacity];
    }
#pragma unroll
    for (const CandidateKey key : keys) visit(key);
  }
}

// The opened lists' keys in `range` are kept in shared memory if they fit, and otherwise read again for each round.
template <class Win>
SAMEBITS_DEVICE void merge_opened(const CandidateHeadParams& p, int row, RescoreMemory& memory, BlockKeys& leaders,
                                  KeyRange range, Win win) {
#pragma unroll
  for (int i = 0; i < leaders.kPerThread; ++i) {
    if (leaders.keys[i] >= range.least && memory.is_open[leaders.index(i) / p.launch.leaders])
      leaders.keys[i] = kNoCandidate;
  }
  each_opened_key(p, row, memory, [&](CandidateKey key) {
    if (key < range.least) return;
    const int slot = atomicAdd(&memory.follower_count, 1);
    if (slot < memory.kMaxFollowers) memory.followers[slot] = key;
  });
  __syncthreads();
  const int followers = memory.follower_count;
  const auto each_key = [&](auto visit) {
    leaders(visit);
    if (followers > memory.kMaxFollowers) return each_opened_key(p, row, memory, visit);
#pragma unroll 1
    for (int i = threadIdx.x; i < followers; i += kHeadThreads) visit(memory.followers[i]);
  };
  const CandidateKey floor = select_floor<BlockTeam>(memory.select.bins, p.candidates, range, each_key);
  each_key([&](CandidateKey key) {
    if (key >= floor) win(key);
  });
}

// Calls win(key) once for each of the row's Kc best keys, from any thread. `memory`'s counts start at 0.
template <class Win>
SAMEBITS_DEVICE void merge_lists(const CandidateHeadParams& p, int row, RescoreMemory& memory, Win win) {
  const int list = threadIdx.x;
  const ListHeader header = list < p.launch.blocks ? p.header(row, list) : ListHeader{};
  BlockKeys leaders(p.launch.blocks * p.launch.leaders, [&](int index) { return p.leaders(row, 0)[index]; });
  KeyRange range = leaders.range(memory.select);  // a list's best key is a leader, so no follower lies above it
  range.least = select_floor<BlockTeam>(memory.select.bins, p.candidates, range, leaders);

  const bool open = header.best_follower >= range.least;
  memory.is_open[list] = open;
  if (open) memory.opened[atomicAdd(&memory.opened_count, 1)] = {list, header.count};
  if (__syncthreads_or(open)) return merge_opened(p, row, memory, leaders, range, win);
  leaders([&](CandidateKey key) {
    if (key >= range.least) win(key);
  });
}

}  // namespace samebits::cuda
