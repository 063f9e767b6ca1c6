// Writing a finished row: the one place where attention's results reach the caller.
#pragma once

#include "core/cuda/element.cuh"
#include "core/cuda/reduce.cuh"
#include "core/cuda/softmax.cuh"
#include "ops/attention/geometry.h"

namespace samebits::cuda {

// A row of q, out and lse.
struct RowIndex {
  int batch, head, row;

  SAMEBITS_DEVICE static RowIndex of_folded(const AttentionParams& p, int batch, int first_row, int kv_head,
                                            int folded) {
    return {batch, kv_head * p.group + folded % p.group, first_row + folded / p.group};
  }
  template <class T>
  SAMEBITS_DEVICE T* in(const HeadRows& tensor) const {
    return tensor.row<T>(static_cast<unsigned>(batch), static_cast<unsigned>(head), static_cast<unsigned>(row));
  }
};

template <class T>
SAMEBITS_DEVICE float sink_of(const AttentionParams& p, int head) {
  if (!p.sinks) return -INFINITY;
  return p.float_sinks ? *p.sinks.row<float>(0, head, 0) : widen(*p.sinks.row<T>(0, head, 0));
}

template <class T>
class OutputRow {
 public:
  SAMEBITS_DEVICE OutputRow(const AttentionParams& p, RowIndex index, int kv_head, float max, float sum)
      : p_(p),
        index_(index),
        out_(index.in<T>(p.out)),
        normalize_(max, sum, sink_of<T>(p, index.head), p.cache.v.head_scale(kv_head)) {}

  SAMEBITS_DEVICE void store(int column, float value) const {
    if (column < p_.cache.v.width) out_[column] = narrow<T>(normalize_(value));
  }
  // `column` is a multiple of kCount.
  template <int kCount>
  SAMEBITS_DEVICE void store_piece(int column, const float (&values)[kCount]) const {
    if constexpr (kCount == 4 && sizeof(T) == 2) {
      const uint2 words{pack(values), pack(values + 2)};
      if (p_.aligned_out && column < p_.cache.v.width) *reinterpret_cast<uint2*>(out_ + column) = words;
      if (__builtin_expect(p_.aligned_out, true)) return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) store(column + i, values[i]);
  }
  // `column` is even, and exists.
  SAMEBITS_DEVICE void store_pair(int column, const float* pair) const {
    if (p_.aligned_out) {
      *reinterpret_cast<uint32_t*>(out_ + column) = pack(pair);
    } else {
      store(column, pair[0]), store(column + 1, pair[1]);
    }
  }
  SAMEBITS_DEVICE void store_lse() const {
    if (p_.lse) *index_.in<float>(p_.lse) = normalize_.lse;
  }

 private:
  SAMEBITS_DEVICE uint32_t pack(const float* pair) const {
    return pack_pair<T>(normalize_(pair[0]), normalize_(pair[1]));
  }

  const AttentionParams& p_;
  const RowIndex index_;
  T* const out_;
  const Normalizer<T> normalize_;
};

// What attention reports of a finished row besides its values.
struct StoreLse {
  template <class T>
  SAMEBITS_DEVICE void operator()(const OutputRow<T>& out, RowIndex) const {
    out.store_lse();
  }
};

// One of `warps` warps' share.
template <class T, class Report = StoreLse>
SAMEBITS_DEVICE void clear_unowned_rows(const AttentionParams& p, int warp, int warps, Report report = {}) {
  if (!p.row_offsets) return;
  const UnownedRows unowned(p);
  const int heads = p.cache.heads * p.group;
  for (int i = warp; i < unowned.count * heads; i += warps) {
    const RowIndex index{0, i % heads, unowned.row(i / heads)};
    const OutputRow<T> out(p, index, 0, -INFINITY, 0);
    for (int column = lane_id(); column < p.cache.v.width; column += kWarp) out.store(column, 0);
    if (lane_id() == 0) report(out, index);
  }
}

inline constexpr int kClearingBlocks = 32;

// Shared among the grid's last blocks, which have the least other work.
template <class T>
SAMEBITS_DEVICE void clear_unowned_rows(const AttentionParams& p) {
  const int blocks = lesser<int>(gridDim.x, kClearingBlocks), block = gridDim.x - 1 - blockIdx.x;
  const int warps = blockDim.x / kWarp;
  if (block < blocks) clear_unowned_rows<T>(p, block * warps + warp_id(), blocks * warps);
}

}  // namespace samebits::cuda
