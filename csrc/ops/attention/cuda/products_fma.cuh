// The decode kernel's two products for float32 queries: chains of fused multiply-adds, ascending by column and by key.
// A thread owns the same elements as in products_mma.cuh, so the rest of the kernel is shared.
#pragma once

#include "core/cuda/staging.cuh"
#include "ops/attention/cuda/decode_shape.cuh"

namespace samebits::cuda {

template <class S>
struct FmaProducts {
  static_assert(S::kRowFragments == 1 && S::kPanelFragments == 1);
  using Stored = typename S::Stored;
  using Fragments = float[1][4];

  SAMEBITS_DEVICE static int column_of(int, int second) { return 16 * S::quarter() + lane_id() / 4 + 8 * second; }

  SAMEBITS_DEVICE static void score(Fragments& scores, const DecodeShared<S>& shared, int stage, int panel) {
#pragma unroll 2
    for (int column = 0; column < S::kPanelColumns; column += 4) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Four<float> q = *reinterpret_cast<const Four<float>*>(shared.q[S::row_of(0, e % 2)] +
                                                                    4 * (panel * S::kPanelColumns + column));
        const Four<Stored> k =
            *reinterpret_cast<const Four<Stored>*>(at(shared.panel(kKeys, stage), S::key_of(e / 2), column));
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[0][e] = fmaf(widen(k.values[i]), q.values[i], scores[0][e]);
      }
    }
  }

  SAMEBITS_DEVICE static void store_weights(float* two_rows, float even, float odd) {
    *reinterpret_cast<float2*>(two_rows) = {even, odd};
  }

  // A tile's chain starts at zero and is then added to the state, so rounding errors grow with the tiles, not the keys.
  template <bool kTokenScales>
  SAMEBITS_DEVICE static void accumulate(Fragments* values, const DecodeShared<S>& shared, int stage) {
    float tile_values[4] = {};
#pragma unroll 4
    for (int key = 0; key < kKeyTile; ++key) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float weight = shared.weights[0][key][S::row_of(0, e % 2)];
        float value = widen(*at(shared.panel(kValues, stage), key, column_of(0, e / 2)));
        if constexpr (kTokenScales) value *= shared.token_scales[kValues][stage][key];
        tile_values[e] = fmaf(value, weight, tile_values[e]);
      }
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) values[0][0][e] += tile_values[e];
  }

 private:
  template <class T>
  struct alignas(4 * sizeof(T)) Four {
    T values[4];
  };

  SAMEBITS_DEVICE static const Stored* at(const char* panel, int key, int column) {
    const int byte = column * sizeof(Stored);
    return reinterpret_cast<const Stored*>(panel + S::Layout::offset_of(key, byte / 16) + byte % 16);
  }
};

}  // namespace samebits::cuda
