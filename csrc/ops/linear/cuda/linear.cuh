// What linear's kernels share.
//
// Order of sums in 16 bits: the input axis is cut into at most 8 slices of equal width, a multiple of 64. A slice is
// one chain of tensor-core steps of 16 consecutive inputs, ascending. Slices are added left to right, and the bias
// comes last. The cut depends on the number of inputs alone, and every kernel repeats it.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/linear/params.h"

namespace samebits::cuda {

inline constexpr int kMaxSlices = 8;
inline constexpr int kInputChunk = 64;  // 128 bytes of a row: one cache line, and one swizzle period
inline constexpr int kChunkBytes = 2 * kInputChunk;

SAMEBITS_INLINE int chunks_per_slice(int inputs) { return ceil_div(inputs, kMaxSlices * kInputChunk); }

// `total` starts from +0, so it is never -0.
template <class T>
SAMEBITS_DEVICE T finish_output(const LinearParams& p, int output, float total) {
  return narrow<T>(p.bias ? total + widen(static_cast<const T*>(p.bias)[output]) : total);
}

// describe_rows() for x or the weights, in boxes one chunk wide.
inline bool describe_matrix(const Backend& backend, CUtensorMap& map, const LinearParams& p, const void* data, int rows,
                            int64_t stride, int box_rows) {
  return describe_rows(backend, map, data, 2 * p.inputs, {{rows, 2 * stride}, {1, 0}, {1, 0}}, kChunkBytes, box_rows);
}

void launch_few_rows(const Backend& backend, const LinearParams& p);
void launch_many_rows(const Backend& backend, const LinearParams& p);
// These two return false, with nothing launched, for a layout that TMA copies cannot read.
bool launch_resident(const Backend& backend, const LinearParams& p);
bool launch_wgmma(const Backend& backend, const LinearParams& p);
void launch_float32(const Backend& backend, const LinearParams& p);

inline constexpr int kFewRows = 16;           // the most that launch_resident() takes, or launch_few_rows() in one read
inline constexpr int kManyRowsOutputs = 128;  // launch_many_rows()'s outputs per block

}  // namespace samebits::cuda
