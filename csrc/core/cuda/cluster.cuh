// Messages between the blocks of a cluster. Before SM90, and in a launch without clusters, a block is a cluster of one.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/tensor_copy.cuh"

namespace samebits::cuda {

// Returns once every block of the cluster has got this far, so that its mailboxes are open.
SAMEBITS_DEVICE void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// meet_cluster(), for blocks that have done nothing yet but initialise barriers. It needs no full fence.
SAMEBITS_DEVICE void open_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
                   : "memory");
#endif
}

// meet_cluster(), without waiting for this thread's stores. It keeps a block's shared memory there for its readers.
SAMEBITS_DEVICE void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

// The rest, up to Mailbox, needs SM90 or later.

// The place that `address` has in block `rank`'s shared memory.
SAMEBITS_DEVICE uint32_t address_in_block(uint32_t address, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
  return address;
}

SAMEBITS_DEVICE float4 load_from_cluster(uint32_t address) {
  float4 v{};
#if __CUDA_ARCH__ >= 900
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
#endif
  return v;
}

// `barrier`, in the same block as `target`, counts the 16 bytes when they have landed.
SAMEBITS_DEVICE void send_to_cluster(uint32_t target, uint32_t barrier, float4 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(target),
      "r"(barrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
#endif
}

SAMEBITS_DEVICE void arrive_in_cluster(uint32_t barrier, bool wanted) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; @wanted mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(static_cast<int>(wanted))
      : "memory");
#endif
}

// Counts, once, the bytes that other blocks store into this one's shared memory. Unlike a cluster barrier, it costs the
// sender no fence. It lives in shared memory, and a block that expects bytes must wait for them before it exits.
struct Mailbox {
  MBarrier barrier;

  // By one thread, before meet_cluster().
  SAMEBITS_DEVICE void open() { barrier.init(1); }
  // By one thread, after it. Some of the bytes may have come already.
  SAMEBITS_DEVICE void expect(int bytes) { arrive_expecting(barrier, bytes); }

  // Stores 4 or 8 bytes at `place` in the shared memory of block `rank`, of a cluster of `blocks`.
  template <class T>
  SAMEBITS_DEVICE void send(T* place, T value, int rank, int blocks) {
    if (blocks == 1) {
      *place = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    const uint32_t target = address_in_block(shared_address(place), rank),
                   counter = address_in_block(barrier.address(), rank);
#define SAMEBITS_SEND(type, operand)                                                                                \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [%0], %1, [%2];" ::"r"(target), \
               operand, "r"(counter)                                                                                \
               : "memory")
    if constexpr (sizeof(T) == 8) {
      SAMEBITS_SEND("b64", "l"(bit_cast<uint64_t>(value)));
    } else {
      SAMEBITS_SEND("b32", "r"(bit_cast<uint32_t>(value)));
    }
#undef SAMEBITS_SEND
#endif
  }

  // By every thread of the block.
  SAMEBITS_DEVICE void receive(int blocks) const { blocks == 1 ? __syncthreads() : barrier.wait(0); }
};

}  // namespace samebits::cuda
