// A value warp of the narrow kernel: accumulates 16 columns of each of its group's slabs, for all the rows. It holds
// both the present run and the total of the earlier ones, so a fold costs no trip to memory.
//
// Each warp also keeps the rows' bases and sums, a row in each thread.
#pragma once

#include "ops/mla/cuda/hopper.cuh"
#include "ops/mla/cuda/narrow_handoff.cuh"
#include "ops/mla/cuda/score_inputs.cuh"

namespace samebits::cuda {

template <class S>
class NarrowValues {
 public:
  SAMEBITS_DEVICE NarrowValues(const MlaParams& p, MlaShared<S>& shared, int group, int warp)
      : p_(p), slabs_(p, shared, group), handoffs_(shared.handoffs), group_(group), warp_(warp) {}

  SAMEBITS_DEVICE void run() {
    Values values = {}, total = {};
    RowHeader header{};
    bool opens_run = true;
    for (RingCursor slot;; slot.advance(S::Handoffs::kSlots)) {
      const Message& message = handoffs_.messages[slot.stage];
      handoffs_.barriers.wait_until_filled(slot);
      const int own_flags = message.flags;
      fence_async_proxy();
      // Votes, since a shuffle would queue behind the products for shared memory.
      const auto has = [&](int flag) { return __any_sync(kFullMask, own_flags & flag); };
      if (has(Message::kStop)) return;
      if (__builtin_expect(has(Message::kRescales), false)) {
        for_each_row([&](int r) {
          const float rescale = message.rescale[narrow_row(r, lane_id())];
          for_each_value(r, [&](int own, int i) { values[own][i] *= rescale; });
        });
      }
      const uint64_t weights = swizzled_operand(shared_address(handoffs_.weights[slot.stage]));
      multiply_slabs<S>(values, slabs_, [&](auto& sums, uint64_t slab, int step) {
        wgmma_columns_by_rows<T>(sums, slab, moved_operand(weights, 32 * step), step > 0 || !opens_run);
      });
      slabs_.next_tile();
      opens_run = has(Message::kEndsRun);
      MBarrier& emptied = handoffs_.barriers.emptied[slot.stage];
      opens_run ? end_run(values, total, header, message, emptied) : emptied.arrive_as_warp();
    }
  }

 private:
  using T = typename S::Element;
  static constexpr int kRows = S::Handoffs::kNarrowRows, kOwnRows = kRows / 4;
  using Values = float[S::kOwnSlabs][2 * kOwnRows];
  using Message = NarrowMessage<kRows>;

  template <class Body>
  SAMEBITS_DEVICE static void for_each_row(Body body) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) body(r);
  }
  // Calls body(slab, accumulator) for the thread's values in its row `r`.
  template <class Body>
  SAMEBITS_DEVICE static void for_each_value(int r, Body body) {
#pragma unroll
    for (int i = 0; i < 2 * S::kOwnSlabs; ++i) body(i / 2, narrow_accumulator(r, i % 2));
  }
  // From the thread that keeps the header of row `r`.
  template <class Value>
  SAMEBITS_DEVICE static Value of_row(int r, Value value) {
    return __shfl_sync(kFullMask, value, narrow_row(r, lane_id()));
  }

  SAMEBITS_DEVICE static float sum_of(const float* partial_sums) {
    const auto half = [&](int first) {
      float4 steps[4];
#pragma unroll
      for (int s = 0; s < 4; ++s) steps[s] = *reinterpret_cast<const float4*>(partial_sums + 8 * s + first);
      return quarter_sum([&](int s, int e) { return e ? steps[s].y : steps[s].x; }) +
             quarter_sum([&](int s, int e) { return e ? steps[s].w : steps[s].z; });
    };
    return half(0) + half(4);
  }

  SAMEBITS_DEVICE void end_run(const Values& values, Values& total, RowHeader& header, const Message& message,
                               MBarrier& emptied) const {
    const int row = lane_id() % kRows;
    const RunWeights weights = fold_run(header, message.target.adds, message.bases[row], sum_of(message.sums[row]));
    header.top = message.tops[row];
    const bool rescales = __any_sync(kFullMask, (message.target.adds && weights.earlier != 1) || weights.later != 1);
    const RunTarget target = message.target;
    emptied.arrive_as_warp();
    if (__builtin_expect(rescales, false)) {
      for_each_row([&](int r) {
        const float rebase = of_row(r, weights.rebase);
        const FlushingWeights fold{of_row(r, weights.earlier), of_row(r, weights.later)};
        for_each_value(
            r, [&](int own, int i) { total[own][i] = fold(total[own][i], multiply_flushing(values[own][i], rebase)); });
      });
    } else {
      for_each_row([&](int r) {
        const float rebase = of_row(r, weights.rebase);
        for_each_value(r, [&](int own, int i) {
          total[own][i] = add_flushing(total[own][i], multiply_flushing(values[own][i], rebase));
        });
      });
    }
    if (!__any_sync(kFullMask, target.finishes)) return;
    __any_sync(kFullMask, target.pool_row < 0) ? store_output(total, header, target)
                                               : store_partial(total, header, target);
    for_each_row([&](int r) { for_each_value(r, [&](int own, int i) { total[own][i] = 0; }); });
  }

  SAMEBITS_DEVICE void store_partial(const Values& total, RowHeader header, const RunTarget& target) const {
    constexpr int kRowFloats = partial_row_floats(kMaxContentColumns);
    float* const first = QueueHead::pool_row(p_.rows, target.pool_row);
    float* const own = first + narrow_row(0, lane_id()) * kRowFloats + (4 * group_ + warp_) * 32 + lane_id() / 4 * 4;
    for_each_row([&](int r) {
      const int low = narrow_accumulator(r, 0), high = narrow_accumulator(r, 1);
#pragma unroll
      for (int slab = 0; slab < S::kOwnSlabs; slab += 2) {
        const float4 piece{total[slab][low], total[slab][high], total[slab + 1][low], total[slab + 1][high]};
        store_global_16_if(narrow_row(r, lane_id()) < target.count, own + narrow_row(r, 0) * kRowFloats + slab * 128,
                           bit_cast<uint4>(piece));
      }
    });
    // Twice, to fill the sector: L2 would have to fetch the rest of one that is partly written.
    store_global_16_if(group_ == 0 && warp_ < 2 && lane_id() < target.count,
                       first + lane_id() * kRowFloats + kMaxContentColumns + 4 * warp_, bit_cast<uint4>(header));
  }

  SAMEBITS_DEVICE void store_output(const Values& total, RowHeader header, const RunTarget& target) const {
    const int folded = target.first + lesser(lane_id(), target.count - 1);
    const RowIndex index = RowIndex::of_folded(p_.rows, target.batch, target.first_row, 0, folded);
    const float own_factor = Normalizer<T>(header.base, header.sum, sink_of<T>(p_.rows, index.head), 1).factor;
    const uintptr_t own_out = reinterpret_cast<uintptr_t>(index.in<T>(p_.rows.out));
    if (group_ == 0 && warp_ == 0 && lane_id() < target.count) report_row<T>(p_, index, header);
    for_each_row([&](int r) {
      const float factor = of_row(r, own_factor);
      T* const out = reinterpret_cast<T*>(of_row(r, own_out)) + group_ * kSlabColumns + 16 * warp_ + lane_id() / 4;
      if (narrow_row(r, lane_id()) >= target.count) return;
      for_each_value(r, [&](int own, int i) {
        __stcg(out + own * kValueGroups * kSlabColumns + i / 2 % 2 * 8,
               narrow<T>(Normalizer<T>::scaled(total[own][i], factor)));
      });
    });
  }

  const MlaParams& p_;
  ValueSlabs<S> slabs_;
  typename S::Handoffs& handoffs_;
  const int group_, warp_;
};

}  // namespace samebits::cuda
