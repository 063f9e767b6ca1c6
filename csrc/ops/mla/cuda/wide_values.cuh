// A value warp of the wide kernel: accumulates half the value columns of 16 rows, and folds them at a run's end. It
// knows nothing of units or tiles, and does what its score warp hands it, so nearly all its registers hold
// accumulators.
#pragma once

#include "ops/mla/cuda/wide_handoff.cuh"

namespace samebits::cuda {

template <class S, class Products>
class WideValues {
 public:
  SAMEBITS_DEVICE WideValues(const MlaParams& p, MlaShared<S>& shared, int group, int warp)
      : p_(p), slabs_(p, shared, group), handoff_(shared.handoffs.of_warp[warp]), group_(group), warp_(warp) {}

  SAMEBITS_DEVICE void run() {
    for (RingCursor handed;; handed.parity ^= 1) {
      Values values = {};
      for (; handoff_.barriers.wait_until_filled(handed), handoff_.kind == Handoff::kTile; handed.parity ^= 1)
        accumulate(values);
      const int kind = uniform(handoff_.kind);
      if (kind == Handoff::kStop) return;
      end_run(values, kind);
    }
  }

 private:
  using T = typename S::Element;
  using Values = float[S::kOwnSlabs][32];
  // A piece is a thread's four of 16 columns in one row. Pieces 2i and 2i + 1 are of the same row and 32 columns.
  static constexpr int kPieces = 8 * S::kOwnSlabs;

  SAMEBITS_DEVICE void accumulate(Values& values) {
    const float2 rescale = handoff_.rescale[lane_ / 4];
    TileWeights weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 words = handoff_.weights[step][lane_];
      memcpy(weights[step], &words, sizeof words);
    }
    handoff_.barriers.emptied[0].arrive_as_warp();
    // Multiplying by 1 changes no bit, so it does not matter that the other rows decide.
    if (__any_sync(kFullMask, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
      for (int i = 0; i < 32 * S::kOwnSlabs; ++i) values[i / 32][i % 32] *= i / 2 % 2 ? rescale.y : rescale.x;
    }
    Products::accumulate(values, weights, p_, warp_, slabs_);
    slabs_.next_tile();
  }

  SAMEBITS_DEVICE static constexpr int row_of(int piece) { return piece / 2 % 2; }
  // From the group's first.
  SAMEBITS_DEVICE static constexpr int column_of(int piece) {
    return piece / 8 * kValueGroups * kSlabColumns + piece / 4 % 2 * 32 + piece % 2 * 16;
  }

  SAMEBITS_DEVICE static float4 piece_of(const Values& values, int piece) {
    const float* v = values[piece / 8] + column_of(piece) % kSlabColumns / 2 + 2 * row_of(piece);
    return {v[0], v[1], v[4], v[5]};
  }

  // The totals of a thread's two rows, whose pieces are kPitch floats apart.
  template <int kPitch>
  struct Rows {
    float earlier[2];  // their weights in the fold
    float* total[2];   // the thread's first piece
    bool real[2];

    SAMEBITS_DEVICE float* stored(int piece) const {
      return total[row_of(piece)] + (piece / 4 * 2 + piece % 2) * kPitch;
    }
    // Calls body(piece) for those of real rows.
    template <class Body>
    SAMEBITS_DEVICE void for_each_piece(Body body) const {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (!real[r]) continue;
#pragma unroll
        for (int i = 0; i < kPieces / 2; ++i) body(i / 2 * 4 + 2 * r + i % 2);
      }
      __syncwarp();
    }
  };

  SAMEBITS_DEVICE static float4 times(float4 v, float factor) {
    return {multiply_flushing(v.x, factor), multiply_flushing(v.y, factor), multiply_flushing(v.z, factor),
            multiply_flushing(v.w, factor)};
  }
  SAMEBITS_DEVICE static void multiply(Values& values, float upper, float lower) {
#pragma unroll
    for (int i = 0; i < 32 * S::kOwnSlabs; ++i)
      values[i / 32][i % 32] = multiply_flushing(values[i / 32][i % 32], i / 2 % 2 ? lower : upper);
  }

  SAMEBITS_DEVICE void end_run(Values& values, int kind) const {
    if (kind == Handoff::kNoRows) return handoff_.barriers.emptied[0].arrive_as_warp();
    const RunEnd &upper = handoff_.ends[warp_row(0)], &lower = handoff_.ends[warp_row(1)];
    multiply(values, upper.weights.rebase, lower.weights.rebase);
    if (__any_sync(kFullMask, upper.weights.later != 1 || lower.weights.later != 1))
      multiply(values, upper.weights.later, lower.weights.later);
    if (kind == Handoff::kOutput || kind == Handoff::kAddAndOutput)
      return output(values, rows_at<kOwnTotalPitch>(), kind != Handoff::kOutput);
    uniform(handoff_.own_total) ? fold(values, rows_at<kOwnTotalPitch>(), kind) : fold(values, rows_at<16>(), kind);
  }

  template <int kPitch>
  SAMEBITS_DEVICE Rows<kPitch> rows_at() const {
    const RunEnd &upper = handoff_.ends[warp_row(0)], &lower = handoff_.ends[warp_row(1)];
    const int own = group_ * kPieces / 2 * kPitch + lane_id() % 4 * 4;
    return {{upper.weights.earlier, lower.weights.earlier},
            {upper.total + own, lower.total + own},
            {upper.total != nullptr, lower.total != nullptr}};
  }

  template <int kPitch>
  SAMEBITS_DEVICE void fold(const Values& values, const Rows<kPitch>& rows, int kind) const {
    handoff_.barriers.emptied[0].arrive_as_warp();
    if (kind == Handoff::kStore)
      return rows.for_each_piece(
          [&](int i) { __stcg(reinterpret_cast<float4*>(rows.stored(i)), piece_of(values, i)); });
    if (__builtin_expect(__any_sync(kFullMask, rows.earlier[0] != 1 || rows.earlier[1] != 1), false))
      rescale_total(rows);
    rows.for_each_piece([&](int i) { add_to_global(rows.stored(i), piece_of(values, i)); });
  }

  template <int kPitch>
  SAMEBITS_DEVICE static void rescale_total(const Rows<kPitch>& rows) {
#pragma unroll 1
    for (int first = 0; first < kPieces; first += 4) {
      const auto stored = [&](int i) { return rows.stored(i) + first / 2 * kPitch; };
      float4 pieces[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i] = load_global_16_if<float4>(rows.real[row_of(i)], stored(i));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_global_16_if(rows.real[row_of(i)], stored(i), bit_cast<uint4>(times(pieces[i], rows.earlier[row_of(i)])));
    }
  }

  // The last fold. Its time is round trips to L2, with as many loads in flight as there are spare registers, and each
  // four pieces that are written free their own too.
  SAMEBITS_DEVICE void output(const Values& values, const Rows<kOwnTotalPitch>& rows, bool adds) const {
    const auto loaded_after = [](int written) { return lesser(2 + written + written / 4 * 4, +kPieces); };
    float4 earlier[kPieces];
    const auto load = [&](int first, int end) {
#pragma unroll
      for (int i = first; i < end; ++i)
        earlier[i] = load_global_16_if<float4>(adds && rows.real[row_of(i)], rows.stored(i));
    };
    load(0, loaded_after(0));
    T* out[2];
    float factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RunEnd& end = handoff_.ends[warp_row(r)];
      out[r] = static_cast<T*>(end.out) + group_ * kSlabColumns + lane_id() % 4 * 8, factor[r] = end.normalize;
    }
    handoff_.barriers.emptied[0].arrive_as_warp();
#pragma unroll
    for (int first = 0; first < kPieces; first += 2) {
      const int r = row_of(first);
      const auto result = [&](float total, float run) {
        return Normalizer<T>::scaled(add_flushing(multiply_flushing(total, rows.earlier[r]), run), factor[r]);
      };
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 total = earlier[first + i], run = piece_of(values, first + i);
        words[2 * i] = pack_pair<T>(result(total.x, run.x), result(total.y, run.y));
        words[2 * i + 1] = pack_pair<T>(result(total.z, run.z), result(total.w, run.w));
      }
      load(loaded_after(first), loaded_after(first + 2));
      transpose_quad(words);
      Chunk<T> chunk;
      memcpy(&chunk, words, sizeof chunk);
      if (rows.real[r]) chunk.store(out[r] + column_of(first), 8);
    }
  }

  const MlaParams& p_;
  ValueSlabs<S> slabs_;
  Handoff& handoff_;
  const int group_, warp_;
  const unsigned lane_ = kept_lane_id();
};

}  // namespace samebits::cuda
