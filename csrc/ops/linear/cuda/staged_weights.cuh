// The weights in the portable kernels: one fragment of 16 outputs, which a warp copies into a stage chunk by chunk.
#pragma once

#include "ops/linear/cuda/row_copier.cuh"
#include "ops/linear/cuda/widen.cuh"

namespace samebits::cuda {

// Packed weights. A fragment past the last tile repeats one of it; its results are never stored.
template <class T, WeightFormat kFormat>
class StagedFragment {
 public:
  static constexpr int kBytes = fragment_bytes(kFormat);

  SAMEBITS_DEVICE StagedFragment(const LinearParams& p, int first_output)
      : tile_(lesser(first_output / kPackedTile, p.packed.tiles - 1)),
        fragment_(first_output % kPackedTile / kFragment) {}

  SAMEBITS_DEVICE void copy(const LinearParams& p, uint32_t target, int chunk, uint64_t) const {
    const char* source = p.packed.block(kFormat, tile_, chunk) + fragment_ * kBytes;
#pragma unroll
    for (int byte = 16 * lane_id(), i = 0; i < kBytes / (16 * kWarp); ++i, byte += 16 * kWarp)
      copy_async<16>(target + byte, source + byte);
    prefetch_line(p.packed.record(tile_, 2 * chunk) + p.packed.first_word(fragment_, 0));
  }

  SAMEBITS_DEVICE void read(const LinearParams& p, HalfChunk& weights, uint32_t staged, int chunk, int h) const {
    const char* record = p.packed.record(tile_, 2 * chunk + h);
    const auto word = [&](int byte) { return *reinterpret_cast<const uint32_t*>(record + byte); };
    const int g = lane_id() / 4;
    widen_half_chunk<T, kFormat>(weights, load_shared_16(staged + codes_offset(kFormat, h, lane_id())), h,
                                 {word(p.packed.first_word(fragment_, g)), word(p.packed.second_word(fragment_, g))},
                                 ZeroPoints<T>::of(p.packed));
  }

 private:
  int tile_, fragment_;
};

// Outputs past the edge repeat the last real one.
template <class T>
class StagedFragment<T, WeightFormat::kDense> {
 public:
  static constexpr int kBytes = fragment_bytes(WeightFormat::kDense);

  SAMEBITS_DEVICE StagedFragment(const LinearParams& p, int first_output)
      : rows_(kFragment, [&](int i) { return p.weight_row<T>(lesser(first_output + i, p.outputs - 1)); }) {}

  SAMEBITS_DEVICE void copy(const LinearParams& p, uint32_t target, int chunk, uint64_t policy) const {
    rows_.copy_chunk(p.inputs, p.aligned, target, chunk, policy);
  }

  SAMEBITS_DEVICE void read(const LinearParams&, HalfChunk& weights, uint32_t staged, int, int h) const {
#pragma unroll
    for (int step = 0; step < 2; ++step)
      load_matrices(weights[step], staged + swizzled<kChunkBytes>(lane_id() % 16, 4 * h + 2 * step + lane_id() / 16));
  }

 private:
  RowCopier<kFragment> rows_;
};

}  // namespace samebits::cuda
