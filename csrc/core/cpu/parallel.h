#pragma once

#include <atomic>

#include "core/cpu/span.h"
#include "samebits/context.h"

namespace samebits::cpu {

// Work is counted in multiply-adds of the tiled kernels. An element of a row-wise op takes about this many.
inline constexpr double kElementWork = 8;
// Less than this is not worth waking a thread for: a few microseconds.
inline constexpr double kWorkWorthAThread = 65536;

inline int threads_for(const Context& context, double work) {
  if (!context.parallel_for) return 1;
  return static_cast<int>(greater(lesser<double>(context.threads, work / kWorkWorthAThread), 1.0));
}

// Calls body(i) for each i in [0, count), each costing about `work`. A thread takes the next run when it has finished
// its last, so neither uneven tasks nor a slow core hold up the rest.
template <class Body>
void parallel_for(const Context& context, int64_t count, double work, Body body) {
  const int64_t threads = lesser<int64_t>(threads_for(context, work * count), count);
  struct Queue {
    Body& body;
    int64_t count, run;
    alignas(64) std::atomic<int64_t> next;
  } queue{body, count, threads > 1 ? 1 + static_cast<int64_t>(kWorkWorthAThread / 2 / work) : count, 0};
  const Context::Task drain = [](int64_t, int64_t, void* state) {
    Queue& q = *static_cast<Queue*>(state);
    for (int64_t first; (first = q.next.fetch_add(q.run, std::memory_order_relaxed)) < q.count;) {
      for (int64_t i = first; i < lesser(first + q.run, q.count); ++i) q.body(i);
    }
  };
  threads > 1 ? context.parallel_for(threads, drain, &queue) : drain(0, 1, &queue);
}

// Cuts [0, size) at multiples of `step` into a range for each thread, and calls body(range). `work` is for one index.
template <class Body>
void parallel_ranges(const Context& context, int size, int step, double work, Body body) {
  const int parts = lesser(threads_for(context, work * size), ceil_div(size, step));
  parallel_for(context, parts, work * size / parts, [&](int64_t part) { body(even_part(size, step, part, parts)); });
}

}  // namespace samebits::cpu
