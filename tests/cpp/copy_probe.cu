// One TMA copy, for tests/contracts/test_machine_code.py to compile for cards that the library was not built for.
#include "core/cuda/tensor_copy.cuh"

namespace samebits::cuda {

__global__ void probe(const __grid_constant__ CUtensorMap map, uint32_t target, uint64_t policy) {
  __shared__ MBarrier barrier;
  copy_box(target, barrier, policy, map, 0, 0, 0, 0);
}

}  // namespace samebits::cuda
