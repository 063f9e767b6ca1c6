// A score warp of the wide kernel: multiplies its 16 rows by each tile of keys, keeps their bases and sums, and hands
// the weights on.
#pragma once

#include "ops/mla/cuda/score_inputs.cuh"
#include "ops/mla/cuda/wide_handoff.cuh"

namespace samebits::cuda {

template <class S, class Products>
class WideScores {
 public:
  SAMEBITS_DEVICE WideScores(const MlaParams& p, MlaShared<S>& shared, int warp)
      : p_(p), shared_(shared), inputs_(p, shared, warp), warp_(warp) {}

  SAMEBITS_DEVICE void run(const MlaItem& item, bool by_boxes) {
    inputs_.load_queries(item.unit, [&] {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scales_[r] = row_score_scale(p_, item.unit.sequence, inputs_.folded_row(item.unit, row_of(r)));
    });
    RowHeader total{-INFINITY, 0, -INFINITY};  // of row lane % 2
    for (int tile = item.tiles.begin, run = 0; tile < item.tiles.end; ++run) {
      const UnitTiles tiles(p_, item.unit);
      Run state;
      for (const int end = item.run_end(p_, tile); tile < end; tile = tiles.after(tile)) {
        TileScores scores;
        const int place = inputs_.place();
        const uint32_t queries = shared_.queries(), pitch = shared_.query_slab_bytes(p_);
        inputs_.take_tile(by_boxes, [&](int slab, uint32_t panel) {
          Products::start_scores(scores, p_, warp_, queries + slab * pitch,
                                 panel + slab % kPanelSlabs * kLatentSlabBytes, slab);
        });
        const uint64_t found = inputs_.found_keys(place);
        const bool masks = __any_sync(kFullMask, !inputs_.all_see(tile, found));  // while the products run
        Products::finish_scores(scores);
        for_each_score(scores, [&](float& score, int r, int) { score = score_of(score, scales_[r]); });
        if (__builtin_expect(masks, false)) mask(scores, item.unit, tile, found, place);
        const float2 rescale = raise_bases(scores, state, total.top);
        hand_tile(scores, state, rescale);
      }
      hand_run_end(item, run, tile >= item.tiles.end, state, total);
    }
  }

  SAMEBITS_DEVICE void stop() {
    hand(Handoff::kStop, [](Handoff&) {});
  }

 private:
  using T = typename S::Element;

  // Of the thread's two rows.
  struct Run {
    float bases[2] = {-INFINITY, -INFINITY};
    float sums[2][4][2] = {};
  };

  SAMEBITS_DEVICE int row_of(int r) const { return warp_ * kWarpRows + warp_row(r); }

  SAMEBITS_DEVICE void mask(TileScores& scores, const MlaUnit& unit, int tile, uint64_t found, int place) {
    uint64_t seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const KeyRange keys = inputs_.keys_of_row(unit, row_of(r));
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
    inputs_.clean_if(hid_nan && warp_ * kWarpRows < unit.count, place);
  }

  SAMEBITS_DEVICE static uint64_t keys_below(int key) {
    return key >= kKeyTile ? ~0ull : (1ull << greater(key, 0)) - 1;
  }

  // Returns the factors for all that the rows have summed so far. `top` is of row lane % 2.
  SAMEBITS_DEVICE float2 raise_bases(const TileScores& scores, Run& run, float& top) const {
    float tops[2], rescale[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto four = [&](int i) {
        return fmaxf(fmaxf(scores[i], scores[i + 1]), fmaxf(scores[i + 4], scores[i + 5]));
      };
      tops[r] = fmaxf(fmaxf(four(2 * r), four(2 * r + 8)), fmaxf(four(2 * r + 16), four(2 * r + 24)));
    }
    // A shuffle is slow while products read shared memory, and after a run's first tile a base seldom rises.
    rescale[0] = rescale[1] = 1;
    if (__any_sync(kFullMask,
                   p_.max_logits || tops[0] > run.bases[0] + kBaseSlack || tops[1] > run.bases[1] + kBaseSlack)) {
      tops[0] = warp_max<1, 2>(tops[0]), tops[1] = warp_max<1, 2>(tops[1]);
      top = fmaxf(top, lane_ % 2 ? tops[1] : tops[0]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        rescale[r] = raise_base(run.bases[r], tops[r]);
#pragma unroll
        for (int i = 0; i < 8; ++i) run.sums[r][i / 2][i % 2] *= rescale[r];
      }
    }
    return {rescale[0], rescale[1]};
  }

  template <class Write>
  SAMEBITS_DEVICE void hand(Handoff::Kind kind, Write write) {
    Handoff& handoff = shared_.handoffs.of_warp[warp_];
    handoff.barriers.wait_until_empty(handed_);
    write(handoff);
    if (lane_ == 0) handoff.kind = kind;
    handoff.barriers.filled[0].arrive_as_warp();
    handed_.parity ^= 1;
  }

  SAMEBITS_DEVICE void hand_tile(const TileScores& scores, Run& run, float2 rescale) {
    hand(Handoff::kTile, [&](Handoff& to) {
      if (lane_ % 4 == 0) to.rescale[lane_ / 4] = rescale;
      const Weigher weighers[2] = {Weigher::under(run.bases[0]), Weigher::under(run.bases[1])};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        float w[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) w[i] = weighers[i / 2 % 2](scores[8 * step + i]);
        to.weights[step][lane_] = {pack_pair<T>(w[0], w[1]), pack_pair<T>(w[2], w[3]), pack_pair<T>(w[4], w[5]),
                                   pack_pair<T>(w[6], w[7])};
#pragma unroll
        for (int i = 0; i < 4; ++i) run.sums[i / 2][step][i % 2] += w[i] + w[i + 4];
      }
    });
  }

  // Folds the run's base and sum into `total`, and tells the value warps how to do the same. A thread takes one row.
  SAMEBITS_DEVICE void hand_run_end(const MlaItem& item, int run, bool last, const Run& state, RowHeader& total) {
    const MlaUnit& unit = item.unit;
    const int r = lane_ % 2, row = row_of(r);
    const auto sum_of = [&](int r) { return quad_sum(quarter_sum([&](int s, int e) { return state.sums[r][s][e]; })); };
    const float upper_sum = sum_of(0), lower_sum = sum_of(1);
    const bool alone = item.kind == MlaItem::kLater, adds = run > 0 && !alone;
    const bool outputs = last && item.kind == MlaItem::kWhole;
    RunEnd end{fold_run(total, adds, r ? state.bases[1] : state.bases[0], r ? lower_sum : upper_sum)};
    const bool own = item.kind == MlaItem::kWhole;
    if (row < unit.count) {
      const int own_total = p_.rows.launch.queue.pool_rows + blockIdx.x * p_.rows.launch.row_tile;
      const int partial = item.pool_row + (alone ? run * item.partial_rows : 0);
      end.total =
          QueueHead::pool_row(p_.rows, own ? own_total + row / 8 * 8 : partial + row) + (own ? row % 8 * 16 : 0);
      if (outputs) {
        const RowIndex index =
            RowIndex::of_folded(p_.rows, unit.sequence.batch, unit.sequence.first_row, 0, unit.first + row);
        end.normalize = Normalizer<T>(total.base, total.sum, sink_of<T>(p_.rows, index.head), 1).factor;
        end.out = index.in<T>(p_.rows.out);
        if (lane_ % 4 < 2) report_row<T>(p_, index, total);
      } else if (last || alone) {
        // Twice, to fill the sector: L2 would have to fetch the rest of one that is partly written.
        reinterpret_cast<RowHeader*>(end.total + S::kValueSlabs * kSlabColumns)[lane_ / 2 % 2] = total;
      }
    }
    const Handoff::Kind kind = warp_ * kWarpRows >= unit.count ? Handoff::kNoRows
                               : outputs                       ? (adds ? Handoff::kAddAndOutput : Handoff::kOutput)
                                                               : (adds ? Handoff::kAdd : Handoff::kStore);
    hand(kind, [&](Handoff& to) {
      if (lane_ == 0) to.own_total = own;
      if (lane_ % 4 < 2) to.ends[warp_row(r)] = end;
    });
  }

  const MlaParams& p_;
  MlaShared<S>& shared_;
  ScoreInputs<S> inputs_;
  const int warp_;
  const unsigned lane_ = kept_lane_id();
  RingCursor handed_;
  float scales_[2];
};

}  // namespace samebits::cuda
