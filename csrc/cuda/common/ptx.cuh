// One typed wrapper per PTX instruction that the portable kernels use.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define SAMEBITS_DEVICE __device__ __forceinline__

namespace samebits::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kFullMask = 0xFFFFFFFF;

SAMEBITS_DEVICE int lane_id() { return threadIdx.x % kWarp; }
SAMEBITS_DEVICE int warp_id() { return threadIdx.x / kWarp; }
SAMEBITS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Dependent launch, on SM90 and later: a kernel may start while the one in front still runs. Until
// wait_for_earlier_kernels() returns, it may write nothing and may use what it reads only as a hint. Every block waits
// before it exits, so that waiting for one kernel means waiting for all before it.
SAMEBITS_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
SAMEBITS_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Both, for a kernel that has nothing to do early.
SAMEBITS_DEVICE void take_turn() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}
#if __CUDA_ARCH__ >= 900
inline constexpr bool kStartsEarly = true;
#else
inline constexpr bool kStartsEarly = false;
#endif

// `source` and `bytes` are multiples of 16.
SAMEBITS_DEVICE void prefetch_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

// Copies `bytes` (0 to 16) and fills the rest of the 16 with zeros. With 0, `source` is not read.
SAMEBITS_DEVICE void copy_async_16(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}
SAMEBITS_DEVICE void copy_async_4(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
SAMEBITS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
SAMEBITS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

SAMEBITS_DEVICE void store_shared_byte(uint32_t target, uint32_t value) {
  asm volatile("st.shared.u8 [%0], %1;" ::"r"(target), "r"(value) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
SAMEBITS_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}
SAMEBITS_DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// c [16 x 8] += a [16 x 16] * b [16 x 8]. Lane 4g + t holds c's rows g and g + 8, at columns 2t and 2t + 1.
template <class T>
SAMEBITS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SAMEBITS_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    SAMEBITS_MMA("f16");
  } else {
    SAMEBITS_MMA("bf16");
  }
#undef SAMEBITS_MMA
}

// Within 2 units in the last place, and exactly 1 at 0.
SAMEBITS_DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace samebits::cuda
