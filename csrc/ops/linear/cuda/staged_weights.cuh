// The weights in the portable kernels: one fragment of 16 outputs, which a warp copies into a stage chunk by chunk.
// A Matrix is LinearParams, or has the members that describe its weights.
#pragma once

#include "ops/linear/cuda/row_copier.cuh"
#include "ops/linear/cuda/widen.cuh"

namespace samebits::cuda {

// Packed weights: the codes, and then for each pair of outputs its two words of scales for each half of the chunk. A
// fragment past the last tile repeats one of that tile; its results are never stored.
template <class T, WeightFormat kFormat>
class StagedFragment {
 public:
  template <class Matrix>
  SAMEBITS_DEVICE StagedFragment(const Matrix& p, int first_output)
      : zeros_{kept(ZeroPoints<T>::of(p.packed).factor), kept(ZeroPoints<T>::of(p.packed).base)},
        own_codes_(kept(16 * lane_id())),
        own_word_(kept(kCodeBytes + 4 * lane_id())),
        own_words_(kept(kCodeBytes + lane_id() / 4 * 16)),
        half_(kept(lane_id() / 2 % 2)) {
    const int tile = lesser(first_output / kPackedTile, p.packed.tiles - 1), g = lane_id() / 4;
    const int fragment = first_output % kPackedTile / kFragment;
    codes_ = kept(p.packed.block(kFormat, tile, 0) + fragment * kCodeBytes + 16 * lane_id());
    word_ = kept(p.packed.record(tile, 0) +
                 (lane_id() % 2 ? p.packed.second_word(fragment, g) : p.packed.first_word(fragment, g)));
  }

  // This fragment, and those after it in its tile.
  template <int kFragments, class Matrix>
  SAMEBITS_DEVICE void copy(const Matrix& p, uint32_t target, unsigned chunk) const {
    const char *codes = codes_at(chunk), *word = word_at(p, chunk);
#pragma unroll
    for (int f = 0; f < kFragments; ++f, target += staged_fragment_bytes(kFormat), word += word_step(p)) {
#pragma unroll
      for (int byte = 0; byte < kCodeBytes; byte += 16 * kWarp)
        copy_async<16>(target + own_codes_ + byte, codes + f * kCodeBytes + byte);
      copy_async<4>(target + own_word_, word);
    }
  }

  template <int kFragments, class Matrix>
  SAMEBITS_DEVICE void prefetch(const Matrix& p, unsigned chunk) const {
    if (128 * lane_id() < kFragments * kCodeBytes) prefetch_line(codes_at(chunk) + (128 - 16) * lane_id());
    prefetch_line(word_at(p, chunk));
  }

  SAMEBITS_DEVICE void read(HalfChunk (&weights)[2], uint32_t staged) const {
    const uint4 words = load_shared_16(staged + own_words_);
    const uint4 first = load_shared_16(staged + own_codes_);
    const uint4 second =
        has_nibbles(kFormat) ? first : load_shared_16(staged + own_codes_ + codes_offset(kFormat, 1, 0));
    widen_half_chunk<T, kFormat>(weights[0], first, 0, {words.x, words.y}, zeros_);
    widen_half_chunk<T, kFormat>(weights[1], second, 1, {words.z, words.w}, zeros_);
  }

 private:
  static constexpr int kCodeBytes = fragment_bytes(kFormat);

  SAMEBITS_DEVICE const char* codes_at(unsigned chunk) const { return codes_ + uint64_t{chunk} * block_bytes(kFormat); }
  template <class Matrix>
  SAMEBITS_DEVICE static int word_step(const Matrix& p) {
    return has_nibbles(kFormat) ? 32 : p.packed.first_word(1, 0);
  }
  template <class Matrix>
  SAMEBITS_DEVICE const char* word_at(const Matrix& p, unsigned chunk) const {
    return word_ + uint64_t{(2 * chunk + half_) >> p.packed.group_shift} * static_cast<unsigned>(p.packed.record_bytes);
  }

  ZeroPoints<T> zeros_;
  uint32_t own_codes_, own_word_,
      own_words_;              // in a staged fragment: the word that this thread copies, the four it reads
  uint32_t half_;              // of that word
  const char *codes_, *word_;  // this thread's, in the first chunk
};

// Outputs past the edge repeat the last real one.
template <class T>
class StagedFragment<T, WeightFormat::kDense> {
 public:
  template <class Matrix>
  SAMEBITS_DEVICE StagedFragment(const Matrix& p, int first_output)
      : rows_(kFragment, p.inputs,
              [&](int i) { return p.template weight_row<T>(lesser(first_output + i, p.outputs - 1)); }) {}

  template <int kFragments, class Matrix>
  SAMEBITS_DEVICE void copy(const Matrix& p, uint32_t target, int chunk) const {
    static_assert(kFragments == 1);
    rows_.copy_chunk(p.aligned, target, chunk);
  }

  template <int kFragments, class Matrix>
  SAMEBITS_DEVICE void prefetch(const Matrix&, int chunk) const {
    rows_.prefetch_chunk(chunk);
  }

  SAMEBITS_DEVICE void read(HalfChunk (&weights)[2], uint32_t staged) const {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      load_matrices(weights[step / 2][step % 2],
                    staged + swizzled<kChunkBytes>(lane_id() % 16, 2 * step + lane_id() / 16));
  }

 private:
  RowCopier<kFragment> rows_;
};

}  // namespace samebits::cuda
