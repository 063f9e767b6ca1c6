// What the score warps of both kernels do with their inputs: load the queries, wait for keys, and clean them.
//
// A masked key still enters the values' product with a weight of 0, so an infinity or a NaN in it would reach rows that
// do not see it. But a key is its own value here, so such a key shows in the scores first. A row that sees it becomes
// NaN through its score, whatever the values are; so the key can be cleaned in shared memory for the other rows' sake.
//
// The weights follow ops/attention/cuda/weights.cuh, but they are added in 32 partial sums, so that neither operand
// order needs a shuffle for each tile. Of each 16 keys s, partial sum (s, k) takes w[k] + w[k + 8].
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/weights.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {

// An infinite dot product times 0 is NaN.
SAMEBITS_DEVICE float score_of(float dot, float scale) { return fmaf(dot, scale, dot * 0.0f); }

// Raises a row's base for a tile's largest score. Returns the factor for all that the row has summed so far.
SAMEBITS_DEVICE float raise_base(float& base, float top) {
  const float old = base;
  base = raised_base(top, old);
  return old == -INFINITY ? 1 : Weigher{base}(old);
}

// Joins the partial sums (s, 2c) and (s, 2c + 1), which are sum_at(s, 0) and sum_at(s, 1). The four such quarters of a
// row are then added pairwise.
template <class SumAt>
SAMEBITS_DEVICE float quarter_sum(SumAt sum_at) {
  const auto pair = [&](int s) { return sum_at(s, 0) + sum_at(s, 1); };
  return (pair(0) + pair(1)) + (pair(2) + pair(3));
}

template <class S>
class ScoreInputs {
 public:
  using T = typename S::Element;
  static constexpr int kThreads = S::kRowWarps * kWarp;

  SAMEBITS_DEVICE ScoreInputs(const MlaParams& p, MlaShared<S>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE static int folded_row(const MlaUnit& unit, int row) {
    return unit.first + lesser(row, unit.count - 1);
  }
  SAMEBITS_DEVICE KeyRange keys_of_row(const MlaUnit& unit, int row) const {
    const int query = folded_row(unit, row) / p_.rows.group;
    return visible_keys(p_.rows, unit.sequence, query, query);
  }

  // Calls meanwhile() while they are on their way.
  template <class Call>
  SAMEBITS_DEVICE void load_queries(const MlaUnit& unit, Call meanwhile) {
    sync_threads<kThreads>(1);  // the last item's products are over
    if (warp_ * kWarpRows < p_.rows.launch.row_tile) copy_queries(unit);
    commit_copies();
    meanwhile();
    common_ = visible_keys(p_.rows, unit.sequence, unit.last_query(p_.rows.group), unit.first_query(p_.rows.group));
    wait_for_copies<0>();
    fence_async_proxy();
    sync_threads<kThreads>(1);
  }

  // The next tile's place in the ring.
  SAMEBITS_DEVICE int place() const { return cursor_.stage; }

  // Calls body(slab, its panel's address) for the next tile's slabs, as they land.
  template <class Body>
  SAMEBITS_DEVICE void take_tile(bool by_boxes, Body body) {
    uint32_t panel;
    for_each_slab([&](int slab) {
      if (slab % kPanelSlabs == 0) {
        shared_.ring.wait_until_filled(cursor_);
        if (S::kWgmma && !by_boxes) fence_async_proxy();
        panel = shared_.panel(p_, cursor_.stage);
        cursor_.advance(p_.launch.ring_panels);
      }
      body(slab, panel);
    });
  }

  // A bit for each key of a sparse tile that is there.
  SAMEBITS_DEVICE uint64_t found_keys(int place) const { return p_.sparse ? shared_.found_keys[place] : 0; }
  SAMEBITS_DEVICE bool all_see(int tile, uint64_t found) const {
    return p_.sparse ? ~found == 0 : common_.holds_tile(tile);
  }

  // By all the score warps, after masking a tile. The warp's vote tells the compiler that the branch is uniform, which
  // keeps the main loop's addresses in uniform registers.
  SAMEBITS_DEVICE void clean_if(bool hid_nan, int place) const {
    if (__any_sync(kFullMask, any_of_threads<kThreads>(1, hid_nan))) clean_values(place);
  }

 private:
  SAMEBITS_DEVICE const char* query_row(const MlaUnit& unit, int row) const {
    const RowIndex index = RowIndex::of_folded(p_.rows, unit.sequence.batch, unit.sequence.first_row, 0,
                                               folded_row(unit, warp_ * kWarpRows + row));
    return p_.q_dtype == p_.rows.dtype ? reinterpret_cast<const char*>(index.in<T>(p_.rows.q))
                                       : index.in<char>(p_.rows.q);
  }

  // float8 is widened as it is; its scale multiplies the scores.
  SAMEBITS_DEVICE void copy_queries(const MlaUnit& unit) const {
    const uint32_t first = shared_.queries() + warp_ * kWarpRows * kSlabRowBytes;
    const int slabs = p_.key_dim / kSlabColumns, pitch = shared_.query_slab_bytes(p_), quarter = lane_id() % 4;
    const bool float8 = p_.q_dtype == DType::kFloat8E4M3;
    if (!p_.rows.aligned) {
#pragma unroll 1
      for (int i = 0; i < kWarpRows * slabs; ++i) {
        const int row = i % kWarpRows, slab = i / kWarpRows;
        copy_slab_row<T>(first + slab * pitch, row, query_row(unit, row) + slab * kSlabColumns * (float8 ? 1 : 2),
                         p_.q_dtype, 1);
      }
      return;
    }
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const uint4* source = reinterpret_cast<const uint4*>(query_row(unit, warp_row(r))) + quarter;
      const uint32_t target = first + swizzled<kSlabRowBytes>(warp_row(r), float8 ? 2 * quarter : quarter);
      if (float8) {
        uint4 bytes[S::kValueSlabs + 1];
        for_each_slab([&](int slab) { bytes[slab] = source[4 * slab]; });
        for_each_slab([&](int slab) {
          store_widened<T>(target + slab * pitch, bytes[slab].x, bytes[slab].y, 1);
          store_widened<T>((target ^ 16) + slab * pitch, bytes[slab].z, bytes[slab].w, 1);
        });
      } else {
        for_each_slab([&](int slab) {
          copy_async<16>(target + slab * pitch, source + 8 * slab);
          copy_async<16>((target ^ 64) + slab * pitch, source + 8 * slab + 4);
        });
      }
    }
  }

  template <class Body>
  SAMEBITS_DEVICE void for_each_slab(Body body) const {
#pragma unroll
    for (int slab = 0; slab < S::kValueSlabs; ++slab) body(slab);
    if (p_.key_dim > S::kValueSlabs * kSlabColumns) body(S::kValueSlabs);
  }

  // Replaces what is not finite with 0.
  SAMEBITS_DEVICE void clean_values(int place) const {
    constexpr uint32_t kExponents = std::is_same_v<T, half> ? 0x7C007C00 : 0x7F807F80;
    const auto cleaned = [](uint32_t pair) { return pair & __vcmpne2(pair & kExponents, kExponents); };
#pragma unroll 1
    for (int slab = 0; slab < S::kValueSlabs; ++slab) {
      const uint32_t address =
          shared_.panel(p_, ring_place(p_, place, slab / kPanelSlabs)) + slab % kPanelSlabs * kLatentSlabBytes;
      uint4* pieces = static_cast<uint4*>(__cvta_shared_to_generic(address)) + lane_id();
#pragma unroll 1
      for (int i = warp_ * kWarp; i < kLatentSlabBytes / 16; i += kThreads)
        pieces[i] = {cleaned(pieces[i].x), cleaned(pieces[i].y), cleaned(pieces[i].z), cleaned(pieces[i].w)};
    }
    fence_async_proxy();
    shared_.cleaned.meet();
    __syncwarp();
  }

  const MlaParams& p_;
  MlaShared<S>& shared_;
  const int warp_;
  RingCursor cursor_;
  KeyRange common_;  // seen by all of the unit's rows
};

}  // namespace samebits::cuda
