// The decode kernel's two products for 16-bit queries, on tensor cores. Keys and value columns take the instruction's
// 16 side and query rows its 8 side, since a decode step has few rows. float8 is widened in registers first.
#pragma once

#include "core/cuda/staging.cuh"
#include "ops/attention/cuda/decode_shape.cuh"

namespace samebits::cuda {

template <class S>
struct MmaProducts {
  using T = typename S::Element;
  using Layout = typename S::Layout;
  using Fragments = float[S::kRowFragments][4];

  // The column, within its panel, of a thread's first or second accumulators in value fragment `fragment`.
  SAMEBITS_DEVICE static int column_of(int fragment, int second) {
    const int g = lane_id() / 4;
    return 16 * (S::quarter() * S::kPanelFragments + fragment) + (S::kFloat8 ? 2 * g + second : g + 8 * second);
  }

  SAMEBITS_DEVICE static void score(Fragments& scores, const DecodeShared<S>& shared, int stage, int panel) {
    const uint32_t keys = shared_address(shared.panel(kKeys, stage)) +
                          Layout::offset_of(16 * S::quarter() + lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int column = 0; column < S::kPanelColumns; column += 32) {
      uint32_t k[2][4], q[S::kRowFragments][4];
      load_keys(k, keys, column);
#pragma unroll
      for (int f = 0; f < S::kRowFragments; ++f) load_queries(q[f], shared, f, panel * S::kPanelColumns + column);
      multiply(scores, k, q);
    }
  }

  SAMEBITS_DEVICE static void store_weights(T* two_rows, float even, float odd) {
    *reinterpret_cast<uint32_t*>(two_rows) = pack_pair<T>(even, odd);
  }

  // `values` are the panel's fragments.
  template <bool kTokenScales>
  SAMEBITS_DEVICE static void accumulate(Fragments* values, const DecodeShared<S>& shared, int stage) {
#pragma unroll
    for (int key = 0; key < kKeyTile; key += 32) {
      uint32_t weights[S::kRowFragments][4];
#pragma unroll
      for (int f = 0; f < S::kRowFragments; ++f) {
        load_matrices_transposed(weights[f], shared_address(shared.weights[f][key + lane_id()]));
      }
#pragma unroll
      for (int c = 0; c < S::kPanelFragments; ++c) {
        uint32_t v[2][4];
        load_values<kTokenScales>(v, shared, stage, key, c);
        multiply(values[c], v, weights);
      }
    }
  }

 private:
  // Two steps of 16, for every row fragment.
  SAMEBITS_DEVICE static void multiply(Fragments& sums, const uint32_t (&a)[2][4],
                                       const uint32_t (&b)[S::kRowFragments][4]) {
#pragma unroll
    for (int i = 0; i < 2 * S::kRowFragments; ++i) {
      const int step = i / S::kRowFragments, f = i % S::kRowFragments;
      mma<T>(sums[f], a[step], b[f][2 * step], b[f][2 * step + 1]);
    }
  }

  // Two steps of 16 columns of the warp's 16 keys. A thread's four float8 bytes are four neighbouring columns, which
  // permutes the columns within a step; load_queries() does the same.
  SAMEBITS_DEVICE static void load_keys(uint32_t (&k)[2][4], uint32_t keys, int column) {
    if constexpr (S::kFloat8) {
      uint32_t bytes[4];
      load_matrices(bytes, Layout::moved(keys, 0, column / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        k[i / 2][i % 2] = widen_float8_pair<T, 0, 1>(bytes[i]);
        k[i / 2][i % 2 + 2] = widen_float8_pair<T, 2, 3>(bytes[i]);
      }
    } else {
      load_matrices(k[0], Layout::moved(keys, 0, column / 8));
      load_matrices(k[1], Layout::moved(keys, 0, column / 8 + 2));
    }
  }

  SAMEBITS_DEVICE static void load_queries(uint32_t (&q)[4], const DecodeShared<S>& shared, int fragment, int column) {
    if constexpr (S::kFloat8) {
      const uint2* row =
          reinterpret_cast<const uint2*>(shared.q[8 * fragment + lane_id() / 4] + 2 * column) + lane_id() % 4;
      const uint2 first = row[0], second = row[4];
      q[0] = first.x, q[1] = first.y, q[2] = second.x, q[3] = second.y;
    } else {
      load_matrices(q, shared_address(shared.q[8 * fragment + lane_id() % 8] + 2 * column + lane_id() / 8 * 16));
    }
  }

  // Two steps of 16 keys of one 16-column fragment, transposed. A token's scale is applied here, because in float16
  // weights it could underflow.
  template <bool kTokenScales>
  SAMEBITS_DEVICE static void load_values(uint32_t (&v)[2][4], const DecodeShared<S>& shared, int stage, int key,
                                          int fragment) {
    const uint32_t panel = shared_address(shared.panel(kValues, stage));
    const int lane = lane_id(), first_fragment = S::quarter() * S::kPanelFragments;
    if constexpr (S::kFloat8) {
      uint32_t bytes[4];  // each is two keys by two columns
      load_matrices_transposed(bytes, Layout::moved(panel + Layout::offset_of(lane, first_fragment), key, fragment));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t* columns = &v[i / 2][i % 2 * 2];
        if constexpr (kTokenScales) {
          const float2 scales =
              *reinterpret_cast<const float2*>(&shared.token_scales[kValues][stage][key + 8 * i + lane % 4 * 2]);
          const auto scaled = [&](uint32_t pair) { return scale_half_pair<T>(pair, scales.x, scales.y); };
          columns[0] = scaled(widen_float8_pair<half, 0, 2>(bytes[i]));
          columns[1] = scaled(widen_float8_pair<half, 1, 3>(bytes[i]));
        } else {
          columns[0] = widen_float8_pair<T, 0, 2>(bytes[i]);
          columns[1] = widen_float8_pair<T, 1, 3>(bytes[i]);
        }
      }
    } else {
      const uint32_t first = panel + Layout::offset_of(lane / 16 * 8 + lane % 8, 2 * first_fragment + lane / 8 % 2);
      load_matrices_transposed(v[0], Layout::moved(first, key, 2 * fragment));
      load_matrices_transposed(v[1], Layout::moved(first, key + 16, 2 * fragment));
    }
  }
};

}  // namespace samebits::cuda
