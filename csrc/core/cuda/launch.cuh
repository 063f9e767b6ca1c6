#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/backends.h"

namespace samebits::cuda {

// Throws Error, naming the op.
void check(const char* op, cudaError_t status);

// How much of an SM's L1 becomes shared memory. It cannot change while a block runs there, so a kernel that should
// share SMs with a dependent one asks for the largest.
enum class Carveout { kAsNeeded, kLargest };

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  Carveout carveout = Carveout::kAsNeeded;
  int cluster_blocks = 1;  // more needs SM90
};

// Lets `kernel` use all the shared memory that the device allows a block.
void raise_shared_limit(const char* op, const void* kernel, int device, Carveout carveout);

// Launches with PDL, so `kernel` must call wait_for_earlier_kernels().
template <auto kernel, class... Arguments>
void launch_kernel(const char* op, const Backend& backend, Grid grid, const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > 0 || grid.carveout == Carveout::kLargest) {
    static std::atomic<uint64_t> prepared_devices{0};
    const uint64_t bit = backend.device < 64 ? uint64_t{1} << backend.device : 0;
    if (!(prepared_devices & bit)) {
      raise_shared_limit(op, reinterpret_cast<const void*>(kernel), backend.device, grid.carveout);
      prepared_devices |= bit;
    }
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(backend.stream);
  config.attrs = attributes;
  config.numAttrs = grid.cluster_blocks > 1 ? 2 : backend.dependent_launch ? 1 : 0;
  check(op,
        grid.blocks > INT32_MAX ? cudaErrorInvalidConfiguration : cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace samebits::cuda
