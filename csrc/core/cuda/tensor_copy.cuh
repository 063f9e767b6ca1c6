// Hopper's TMA: one instruction moves a box of rows into shared memory.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "core/backends.h"
#include "core/cuda/barriers.cuh"

namespace samebits::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasTensorCopies = true;
#else
inline constexpr bool kHasTensorCopies = false;
#endif

struct Axis {
  int64_t size, stride_bytes;
};

// Describes rows of `row_bytes`, under up to four outer axes, innermost first. A box is `box_bytes` (64 or 128) of
// `box_rows` rows along the first axis; it lands as swizzled() lays it out, with zeros for all that is out of range.
// Returns false where the device or the layout does not allow it, and the kernel must then copy by pieces.
bool describe_rows(const Backend& backend, CUtensorMap& map, const void* data, int64_t row_bytes,
                   std::initializer_list<Axis> axes, int box_bytes, int box_rows);
// describe_rows() for a matrix of 16-bit elements, in boxes of 64 columns.
bool describe_matrix(const Backend& backend, CUtensorMap& map, const void* data, int rows, int columns, int64_t stride,
                     int box_rows);
// describe_matrix() for rows that touch, in boxes of up to 512 bytes of each, which land with no swizzle.
bool describe_table(const Backend& backend, CUtensorMap& map, const void* data, int64_t rows, int row_bytes,
                    int box_bytes, int box_rows);

#if __CUDA_ARCH__ >= 900
#define SAMEBITS_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SAMEBITS_SM90_ASM(...)
#endif

// Orders this thread's ordinary shared-memory accesses with those of TMA copies and of wgmma.
SAMEBITS_DEVICE void fence_async_proxy() { SAMEBITS_SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

// Arrives, and keeps the phase open until copies of `bytes` more have landed.
SAMEBITS_DEVICE void arrive_expecting(MBarrier& barrier, int bytes) {
  SAMEBITS_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address()),
                    "r"(bytes) : "memory");
}

// One thread arrives for `threads`.
SAMEBITS_DEVICE void arrive_for(MBarrier& barrier, int threads) {
  SAMEBITS_SM90_ASM("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address()), "r"(threads) : "memory");
}

// True in one thread of a whole warp. Unlike a test of lane_id(), it lets the compiler keep a copy's operands in
// uniform registers.
SAMEBITS_DEVICE bool elect_one_lane() {
  int elected = 0;
  SAMEBITS_SM90_ASM("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// arrive_expecting(), without arriving.
SAMEBITS_DEVICE void expect_bytes(MBarrier& barrier, int bytes) {
  SAMEBITS_SM90_ASM("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes) : "memory");
}

// On SM120 a copy that names the cluster's shared memory becomes a slow call into the driver, also when it comes from
// PTX for SM90. nvcc can name the block's own since 12.8, the first version that knows SM120.
#if CUDA_VERSION >= 12080
#define SAMEBITS_OWN_SHARED "shared::cta"
#else
#define SAMEBITS_OWN_SHARED "shared::cluster"
#endif

// `target` is a multiple of 1,024, and `byte` is the box's offset within its rows.
SAMEBITS_DEVICE void copy_box(uint32_t target, MBarrier& barrier, uint64_t policy, const CUtensorMap& map, int byte,
                              int row, int head, int page) {
  SAMEBITS_SM90_ASM("cp.async.bulk.tensor.4d." SAMEBITS_OWN_SHARED
                    ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                    "[%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(target),
                    "l"(&map), "r"(barrier.address()), "l"(policy), "r"(byte), "r"(row), "r"(head),
                    "r"(page) : "memory");
}

// The same for describe_matrix(), as are the functions below that take a column and a row.
SAMEBITS_DEVICE void copy_box(uint32_t target, MBarrier& barrier, uint64_t policy, const CUtensorMap& map, int column,
                              int row) {
  SAMEBITS_SM90_ASM("cp.async.bulk.tensor.2d." SAMEBITS_OWN_SHARED
                    ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(target),
                    "l"(&map), "r"(barrier.address()), "l"(policy), "r"(column), "r"(row) : "memory");
}

// To the same place and barrier in each block of the cluster whose bit is set in `blocks`.
SAMEBITS_DEVICE void multicast_box(uint32_t target, MBarrier& barrier, uint64_t policy, uint16_t blocks,
                                   const CUtensorMap& map, int column, int row) {
  SAMEBITS_SM90_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1, {%5, %6}], [%2], %3, %4;" ::"r"(target),
      "l"(&map), "r"(barrier.address()), "h"(blocks), "l"(policy), "r"(column), "r"(row) : "memory");
}

// Consecutive bytes. Both addresses and `bytes` are multiples of 16.
SAMEBITS_DEVICE void copy_bytes(uint32_t target, MBarrier& barrier, uint64_t policy, const void* source, int bytes) {
  SAMEBITS_SM90_ASM("cp.async.bulk." SAMEBITS_OWN_SHARED
                    ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(target),
                    "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy) : "memory");
}

// From shared memory to a box of a matrix, less what is out of range.
SAMEBITS_DEVICE void store_box(const CUtensorMap& map, int column, int row, uint32_t source) {
  SAMEBITS_SM90_ASM(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1]; cp.async.bulk.commit_group;" ::"l"(
          &map),
      "r"(source), "r"(column), "r"(row) : "memory");
}
// Waits until this thread's store_box() calls have read their sources.
SAMEBITS_DEVICE void wait_for_box_sources() { SAMEBITS_SM90_ASM("cp.async.bulk.wait_group.read 0;" :: : "memory"); }

// Fetches the description itself, for which the first copy would otherwise wait.
SAMEBITS_DEVICE void prefetch_map(const CUtensorMap& map) { SAMEBITS_SM90_ASM("prefetch.tensormap [%0];" ::"l"(&map)); }

SAMEBITS_DEVICE void prefetch_box(const CUtensorMap& map, int byte, int row, int head, int page) {
  SAMEBITS_SM90_ASM("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(byte),
                    "r"(row), "r"(head), "r"(page));
}
SAMEBITS_DEVICE void prefetch_box(const CUtensorMap& map, int column, int row) {
  SAMEBITS_SM90_ASM("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

#undef SAMEBITS_OWN_SHARED
#undef SAMEBITS_SM90_ASM

}  // namespace samebits::cuda
