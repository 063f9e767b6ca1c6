// The blocks that share one row of logits: a cluster on SM90 and later, and otherwise one block.
#pragma once

#include <cooperative_groups.h>

#include "core/cuda/cluster.cuh"

namespace samebits::cuda {

inline constexpr int kMaxTeamBlocks = 8;  // the largest cluster that every such device runs

// Every thread of the team must make the same calls in the same order.
struct Team {
  int blocks, member;

  // What a block has stored in its shared memory before this, the others may read after it.
  SAMEBITS_DEVICE void meet() const { blocks == 1 ? __syncthreads() : meet_cluster(); }

  // Block `other`'s copy of a variable in shared memory. That block must not exit before a later meet().
  template <class T>
  SAMEBITS_DEVICE T read(T& variable, int other) const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return *cooperative_groups::this_cluster().map_shared_rank(&variable, other);
#endif
    return variable;
  }
};

// A Value is whole 64-bit words, has join(), and is the identity when all zeros.
template <class Value>
struct Words {
  static constexpr int kCount = sizeof(Value) / 8;
  uint64_t words[kCount];
};

// Over each group of kLanes neighbouring threads.
template <int kLanes, class Value>
SAMEBITS_DEVICE Value join_lanes(Value value) {
#pragma unroll
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
    auto other = bit_cast<Words<Value>>(value);
#pragma unroll
    for (uint64_t& word : other.words) word = __shfl_xor_sync(kFullMask, word, gap);
    value.join(bit_cast<Value>(other));
  }
  return value;
}

// Shared memory for join_team().
template <class Value>
struct JoinSpace {
  Value warps[kWarp];
  Value block[2];  // by turns: another block may still be reading the last one
  Value team;
};

// Joins every thread's value, and gives each the result. `turn` must differ from that of the last call on `space`,
// unless the team has met since.
template <class Value>
SAMEBITS_DEVICE Value join_team(const Team& team, JoinSpace<Value>& space, int turn, Value value) {
  value = join_lanes<kWarp>(value);
  if (lane_id() == 0) space.warps[warp_id()] = value;
  __syncthreads();
  if (warp_id() == 0) {
    value = join_lanes<kWarp>(lane_id() < blockDim.x / kWarp ? space.warps[lane_id()] : Value{});
    if (lane_id() == 0) space.block[turn] = value;
  }
  team.meet();
  if (warp_id() == 0) {
    value = join_lanes<kMaxTeamBlocks>(lane_id() < team.blocks ? team.read(space.block[turn], lane_id()) : Value{});
    if (lane_id() == 0) space.team = value;
  }
  __syncthreads();
  return space.team;
}

}  // namespace samebits::cuda
