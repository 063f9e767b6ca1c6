// Which items a block runs. Blocks stay for the whole call, so that one item's loads overlap the end of the last.
//
// The items are the whole units, and the chains of the split ones. Chains are numbered first chains first, so the units
// of one sequence run side by side and share its keys through L2, and a chain's predecessor is always an earlier item.
#pragma once

#include "ops/mla/cuda/shape.cuh"

namespace samebits::cuda {

// For one whole warp.
class MlaScheduler {
 public:
  SAMEBITS_DEVICE explicit MlaScheduler(const MlaParams& p)
      : p_(p), index_(blockIdx.x), guessing_(kStartsEarly && p.launch.workspace.queue_bytes == 0) {}

  // Passes over items that have no work. While the previous kernel ends the memory bus is idle, so the first item is
  // handed out twice: as a guess, before the wait, and for good after it.
  SAMEBITS_DEVICE MlaItem next() {
    for (;;) {
      MlaItem item{};
      item.guess = guessing_;
      guessing_ = false;
      if (!item.guess) {
        wait_for_earlier_kernels();
        let_next_kernel_start();  // only now, so that the fold kernel may read the lengths before its own wait
      }
      const bool exists = take(item);
      if (!item.guess) index_ += gridDim.x;
      // The vote tells the compiler that the warp leaves the loop as one, and so that the loaders never diverge.
      const bool has_work = item.unit.count > 0 && item.first_chain < item.unit.chains;
      if (__any_sync(kFullMask, exists ? has_work : !item.guess)) return item;
    }
  }

 private:
  // The next item by number, whether it has work or not. Returns false if there is none.
  SAMEBITS_DEVICE bool take(MlaItem& item) const {
    const MlaWorkspace& space = p_.launch.workspace;
    const int units = p_.rows.launch.units;
    volatile MlaQueue* queue = space.queue_bytes > 0 ? space.queue() : nullptr;
    int index = index_, whole = p_.rows.launch.schedule == AttentionSchedule::kSplit ? 0 : units, split_first = 0;
    if (queue) {
      // Only a running block takes an item, so one that waits for an earlier item's total never waits in vain.
      if (lane_id() == 0) index = atomicAdd(&space.queue()->next, 1);
      whole = queue->whole, split_first = queue->split_first;
      index = __shfl_sync(kFullMask, index, 0);
    }
    const int split = units - whole, chains = split * p_.launch.max_chains;
    if (index >= whole + chains) return false;

    const int chain_index = split_first ? index : index - whole;
    const bool is_chain = chain_index >= 0 && chain_index < chains;
    const int slot = is_chain ? chain_index % split : 0;
    const int place = is_chain ? whole + slot : split_first ? index - chains : index;
    // A causal sequence's last rows see the most keys, so they go first.
    item.unit = read_mla_unit(p_, queue ? queue->order[place] : units - 1 - place);
    item.first_chain = is_chain ? chain_index / split : 0;
    item.end_chain = is_chain ? item.first_chain + 1 : item.unit.chains;
    if (queue && is_chain) item.turns = space.queue()->turns + slot * MlaQueue::kTurns;
    if (!queue && is_chain) {
      item.state = space.unit_state((units - 1 - place) * p_.launch.max_chains + item.first_chain);
    } else if (space.block_states == 0) {
      item.state = space.unit_state(place);
    } else {
      item.state = is_chain ? space.unit_state(slot) : space.block_state(blockIdx.x);
    }
    return true;
  }

  const MlaParams& p_;
  int index_;
  bool guessing_;
};

}  // namespace samebits::cuda
