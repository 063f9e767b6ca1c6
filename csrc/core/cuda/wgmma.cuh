// Hopper's warp-group matrix instructions, for files compiled as sm_90a. Warp w of the group holds rows 16w to 16w + 15
// of a result, 8 columns to each run of four accumulators, laid out as in mma().
#pragma once

#include "core/cuda/ptx.cuh"

namespace samebits::cuda {

inline constexpr int kWarpGroup = 4 * kWarp;

// An operand in shared memory whose rows are 128 bytes, laid out by swizzled(). Groups of 8 rows are 1,024 bytes apart.
SAMEBITS_DEVICE uint64_t swizzled_operand(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | uint64_t{1024 >> 4} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}
// For wgmma_rows_by_columns(): the same, with each further 64 columns `slab_bytes` on.
SAMEBITS_DEVICE uint64_t spread_operand(uint32_t address, int slab_bytes) {
  return (address & 0x3FFFF) >> 4 | uint64_t(slab_bytes >> 4) << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}
// The same operand, `bytes` further on. No carry is possible, so half the descriptor stays a constant.
SAMEBITS_DEVICE uint64_t moved_operand(uint64_t operand, int bytes) {
  return operand >> 32 << 32 | (static_cast<uint32_t>(operand) + bytes / 16);
}

// Keeps the compiler from moving a use of these registers across an asynchronous product that owns them.
template <int kCount>
SAMEBITS_DEVICE void pin_registers(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
SAMEBITS_DEVICE void pin_registers(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

SAMEBITS_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SAMEBITS_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most kPending of the committed groups are unfinished.
template <int kPending>
SAMEBITS_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
SAMEBITS_DEVICE void finish_products() {
  commit_products();
  wait_for_products<0>();
}

// Two 8 x 8 matrices of 16-bit elements, each transposed; thread l < 16 gives the address of row l % 8 of matrix l / 8.
SAMEBITS_DEVICE void store_matrices_transposed(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// The inverse of load_matrices().
SAMEBITS_DEVICE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

// Moves registers between the warp groups of a block.
template <int kRegisters>
SAMEBITS_DEVICE void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
SAMEBITS_DEVICE void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// SAMEBITS_Dn binds n accumulators, and SAMEBITS_FIRSTn names them.
#define SAMEBITS_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SAMEBITS_D4 SAMEBITS_FOUR(0)
#define SAMEBITS_FIRST4 "%0, %1, %2, %3"
#define SAMEBITS_D8 SAMEBITS_D4, SAMEBITS_FOUR(4)
#define SAMEBITS_FIRST8 SAMEBITS_FIRST4 ", %4, %5, %6, %7"
#define SAMEBITS_D12 SAMEBITS_D8, SAMEBITS_FOUR(8)
#define SAMEBITS_FIRST12 SAMEBITS_FIRST8 ", %8, %9, %10, %11"
#define SAMEBITS_D16 SAMEBITS_D12, SAMEBITS_FOUR(12)
#define SAMEBITS_FIRST16 SAMEBITS_FIRST12 ", %12, %13, %14, %15"
#define SAMEBITS_D20 SAMEBITS_D16, SAMEBITS_FOUR(16)
#define SAMEBITS_FIRST20 SAMEBITS_FIRST16 ", %16, %17, %18, %19"
#define SAMEBITS_D24 SAMEBITS_D20, SAMEBITS_FOUR(20)
#define SAMEBITS_FIRST24 SAMEBITS_FIRST20 ", %20, %21, %22, %23"
#define SAMEBITS_D28 SAMEBITS_D24, SAMEBITS_FOUR(24)
#define SAMEBITS_FIRST28 SAMEBITS_FIRST24 ", %24, %25, %26, %27"
#define SAMEBITS_D32 SAMEBITS_D28, SAMEBITS_FOUR(28)
#define SAMEBITS_FIRST32 SAMEBITS_FIRST28 ", %28, %29, %30, %31"
#define SAMEBITS_D36 SAMEBITS_D32, SAMEBITS_FOUR(32)
#define SAMEBITS_FIRST36 SAMEBITS_FIRST32 ", %32, %33, %34, %35"
#define SAMEBITS_D40 SAMEBITS_D36, SAMEBITS_FOUR(36)
#define SAMEBITS_FIRST40 SAMEBITS_FIRST36 ", %36, %37, %38, %39"
#define SAMEBITS_D44 SAMEBITS_D40, SAMEBITS_FOUR(40)
#define SAMEBITS_FIRST44 SAMEBITS_FIRST40 ", %40, %41, %42, %43"
#define SAMEBITS_D48 SAMEBITS_D44, SAMEBITS_FOUR(44)
#define SAMEBITS_FIRST48 SAMEBITS_FIRST44 ", %44, %45, %46, %47"
#define SAMEBITS_D56 SAMEBITS_D48, SAMEBITS_FOUR(48), SAMEBITS_FOUR(52)
#define SAMEBITS_FIRST56 SAMEBITS_FIRST48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SAMEBITS_D64 SAMEBITS_D56, SAMEBITS_FOUR(56), SAMEBITS_FOUR(60)
#define SAMEBITS_FIRST64 SAMEBITS_FIRST56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SAMEBITS_D72 SAMEBITS_D64, SAMEBITS_FOUR(64), SAMEBITS_FOUR(68)
#define SAMEBITS_FIRST72 SAMEBITS_FIRST64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SAMEBITS_D80 SAMEBITS_D72, SAMEBITS_FOUR(72), SAMEBITS_FOUR(76)
#define SAMEBITS_FIRST80 SAMEBITS_FIRST72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SAMEBITS_D88 SAMEBITS_D80, SAMEBITS_FOUR(80), SAMEBITS_FOUR(84)
#define SAMEBITS_FIRST88 SAMEBITS_FIRST80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SAMEBITS_D96 SAMEBITS_D88, SAMEBITS_FOUR(88), SAMEBITS_FOUR(92)
#define SAMEBITS_FIRST96 SAMEBITS_FIRST88 ", %88, %89, %90, %91, %92, %93, %94, %95"
// `add` is the number of the operand that says whether to add to d or to overwrite it.
#define SAMEBITS_WGMMA_TEXT(shape, type, add, operands)                                                      \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned." shape ".f32." type "." type \
  " " operands "; }"
#define SAMEBITS_WGMMA(shape, add, operands, ...)                                  \
  if constexpr (std::is_same_v<T, half>) {                                         \
    asm volatile(SAMEBITS_WGMMA_TEXT(shape, "f16", add, operands) : __VA_ARGS__);  \
  } else {                                                                         \
    asm volatile(SAMEBITS_WGMMA_TEXT(shape, "bf16", add, operands) : __VA_ARGS__); \
  }

// d [64 x n] (+)= a [64 x 16] * b [n x 16]^T, with `a` in shared memory, or in registers as for mma(). The arguments
// after n number the operands that follow the accumulators, and the first of them is also their count.
#define SAMEBITS_ROWS_BY_ROWS(n, i0, i1, i2, i3, i4, i5)                                                         \
  template <class T>                                                                                             \
  SAMEBITS_DEVICE void wgmma_rows_by_rows(float (&d)[i0], uint64_t a, uint64_t b, int add) {                     \
    SAMEBITS_WGMMA("m64n" #n "k16", "%" #i2, "{" SAMEBITS_FIRST##i0 "}, %" #i0 ", %" #i1 ", add, 1, 1, 0, 0",    \
                   SAMEBITS_D##i0 : "l"(a), "l"(b), "r"(add))                                                    \
  }                                                                                                              \
  template <class T>                                                                                             \
  SAMEBITS_DEVICE void wgmma_rows_by_rows(float (&d)[i0], const uint32_t (&a)[4], uint64_t b, int add) {         \
    SAMEBITS_WGMMA("m64n" #n "k16", "%" #i5,                                                                     \
                   "{" SAMEBITS_FIRST##i0 "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", add, 1, 1, 0", \
                   SAMEBITS_D##i0 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add))                \
  }
SAMEBITS_ROWS_BY_ROWS(8, 4, 5, 6, 7, 8, 9)
SAMEBITS_ROWS_BY_ROWS(16, 8, 9, 10, 11, 12, 13)
SAMEBITS_ROWS_BY_ROWS(24, 12, 13, 14, 15, 16, 17)
SAMEBITS_ROWS_BY_ROWS(32, 16, 17, 18, 19, 20, 21)
SAMEBITS_ROWS_BY_ROWS(40, 20, 21, 22, 23, 24, 25)
SAMEBITS_ROWS_BY_ROWS(48, 24, 25, 26, 27, 28, 29)
SAMEBITS_ROWS_BY_ROWS(56, 28, 29, 30, 31, 32, 33)
SAMEBITS_ROWS_BY_ROWS(64, 32, 33, 34, 35, 36, 37)
SAMEBITS_ROWS_BY_ROWS(72, 36, 37, 38, 39, 40, 41)
SAMEBITS_ROWS_BY_ROWS(80, 40, 41, 42, 43, 44, 45)
SAMEBITS_ROWS_BY_ROWS(88, 44, 45, 46, 47, 48, 49)
SAMEBITS_ROWS_BY_ROWS(96, 48, 49, 50, 51, 52, 53)
SAMEBITS_ROWS_BY_ROWS(112, 56, 57, 58, 59, 60, 61)
SAMEBITS_ROWS_BY_ROWS(128, 64, 65, 66, 67, 68, 69)
SAMEBITS_ROWS_BY_ROWS(144, 72, 73, 74, 75, 76, 77)
SAMEBITS_ROWS_BY_ROWS(160, 80, 81, 82, 83, 84, 85)
SAMEBITS_ROWS_BY_ROWS(176, 88, 89, 90, 91, 92, 93)
SAMEBITS_ROWS_BY_ROWS(192, 96, 97, 98, 99, 100, 101)

// d [64 x 64] (+)= a [64 x 16] * b [16 x 64], with `a` in registers as for mma().
template <class T>
SAMEBITS_DEVICE void wgmma_rows_by_columns(float (&d)[32], const uint32_t (&a)[4], uint64_t b, int add) {
  SAMEBITS_WGMMA("m64n64k16", "%37", "{" SAMEBITS_FIRST32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, 1",
                 SAMEBITS_D32 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add))
}

// The same for d [64 x 128], with `b` from spread_operand().
template <class T>
SAMEBITS_DEVICE void wgmma_rows_by_columns(float (&d)[64], const uint32_t (&a)[4], uint64_t b, int add) {
  SAMEBITS_WGMMA("m64n128k16", "%69", "{" SAMEBITS_FIRST64 "}, {%64, %65, %66, %67}, %68, add, 1, 1, 1",
                 SAMEBITS_D64 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add))
}

// d [64 x 16] (+)= a [16 x 64]^T * b [16 x 16]^T, with both in shared memory.
template <class T>
SAMEBITS_DEVICE void wgmma_columns_by_rows(float (&d)[8], uint64_t a, uint64_t b, int add) {
  SAMEBITS_WGMMA("m64n16k16", "%10", "{" SAMEBITS_FIRST8 "}, %8, %9, add, 1, 1, 1, 0", SAMEBITS_D8 : "l"(a), "l"(b),
                 "r"(add))
}

// The same for d [64 x 32].
template <class T>
SAMEBITS_DEVICE void wgmma_columns_by_rows(float (&d)[16], uint64_t a, uint64_t b, int add) {
  SAMEBITS_WGMMA("m64n32k16", "%18", "{" SAMEBITS_FIRST16 "}, %16, %17, add, 1, 1, 1, 0", SAMEBITS_D16 : "l"(a), "l"(b),
                 "r"(add))
}

#undef SAMEBITS_ROWS_BY_ROWS
#undef SAMEBITS_WGMMA
#undef SAMEBITS_WGMMA_TEXT

}  // namespace samebits::cuda
