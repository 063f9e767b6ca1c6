#pragma once

#include "samebits/context.h"

namespace samebits::cpu {

// Below about this many multiply-adds, waking the pool costs more than it saves.
inline constexpr double kWorkWorthThreads = 32768;

// Calls body(i) for each i in [0, count), each costing about `work` multiply-adds.
template <class Body>
void parallel_for(const Context& context, int64_t count, double work, Body body) {
  const Context::Task task = [](int64_t begin, int64_t end, void* state) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(state))(i);
  };
  if (context.parallel_for && context.threads > 1 && count > 1 && work * count >= kWorkWorthThreads) {
    context.parallel_for(count, task, &body);
  } else {
    task(0, count, &body);
  }
}

}  // namespace samebits::cpu
