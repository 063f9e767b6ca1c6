// The queue kernel's scheduler: one warp takes items from the queue, and turns them into tasks.
#pragma once

#include "ops/attention/cuda/queue_shape.cuh"

namespace samebits::cuda {

// Calls body(task, whether it has work, its place) for each task, and then lets the scheduler refill it.
template <class S, class Body>
SAMEBITS_DEVICE void for_each_task(QueueShared<S>& shared, const MBarrier* ready, Body body) {
#pragma unroll 1
  for (RingCursor at;; at.advance(kTaskSlots)) {
    ready[at.stage].wait(at.parity);
    Task& task = shared.tasks[at.stage];
    const int kind = uniform(task.kind);
    body(task, kind == Task::kWork, at);
    if (kind == Task::kStop) return;
    shared.task_barriers.emptied[at.stage].arrive_as_warp();
  }
}

class Scheduler {
 public:
  // Tickets are handed out at run time from the first on: a block that has not started must not hold an item that
  // others wait for.
  SAMEBITS_DEVICE explicit Scheduler(const AttentionParams& p) : p_(p), head_(QueueHead::of(p)) {
    draw_ticket();
    tickets_ = __ldcg(&head_.counts.items) * p.cache.heads;
  }

  // Refills a task that all have finished. The block stops once the `other` task cannot need another pass either.
  SAMEBITS_DEVICE Task::Kind refill(Task& task, const Task& other) {
    if (!holds_ticket_) draw_ticket();
    const bool worked = uniform(task.kind == Task::kWork);
    const bool works = (worked && run_again(task)) || take_item(task, worked);
    const Task::Kind kind = works ? Task::kWork : uniform(other.kind) == Task::kWork ? Task::kNothing : Task::kStop;
    __syncwarp();
    if (lane_id() == 0) task.kind = kind, task.saw_nan = 0;
    __syncwarp();
    return kind;
  }

 private:
  // Only lane 0 has it, and does not wait for it.
  SAMEBITS_DEVICE void draw_ticket() {
    ticket_ = lane_id() == 0 ? atomicAdd(&head_.next_item, 1) : 0;
    holds_ticket_ = true;
  }

  SAMEBITS_DEVICE bool run_again(Task& task) const {
    Item& item = task.item;
    if (__builtin_expect(!uniform(item.alone || (task.saw_nan && item.may_leak)), true)) return false;
    const Unit last = item.pass.unit;
    const Unit rows = query_alone(p_, last, last.first + (item.alone ? last.count : 0), item.unit_end);
    if (uniform(rows.count <= 0)) return false;
    __syncwarp();
    if (lane_id() == 0) item.pass = Pass(p_, rows, item.pass.kv_head, item.pass.tiles, task.paths), item.alone = true;
    return true;
  }

  // Heads vary fastest, so the blocks that read one token's heads run together. A thread copies a word of the item.
  SAMEBITS_DEVICE bool take_item(Task& task, bool worked) {
    constexpr int kHeadWord = offsetof(Item, pass.kv_head) / 4, kCountWord = offsetof(Item, pass.unit.count) / 4;
    __syncwarp();
    if (worked && lane_id() == 0 && task.item.cut >= 0) publish_one_more(&head_.finished_items[task.item.cut]);
    int word;
#pragma unroll 1
    for (;; draw_ticket()) {
      const int ticket = uniform(ticket_);
      if (ticket >= uniform(tickets_)) return false;
      word = __ldcg(reinterpret_cast<const int*>(head_.items() + ticket / p_.cache.heads) + lane_id());
      if (lane_id() == kHeadWord) word = ticket % p_.cache.heads;
      if (__shfl_sync(kFullMask, word, kCountWord) > 0) break;
    }
    holds_ticket_ = false;
    reinterpret_cast<int*>(&task.item)[lane_id()] = word;
    __syncwarp();
    if (__builtin_expect(p_.parents && uniform(task.item.pass.unit.sequence.tree), false))
      load_paths(task.item.pass.unit.sequence, task.paths);
    return true;
  }

  // A parent is an earlier row, so each node adds itself to a path that is already there.
  SAMEBITS_DEVICE void load_paths(const Sequence& sequence, uint64_t* paths) const {
    const int nodes = uniform(sequence.rows);
#pragma unroll 1
    for (int first = 0; first < nodes; first += kWarp) {
      const int row = sequence.first_row + lesser(first + lane_id(), nodes - 1);
      const int own = clamp_to_int(p_.parents.at(sequence.batch, row), -1, kMaxTreeNodes);
#pragma unroll 1
      for (int node = first; node < lesser(first + kWarp, nodes); ++node) {
        const int parent = __shfl_sync(kFullMask, own, node);
        if (lane_id() == 0) paths[node] = uint64_t{1} << node | (parent >= 0 && parent < node ? paths[parent] : 0);
      }
    }
  }

  const AttentionParams& p_;
  QueueHead& head_;
  int tickets_, ticket_;
  bool holds_ticket_;
};

}  // namespace samebits::cuda
