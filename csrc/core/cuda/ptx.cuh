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
// The same, in a form that the compiler keeps in a register. It would read lane_id() afresh in a loop, for 50 cycles.
SAMEBITS_DEVICE int kept_lane_id() { return __shfl_sync(kFullMask, lane_id(), lane_id()) % unsigned{kWarp}; }
// `value`, which the compiler must then keep in a register and cannot work out afresh in every turn of a loop.
SAMEBITS_DEVICE uint32_t kept(uint32_t value) { return __shfl_sync(kFullMask, value, lane_id()); }
SAMEBITS_DEVICE const char* kept(const char* address) {
  return reinterpret_cast<const char*>(__shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(address), lane_id()));
}
SAMEBITS_DEVICE int warp_id() { return threadIdx.x / kWarp; }
SAMEBITS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch (PDL), on SM90 and later: a kernel may start while the previous one still runs. Until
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
// The first read of each line of a kernel's arguments misses the constant cache, for about 0.3 us. This takes those
// misses at once, before the wait. `sink` is any word of shared memory that holds nothing yet.
template <class Arguments>
SAMEBITS_DEVICE void touch_arguments(const Arguments& arguments, uint32_t& sink) {
  uint32_t mixed = 0;
#pragma unroll
  for (int word = 0; word < sizeof arguments / 4; word += 8)
    mixed ^= reinterpret_cast<const uint32_t*>(&arguments)[word];
  if (threadIdx.x == 0) *static_cast<volatile uint32_t*>(&sink) = mixed;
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

SAMEBITS_DEVICE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Copies 4, 8 or 16 bytes; or, with `zeros`, writes zeros and does not read `source`.
template <int kBytes>
SAMEBITS_DEVICE void copy_async(uint32_t target, const void* source, bool zeros = false) {
#define SAMEBITS_COPY(cache)                                                   \
  asm volatile("{ .reg .pred zeros; setp.ne.b32 zeros, %3, 0; cp.async." cache \
               " [%0], [%1], %2, zeros; }" ::"r"(target),                      \
               "l"(source), "n"(kBytes), "r"(static_cast<int>(zeros))          \
               : "memory")
  if constexpr (kBytes == 16) {
    SAMEBITS_COPY("cg.shared.global.L2::256B");
  } else {
    SAMEBITS_COPY("ca.shared.global");
  }
#undef SAMEBITS_COPY
}
// An L2 policy. Data that is read once should not push out data that will be read again.
SAMEBITS_DEVICE uint64_t read_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Through L2 alone, and without a branch; zeros if not `wanted`. These keep their order among themselves.
template <class Words>
SAMEBITS_DEVICE Words load_global_16_if(bool wanted, const void* source) {
  uint32_t w[4] = {};
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
               : "l"(source), "r"(static_cast<int>(wanted))
               : "memory");
  Words words;
  memcpy(&words, w, sizeof w);
  return words;
}
// The same for one word, which is `word` if it is not `wanted`.
SAMEBITS_DEVICE uint32_t load_global_4_or(uint32_t word, bool wanted, const void* source) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.cg.b32 %0, [%1]; }"
               : "+r"(word)
               : "l"(source), "r"(static_cast<int>(wanted))
               : "memory");
  return word;
}
// Without a branch.
SAMEBITS_DEVICE void store_global_16_if(bool wanted, void* target, uint4 w) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(static_cast<int>(wanted))
      : "memory");
}

// Subnormal operands and results become zeros.
SAMEBITS_DEVICE float add_flushing(float a, float b) {
  asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
SAMEBITS_DEVICE float multiply_flushing(float a, float b) {
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// add_flushing() into four floats of global memory. L2 does the adding, so the thread does not wait.
SAMEBITS_DEVICE void add_to_global(float* target, float4 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
#else
  atomicAdd(target, v.x), atomicAdd(target + 1, v.y), atomicAdd(target + 2, v.z), atomicAdd(target + 3, v.w);
#endif
}

// copy_async<16>() under a read_policy(). nvcc 13.0 can miscompile it: see tests/contracts/test_machine_code.py.
SAMEBITS_DEVICE void copy_async_under(uint64_t policy, uint32_t target, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, "
      "zeros, %3; }" ::"r"(target),
      "l"(source), "r"(static_cast<int>(zeros)), "l"(policy)
      : "memory");
}
// copy_async<16>() if `wanted`, without a branch.
SAMEBITS_DEVICE void copy_async_if(bool wanted, uint32_t target, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred zeros, wanted; setp.ne.b32 zeros, %2, 0; setp.ne.b32 wanted, %3, 0; "
      "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(target),
      "l"(source), "r"(static_cast<int>(zeros)), "r"(static_cast<int>(wanted))
      : "memory");
}
SAMEBITS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
SAMEBITS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for a count that is known only at run time. Above kMost, it waits for more than it must.
template <int kMost>
SAMEBITS_DEVICE void wait_for_copies(int pending) {
  if constexpr (kMost > 1) {
    if (pending < kMost) return wait_for_copies<kMost - (kMost > 3 ? 2 : 1)>(pending);
  }
  wait_for_copies<kMost>();
}

SAMEBITS_DEVICE uint4 load_shared_16(uint32_t source) {
  uint4 w;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "r"(source)
               : "memory");
  return w;
}
SAMEBITS_DEVICE uint32_t load_shared_4(uint32_t source) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(source) : "memory");
  return word;
}
SAMEBITS_DEVICE void store_shared_4(uint32_t target, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(word) : "memory");
}
// Without a branch.
SAMEBITS_DEVICE void store_shared_4_if(bool wanted, uint32_t target, uint32_t word) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.shared.b32 [%0], %1; }" ::"r"(target),
               "r"(word), "r"(static_cast<int>(wanted))
               : "memory");
}
SAMEBITS_DEVICE void store_shared_16(uint32_t target, const uint32_t (&w)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

// Four 8 x 8 matrices of 16-bit elements; thread l gives the address of row l % 8 of matrix l / 8.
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

// c [16 x 8] += a [16 x 16] * b [16 x 8]. Thread 4g + t holds c's rows g and g + 8, at columns 2t and 2t + 1.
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

// NaN if either is.
SAMEBITS_DEVICE float max_or_nan(float a, float b) {
  float max;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(max) : "f"(a), "f"(b));
  return max;
}

// Within 2 units in the last place, and exactly 1 at 0.
SAMEBITS_DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace samebits::cuda
