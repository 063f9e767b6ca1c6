// A score warp of the narrow kernel: multiplies 16 keys of each tile by all the rows.
//
// A row's scores are spread over the whole warp group, so finding its largest takes shuffles and a trip through shared
// memory. After a run's first tile, one vote shows that no base needs to rise.
#pragma once

#include "core/cuda/wgmma.cuh"
#include "ops/mla/cuda/narrow_handoff.cuh"
#include "ops/mla/cuda/score_inputs.cuh"

namespace samebits::cuda {

template <class S>
class NarrowScores {
 public:
  SAMEBITS_DEVICE NarrowScores(const MlaParams& p, MlaShared<S>& shared, int warp)
      : p_(p), shared_(shared), handoffs_(shared.handoffs), inputs_(p, shared, warp), warp_(warp) {}

  SAMEBITS_DEVICE void run(const MlaItem& item, bool by_boxes) {
    inputs_.load_queries(item.unit, [&] {
      for_each_row([&](int r) {
        scales_[r] = row_score_scale(p_, item.unit.sequence, inputs_.folded_row(item.unit, narrow_row(r, lane_)));
      });
    });
    top_ = -INFINITY;
    for (int tile = item.tiles.begin, run = 0; tile < item.tiles.end; ++run) {
      const UnitTiles tiles(p_, item.unit);
      const int end = item.run_end(p_, tile);
      for_each_row([&](int r) { bases_[r] = -INFINITY, sums_[r] = 0; });
      for (bool first = true; tile < end; first = false) {
        Scores scores;
        score(scores, item.unit, tile, by_boxes);
        tile = tiles.after(tile);
        Message& message = handoffs_.messages[slot_.stage];
        const bool raises = first || p_.max_logits || any_rises(scores);
        if (raises) raise_bases(scores, message);
        hand_weights(scores);
        if (tile >= end) describe_run(item, run, tile >= item.tiles.end, message);
        hand((raises && !first ? Message::kRescales : 0) | (tile >= end ? Message::kEndsRun : 0));
      }
    }
  }

  SAMEBITS_DEVICE void stop() {
    handoffs_.barriers.wait_until_empty(slot_);
    hand(Message::kStop);
  }

 private:
  using T = typename S::Element;
  static constexpr int kRows = S::Handoffs::kNarrowRows, kOwnRows = kRows / 4;
  using Scores = float[2 * kOwnRows];
  using Message = NarrowMessage<kRows>;

  template <class Body>
  SAMEBITS_DEVICE static void for_each_row(Body body) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) body(r);
  }
  SAMEBITS_DEVICE static float top_of(const Scores& scores, int r) {
    return fmaxf(scores[narrow_accumulator(r, 0)], scores[narrow_accumulator(r, 1)]);
  }

  // Also waits for the slot, while the products run.
  SAMEBITS_DEVICE void score(Scores& scores, const MlaUnit& unit, int tile, bool by_boxes) {
    const int place = inputs_.place();
    const uint64_t queries = swizzled_operand(shared_.queries());
    inputs_.take_tile(by_boxes, [&](int slab, uint32_t panel) {
      if (slab % kPanelSlabs == 0 || slab == S::kValueSlabs) begin_products();
#pragma unroll
      for (int step = 0; step < kSlabColumns / 16; ++step) {
        wgmma_rows_by_rows<T>(scores,
                              moved_operand(swizzled_operand(panel), slab % kPanelSlabs * kLatentSlabBytes + 32 * step),
                              moved_operand(queries, slab * kRows * kSlabRowBytes + 32 * step), step > 0 || slab > 0);
      }
      if (slab % kPanelSlabs == kPanelSlabs - 1 || slab >= S::kValueSlabs - 1) commit_products();
    });
    const uint64_t found = inputs_.found_keys(place);
    handoffs_.barriers.wait_until_empty(slot_);
    wait_for_products<0>();
    pin_registers(scores);
#pragma unroll
    for (int i = 0; i < 2 * kOwnRows; ++i) scores[i] = score_of(scores[i], scales_[i / 4 * 2 + i % 2]);
    if (__builtin_expect(!inputs_.all_see(tile, found), false)) mask(scores, unit, tile, found, place);
  }

  SAMEBITS_DEVICE void mask(Scores& scores, const MlaUnit& unit, int tile, uint64_t found, int place) const {
    bool hid_nan = false;
    for_each_row([&](int r) {
      const KeyRange seen = inputs_.keys_of_row(unit, narrow_row(r, lane_));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = 16 * warp_ + 8 * half + lane_ / 4;
        const bool sees = p_.sparse ? found >> key & 1 : seen.holds(tile * kKeyTile + key);
        float& score = scores[narrow_accumulator(r, half)];
        hid_nan |= !sees & isnan(score);
        score = sees ? score : -INFINITY;
      }
    });
    inputs_.clean_if(hid_nan, place);
  }

  SAMEBITS_DEVICE bool any_rises(const Scores& scores) const {
    bool rises = false;
    for_each_row([&](int r) { rises |= top_of(scores, r) > bases_[r] + kBaseSlack; });
    return __any_sync(kFullMask, any_of_threads<kWarpGroup>(1, rises));
  }

  SAMEBITS_DEVICE void raise_bases(const Scores& scores, Message& message) {
    float tops[kOwnRows];
    for_each_row([&](int r) { tops[r] = top_of(scores, r); });
    // In each exchange a thread keeps half of its rows, until it has one.
#pragma unroll
    for (int gap = 16, half = kOwnRows / 2; gap >= 4; gap /= 2, half /= 2) {
      const bool upper = half > 0 && lane_ & gap;
#pragma unroll
      for (int r = 0; r < greater(half, 1); ++r) {
        const float kept = upper ? tops[r + half] : tops[r], given = upper ? tops[r] : tops[r + half];
        tops[r] = fmaxf(kept, __shfl_xor_sync(kFullMask, given, gap));
      }
    }
    constexpr int kLanes = kWarp / kOwnRows;  // that end with the same r
    float4* const shared_tops = handoffs_.tops[slot_.stage];
    if (lane_ % kLanes < 4) (&shared_tops[narrow_row(lane_ / kLanes, lane_)].x)[warp_] = tops[0];
    sync_threads<kWarpGroup>(1);
    const auto largest = [](float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); };
    if (p_.max_logits) top_ = fmaxf(top_, largest(shared_tops[lane_ % kRows]));
    float4 all[kOwnRows];
    for_each_row([&](int r) { all[r] = shared_tops[narrow_row(r, lane_)]; });
    for_each_row([&](int r) {
      const float rescale = raise_base(bases_[r], largest(all[r]));
      sums_[r] *= rescale;
      weighers_[r] = Weigher::under(bases_[r]);
      if (warp_ == 0 && lane_ < 4) message.rescale[narrow_row(r, lane_)] = rescale;
    });
  }

  SAMEBITS_DEVICE void hand_weights(const Scores& scores) {
    const uint32_t target =
        shared_address(handoffs_.weights[slot_.stage]) + swizzled<kSlabRowBytes>(lane_ % 8, 2 * warp_ + lane_ / 8 % 2);
#pragma unroll
    for (int r = 0; r < kOwnRows; r += 2) {
      float w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = weighers_[r + i % 2](scores[2 * r + i]);
      store_matrices_transposed(target + 4 * r * kSlabRowBytes, pack_pair<T>(w[0], w[1]), pack_pair<T>(w[2], w[3]));
      sums_[r] += w[0] + w[2], sums_[r + 1] += w[1] + w[3];
    }
  }

  SAMEBITS_DEVICE void describe_run(const MlaItem& item, int run, bool last, Message& message) const {
    for_each_row([&](int r) {
      message.sums[narrow_row(r, lane_)][8 * warp_ + lane_ / 4] = sums_[r];
      if (warp_ == 1 && lane_ < 4) message.bases[narrow_row(r, lane_)] = bases_[r];
    });
    if (warp_ == 0 && lane_ < kRows) message.tops[lane_] = top_;
    if (warp_ == 2 && lane_ == 0) {
      const MlaUnit& unit = item.unit;
      const bool alone = item.kind == MlaItem::kLater;
      const int pool_row = item.kind == MlaItem::kWhole ? -1 : item.pool_row + (alone ? run * item.partial_rows : 0);
      message.target = RunTarget{run > 0 && !alone,   last || alone,           pool_row,  unit.count,
                                 unit.sequence.batch, unit.sequence.first_row, unit.first};
    }
  }

  SAMEBITS_DEVICE void hand(int flags) {
    if (warp_ == 3 && lane_ == 0) handoffs_.messages[slot_.stage].flags = flags;
    handoffs_.barriers.filled[slot_.stage].arrive_as_warp();
    slot_.advance(S::Handoffs::kSlots);
  }

  const MlaParams& p_;
  MlaShared<S>& shared_;
  typename S::Handoffs& handoffs_;
  ScoreInputs<S> inputs_;
  const int warp_;
  const unsigned lane_ = kept_lane_id();
  RingCursor slot_;
  float scales_[kOwnRows], bases_[kOwnRows], sums_[kOwnRows];
  Weigher weighers_[kOwnRows];
  float top_;  // the largest score of row `lane`, if the call asks for it
};

}  // namespace samebits::cuda
