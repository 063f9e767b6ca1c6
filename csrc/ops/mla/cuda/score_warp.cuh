// A score warp: multiplies its 16 rows by each tile of keys, keeps their maxima and sums, and hands the weights on.
//
// A masked key still enters the values' product with a weight of 0, so an infinity or a NaN in it would reach rows that
// do not see it. But a key is its own value here, so such a key shows in the scores first. A row that sees it becomes
// NaN through its score, whatever the values are; so the key can be cleaned in shared memory for the other rows' sake.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/mla/cuda/widen.cuh"

namespace samebits::cuda {

template <class S, class Products>
class ScoreWarp {
 public:
  SAMEBITS_DEVICE ScoreWarp(const MlaParams& p, const LatentMaps& maps, MlaShared<S>& shared, int warp)
      : p_(p), maps_(maps), shared_(shared), warp_(warp) {}

  SAMEBITS_DEVICE void run(const MlaItem& item) {
    if (item.guess) return;
    load_queries(item.unit);
    const bool by_boxes = maps_.serve(p_, item.unit.sequence);
    for (int chain = item.first_chain; chain < item.end_chain; ++chain) {
      float max[2] = {-INFINITY, -INFINITY}, sums[4] = {};
      for (ChainWalk walk(p_, item.unit, chain); !walk.done();) {
        TileScores scores;
        TileWeights weights;
        const int place = cursor_.stage, tile = walk.tile;
        start_scores(scores, by_boxes);
        walk.advance(p_, item.unit);
        const uint64_t found = p_.sparse ? shared_.found_keys[place] : 0;
        const bool all_seen = p_.sparse ? ~found == 0 : common_.holds_tile(tile);
        Products::finish_scores(scores);
        // An infinite dot product times 0 is NaN.
        for_each_score(scores, [&](float& score, int r, int) { score = fmaf(score, scales_[r], score * 0.0f); });
        if (__builtin_expect(!all_seen, false)) mask(scores, item.unit, tile, found, place);
        const float2 rescale = weigh_tile<T>(max, scores, weights);
        hand_tile(weights, rescale);
        add_weights(sums, weights, rescale);
      }
      hand_chain_end(item, chain, {max[0], sums[0], max[1], sums[2]});
    }
  }

  SAMEBITS_DEVICE void stop() {
    hand(Handoff::kStop, [](Handoff&) {});
  }

 private:
  using T = typename S::Element;
  static constexpr int kThreads = S::kRowWarps * kWarp;

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE int folded_row(const MlaUnit& unit, int row) const {
    return unit.first + lesser(warp_ * kWarpRows + row, unit.count - 1);
  }
  SAMEBITS_DEVICE const char* query_row(const MlaUnit& unit, int row) const {
    const RowIndex index =
        RowIndex::of_folded(p_.rows, unit.sequence.batch, unit.sequence.first_row, 0, folded_row(unit, row));
    return p_.q_dtype == p_.rows.dtype ? reinterpret_cast<const char*>(index.in<T>(p_.rows.q))
                                       : index.in<char>(p_.rows.q);
  }

  SAMEBITS_DEVICE void load_queries(const MlaUnit& unit) {
    sync_threads<kThreads>(1);  // the last item's products are over
    if (warp_ * kWarpRows < p_.rows.launch.row_tile) copy_queries(unit);
    commit_copies();
    const Sequence& sequence = unit.sequence;
#pragma unroll
    for (int r = 0; r < 2; ++r) scales_[r] = row_score_scale(p_, sequence, folded_row(unit, warp_row(r)));
    common_ = visible_keys(p_.rows, sequence, unit.last_query(p_.rows.group), unit.first_query(p_.rows.group));
    wait_for_copies<0>();
    fence_async_proxy();
    sync_threads<kThreads>(1);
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

  // Takes each panel as it lands.
  SAMEBITS_DEVICE void start_scores(TileScores& scores, bool by_boxes) {
    const uint32_t queries = shared_.queries(), pitch = shared_.query_slab_bytes(p_);
    uint32_t panel;
    for_each_slab([&](int slab) {
      if (slab % kPanelSlabs == 0) {
        shared_.ring.wait_until_filled(cursor_);
        if (S::kWgmma && !by_boxes) fence_async_proxy();
        panel = shared_.panel(p_, cursor_.stage);
        cursor_.advance(p_.launch.ring_panels);
      }
      Products::start_scores(scores, p_, warp_, queries + slab * pitch, panel + slab % kPanelSlabs * kLatentSlabBytes,
                             slab);
    });
  }

  SAMEBITS_DEVICE void mask(TileScores& scores, const MlaUnit& unit, int tile, uint64_t found, int place) {
    uint64_t seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = folded_row(unit, warp_row(r)) / p_.rows.group;
      const KeyRange keys = visible_keys(p_.rows, unit.sequence, query, query);
      const uint64_t in_range = keys_below(keys.end - tile * kKeyTile) & ~keys_below(keys.begin - tile * kKeyTile);
      seen[r] = (p_.sparse ? found : in_range) >> accumulator_column(0);
    }
    bool hid_nan = false;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (seen[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) continue;
      hid_nan |= isnan(scores[i]);
      scores[i] = -INFINITY;
    }
    // The warp's vote tells the compiler that the branch is uniform, which keeps the main loop's addresses in uniform
    // registers.
    if (__any_sync(kFullMask, any_of_threads<kThreads>(1, hid_nan && warp_ * kWarpRows < unit.count)))
      clean_values(place);
  }

  SAMEBITS_DEVICE static uint64_t keys_below(int key) {
    return key >= kKeyTile ? ~0ull : (1ull << greater(key, 0)) - 1;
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

  // The rounded weights times a column of ones.
  SAMEBITS_DEVICE static void add_weights(float (&sums)[4], const TileWeights& weights, float2 rescale) {
    sums[0] *= rescale.x, sums[2] *= rescale.y;
    sums[1] = sums[3] = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) mma<T>(sums, weights[step], pack_pair<T>(1, 1), pack_pair<T>(1, 1));
  }

  template <class Write>
  SAMEBITS_DEVICE void hand(Handoff::Kind kind, Write write) {
    Handoff& handoff = shared_.handoffs[warp_];
    handoff.barriers.wait_until_empty(handed_);
    write(handoff);
    if (lane_ == 0) handoff.kind = kind;
    handoff.barriers.filled[0].arrive_as_warp();
    handed_.parity ^= 1;
  }

  SAMEBITS_DEVICE void hand_tile(const TileWeights& weights, float2 rescale) {
    hand(Handoff::kTile, [&](Handoff& to) {
#pragma unroll
      for (int step = 0; step < 4; ++step)
        to.weights[step][lane_] = {weights[step][0], weights[step][1], weights[step][2], weights[step][3]};
      if (lane_ % 4 == 0) *reinterpret_cast<float2*>(&to.rows[lane_ / 4]) = rescale;
    });
  }

  SAMEBITS_DEVICE void hand_chain_end(const MlaItem& item, int chain, float4 header) {
    hand(Handoff::kChainEnd, [&](Handoff& to) {
      if (lane_id() % 4 == 0) to.rows[lane_id() / 4] = header;
      if (lane_id() != 0) return;
      const MlaUnit& unit = item.unit;
      const bool partial = p_.rows.launch.schedule == AttentionSchedule::kSplit;
      to.chain = chain;
      to.folds = !partial && chain > 0;
      to.finishes = (partial ? 1 : chain + 1) == unit.chains;
      to.batch = unit.sequence.batch, to.first_row = unit.sequence.first_row;
      to.first = unit.first + warp_ * kWarpRows, to.count = unit.count - warp_ * kWarpRows;
      to.state = item.state + warp_ * MlaWorkspace::warp_floats(S::kValueSlabs * kSlabColumns);
      to.turn = item.turns ? item.turns + warp_ * kValueGroups : nullptr;
    });
  }

  const MlaParams& p_;
  const LatentMaps& maps_;
  MlaShared<S>& shared_;
  const int warp_;
  const unsigned lane_ = kept_lane_id();
  RingCursor cursor_, handed_;
  KeyRange common_;  // seen by all of the unit's rows
  float scales_[2];
};

}  // namespace samebits::cuda
