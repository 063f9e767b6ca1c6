#pragma once

#include <cstdint>
#include <functional>

namespace samebits {

// What an op borrows from its caller. The default runs on the calling thread, or on the default CUDA stream.
struct Context {
  using Task = void (*)(int64_t begin, int64_t end, void* state);

  // A cudaStream_t of the tensors' device, which must be the current device.
  void* stream = nullptr;

  // Runs `task` over pieces that cover [0, count), on up to `threads` threads, and returns when all are done.
  void (*parallel_for)(int64_t count, Task task, void* state) = nullptr;
  int threads = 1;

  // Gives 16-byte aligned scratch memory on the tensors' device, valid in stream order for this call. It is used only
  // when an op needs a workspace and was passed none.
  std::function<void*(int64_t bytes)> allocate;
};

}  // namespace samebits
