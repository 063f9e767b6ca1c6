// The decode kernel's two products for 16-bit queries, on tensor cores. Keys and value columns take the instruction's
// 16 side and query rows its 8 side, since a decode step has few rows. float8 is widened in registers first.
#pragma once

#include "cuda/attention/decode_shape.cuh"
#include "cuda/common/staging.cuh"

namespace samebits::cuda {

template <class S>
struct MmaProducts {
  using T = typename S::Element;
  using Fragments = float[S::kRowFragments][4];

  // The column, within its panel, of a thread's first or second accumulators in value fragment `fragment`.
  SAMEBITS_DEVICE static int column_of(int fragment, int second) {
    const int g = lane_id() / 4;
    return 16 * (S::quarter() * S::kPanelFragments + fragment) + (S::kFloat8 ? 2 * g + second : g + 8 * second);
  }

  SAMEBITS_DEVICE static void score(Fragments& scores, const DecodeShared<S>& shared, int stage, int panel) {
    const uint32_t keys = shared_address(shared.panels[stage]);
#pragma unroll
    for (int column = 0; column < S::kPanelColumns; column += 32) {
      uint32_t k[2][4], q[4];
      load_keys(k, keys, column);
#pragma unroll
      for (int f = 0; f < S::kRowFragments; ++f) {
        load_queries(q, shared, S::first_fragment() + f, panel * S::kPanelColumns + column);
        mma<T>(scores[f], k[0], q[0], q[1]);
        mma<T>(scores[f], k[1], q[2], q[3]);
      }
    }
  }

  SAMEBITS_DEVICE static void store_weights(T* two_rows, float even, float odd) {
    *reinterpret_cast<uint32_t*>(two_rows) = pack_pair<T>(even, odd);
  }

  // `values` are the panel's fragments. With the first panel, `sums` gets the rounded weights times a column of ones: a
  // sum in registers would follow the fragment layout, which differs between kernels.
  SAMEBITS_DEVICE static void accumulate(Fragments* values, Fragments& sums, const DecodeShared<S>& shared, int stage,
                                         int panel, bool token_scales) {
    constexpr uint32_t kOnes = std::is_same_v<T, half> ? 0x3C003C00 : 0x3F803F80;
    const uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
#pragma unroll
    for (int key = 0; key < kKeyTile; key += 32) {
      uint32_t weights[S::kRowFragments][4];
#pragma unroll
      for (int f = 0; f < S::kRowFragments; ++f) {
        load_matrices_transposed(weights[f], shared_address(shared.weights[S::first_fragment() + f][key + lane_id()]));
      }
      const auto multiply = [&](Fragments& target, const uint32_t (&first)[4], const uint32_t (&second)[4]) {
#pragma unroll
        for (int f = 0; f < S::kRowFragments; ++f) {
          mma<T>(target[f], first, weights[f][0], weights[f][1]);
          mma<T>(target[f], second, weights[f][2], weights[f][3]);
        }
      };
#pragma unroll
      for (int c = 0; c < S::kPanelFragments; ++c) {
        uint32_t v[2][4];
        load_values(v, shared, stage, key, S::quarter() * S::kPanelFragments + c, token_scales);
        multiply(values[c], v[0], v[1]);
      }
      if (panel == 0) multiply(sums, ones, ones);
    }
  }

 private:
  SAMEBITS_DEVICE static uint32_t at(int key, int piece) { return swizzled<S::kPanelRowBytes>(key, piece); }

  SAMEBITS_DEVICE static uint32_t widen_pair(uint32_t low_two_bytes) {
    const half2 pair = widen_float8_pair(low_two_bytes);
    if constexpr (std::is_same_v<T, half>) return bit_cast<uint32_t>(pair);
    const float2 wide = __half22float2(pair);
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y),
                       0x7632);  // 4 significant bits: nothing to round
  }

  // Two steps of 16 columns of the warp's 16 keys. A thread's four float8 bytes are four neighbouring columns, which
  // permutes the columns within a step; load_queries() does the same.
  SAMEBITS_DEVICE static void load_keys(uint32_t (&k)[2][4], uint32_t keys, int column) {
    const int key = 16 * S::quarter() + lane_id() % 16;
    if constexpr (S::kFloat8) {
      uint32_t bytes[4];
      load_matrices(bytes, keys + at(key, column / 16 + lane_id() / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        k[i / 2][i % 2] = widen_pair(bytes[i]);
        k[i / 2][i % 2 + 2] = widen_pair(bytes[i] >> 16);
      }
    } else {
      load_matrices(k[0], keys + at(key, column / 8 + lane_id() / 16));
      load_matrices(k[1], keys + at(key, column / 8 + 2 + lane_id() / 16));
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
  SAMEBITS_DEVICE static void load_values(uint32_t (&v)[2][4], const DecodeShared<S>& shared, int stage, int key,
                                          int fragment, bool token_scales) {
    const uint32_t panel = shared_address(shared.panels[stage]);
    const int lane = lane_id();
    if constexpr (S::kFloat8) {
      uint32_t bytes[4];  // each is two keys by two columns
      load_matrices_transposed(bytes, panel + at(key + lane, fragment));
      const auto widen_all = [&](auto convert) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t by_column = __byte_perm(bytes[i], 0, 0x3120);
          v[i / 2][i % 2 * 2] = convert(by_column, i);
          v[i / 2][i % 2 * 2 + 1] = convert(by_column >> 16, i);
        }
      };
      if (token_scales) {
        widen_all([&](uint32_t pair, int i) {
          const float2 scales =
              *reinterpret_cast<const float2*>(&shared.token_scales[stage][key + 8 * i + lane % 4 * 2]);
          const float2 wide = __half22float2(widen_float8_pair(pair));
          return pack_pair<T>(wide.x * scales.x, wide.y * scales.y);
        });
      } else {
        widen_all([](uint32_t pair, int) { return widen_pair(pair); });
      }
    } else {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        load_matrices_transposed(v[step],
                                 panel + at(key + 16 * step + lane / 16 * 8 + lane % 8, 2 * fragment + lane / 8 % 2));
      }
    }
  }
};

}  // namespace samebits::cuda
