// A block's pipeline over its slab of `up`: tile after tile, and within a tile, 128 bytes of every row at a time.
//
// Each warp streams its own 16 rows through a private ring of stages. If the projected rows stay in shared memory, no
// warp waits for another, so one's arithmetic hides behind the others' loads. If they are too long for that, their
// chunks pass through a shared ring, and no warp gets more than a step ahead.
#pragma once

#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// Addresses in shared memory of one step's operands.
struct UpStage {
  uint32_t up, scales, projected;
};

// TMA copies move `up` where the device and its layout allow them. The loader cannot change a result.
struct UpBoxes {
  CUtensorMap map;
  bool usable;
};

template <int kLeast = kMinUpStages - 1>
SAMEBITS_DEVICE void wait_until_pending(int pending) {
  if constexpr (kLeast < kMaxUpStages - 1) {
    if (pending > kLeast) return wait_until_pending<kLeast + 1>(pending);
  }
  wait_for_copies<kLeast>();
}

// Whatever lies past the vocabulary or the rank is loaded as zeros.
template <UpFormat kFormat, int kRows>
class UpStream {
 public:
  // The slab is rows [begin, end) of `up`. Only the last slab may end inside a warp's rows.
  SAMEBITS_DEVICE UpStream(const CandidateHeadParams& p, const UpBoxes& boxes, char* shared, int begin, int end,
                           bool pilot)
      : p_(p),
        boxes_(boxes),
        shared_(shared),
        policy_(read_policy(p.launch.evict_first && !pilot)),
        stages_(pilot ? p.launch.pilot_stages : p.launch.stages),
        warp_(uniform_warp_id()),
        end_(end),
        chunks_(ceil_div(p.rank, UpChunk(kFormat).columns())),
        first_(begin + kWarpTokens * warp_) {
    if (!kHasTensorCopies) return;
    if (lane_id() < stages_) landed(lane_id()).init(1);
    if (threadIdx.x < kMaxSlots) slots().init_stage(threadIdx.x, 1, blockDim.x);
    fence_async_proxy();
    __syncwarp();
  }

  SAMEBITS_DEVICE int chunks() const { return chunks_; }

  // Asks L2 for the first step's rows, and halfway through the projection for the second's. More, or sooner, would only
  // delay that kernel's loads. In int4, memory is not the limit.
  SAMEBITS_DEVICE void prefetch() const {
    constexpr int kHalfwayNs = 1000;
    if (!by_boxes() || first_ >= end_) return;
    if (elect_one_lane()) prefetch_box(boxes_.map, 0, first_, 0, 0);
    if (kFormat == UpFormat::kInt4 || !p_.down.data || chunks_ == 1) return;
    __nanosleep(kHalfwayNs);
    if (elect_one_lane()) prefetch_box(boxes_.map, kUpChunkBytes, first_, 0, 0);
  }

  // By the whole block. Starts to fill the ring, and returns once projected rows that stay have arrived.
  SAMEBITS_DEVICE void start() {
    if (!in_step()) load_projected({}, 0, chunks_);
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) load_next(stage, {stage});
    if (!kHasTensorCopies) wait_until_pending(stages_ - 1);
    __syncthreads();
    if (kHasTensorCopies && !in_step()) slots().filled[0].wait(0);
  }

  // Waits for the next step, which is chunk `chunk` of its tile. `live` is whether the warp has rows in that tile.
  SAMEBITS_DEVICE UpStage acquire(int chunk, bool live) const {
    if (kFormat == UpFormat::kInt4 || !by_boxes()) wait_until_pending(stages_ - 1);
    in_step() && !kHasTensorCopies ? __syncthreads() : __syncwarp();
    if (in_step() && kHasTensorCopies) slots().wait_until_filled(slot_);
    if (by_boxes() && live) landed(cursor_.stage).wait(cursor_.parity);
    const uint32_t base = shared_address(shared_);
    return {base + up_offset(cursor_.stage), base + scales_offset(cursor_.stage),
            base + slot_offset(in_step() ? slot_.stage : chunk)};
  }

  // Refills this step's stage. Other warps may still read its slot, so the shared ring has one more, and the slot
  // refilled is that of the step before.
  SAMEBITS_DEVICE void release() {
    __syncwarp();
    if (kHasTensorCopies) slots().emptied[slot_.stage].arrive_if(in_step());
    load_next(cursor_.stage,
              slot_.stage == 0 ? RingCursor{stages_, slot_.parity} : RingCursor{slot_.stage - 1, slot_.parity ^ 1});
    cursor_.advance(stages_);
    slot_.advance(stages_ + 1);
  }

 private:
  SAMEBITS_DEVICE bool in_step() const { return !p_.launch.memory.projected_stays; }
  SAMEBITS_DEVICE bool by_boxes() const { return kHasTensorCopies && boxes_.usable; }
  SAMEBITS_DEVICE int own(int stage) const { return warp_ * stages_ + stage; }
  SAMEBITS_DEVICE RingBarriers<kMaxSlots>& slots() const {
    return *reinterpret_cast<RingBarriers<kMaxSlots>*>(shared_ + p_.launch.memory.barriers);
  }
  SAMEBITS_DEVICE MBarrier& landed(int stage) const { return reinterpret_cast<MBarrier*>(&slots() + 1)[own(stage)]; }
  SAMEBITS_DEVICE int up_offset(int stage) const { return p_.launch.memory.stages + own(stage) * kUpStageBytes; }
  SAMEBITS_DEVICE int scales_offset(int stage) const {
    return p_.launch.memory.scales + own(stage) * UpChunk(kFormat).scale_bytes();
  }
  SAMEBITS_DEVICE static int slot_offset(int slot) { return slot * UpChunk(kFormat).projected_bytes(kRows); }

  SAMEBITS_DEVICE void load_next(int stage, RingCursor slot) {
    if (first_ < end_) {
      if constexpr (kFormat == UpFormat::kInt4) load_scales(shared_address(shared_) + scales_offset(stage));
      const uint32_t target = shared_address(shared_) + up_offset(stage);
      if (!by_boxes()) {
        load_pieces(target);
      } else if (elect_one_lane()) {
        arrive_expecting(landed(stage), kUpStageBytes);
        copy_box(target, landed(stage), policy_, boxes_.map, chunk_ * kUpChunkBytes, first_, 0, 0);
      }
    }
    if (in_step() && first_ - kWarpTokens * warp_ < end_) load_projected(slot, chunk_, 1);
    commit_copies();
    if (++chunk_ == chunks_) {
      chunk_ = 0;
      first_ += p_.launch.tile_rows;
    }
  }

  // A thread copies the same piece of every fourth row.
  SAMEBITS_DEVICE void load_pieces(uint32_t stage) const {
    const int row = lane_id() / 8, piece = lane_id() % 8, offset = chunk_ * kUpChunkBytes + piece * 16;
    const int bytes = UpChunk(kFormat).row_bytes(p_.rank) - offset, rows = bytes > 0 ? end_ - first_ - row : 0;
    const char* source = p_.up.row(first_ + row) + offset;
    const auto each_piece = [&](auto copy) {
#pragma unroll
      for (int i = 0; i < kWarpTokens; i += 4, source += 4 * p_.up.stride) {
        copy(stage + swizzled<kUpChunkBytes>(row + i, piece), i >= rows);
      }
    };
    if (kFormat != UpFormat::kInt4 || p_.up_aligned) {
      each_piece([&](uint32_t target, bool zeros) { copy_async_under(policy_, target, source, zeros); });
    } else {
      each_piece([&](uint32_t target, bool zeros) {
        copy_async<8>(target, source, zeros);
        copy_async<8>(target + 8, source + 8, zeros || bytes == 8);
      });
    }
  }

  // As [row][group], a scale and an offset in each word. A thread copies one group of rows g and g + 8.
  SAMEBITS_DEVICE void load_scales(uint32_t target) const {
    constexpr int kGroups = UpChunk(UpFormat::kInt4).groups();
    const int group = chunk_ * kGroups + lane_id() % kGroups, id = first_ + lane_id() / kGroups;
    const int rows = group * kInt4Group < p_.rank ? end_ - id : 0;
    const char* const source = p_.up_scale.row(id) + 4 * group;
    copy_async<4>(target + 4 * lane_id(), source, rows <= 0);
    copy_async<4>(target + 4 * (kWarp + lane_id()), source + 8 * p_.up_scale.stride, rows <= 8);
  }

  // `chunks` of them, into as many slots.
  SAMEBITS_DEVICE void load_projected(RingCursor slot, int chunk, int chunks) const {
    constexpr int kBytes = UpChunk(kFormat).projected_bytes(kRows);
    const char* const source = p_.arranged() + chunk * kBytes;
    const uint32_t target = shared_address(shared_) + slot_offset(slot.stage);
    if constexpr (!kHasTensorCopies) {
#pragma unroll 2
      for (int byte = 16 * threadIdx.x; byte < chunks * kBytes; byte += 16 * blockDim.x)
        copy_async<16>(target + byte, source + byte);
    } else if (warp_ == 0 && elect_one_lane()) {
      slots().wait_until_empty(slot);
      arrive_expecting(slots().filled[slot.stage], chunks * kBytes);
      copy_bytes(target, slots().filled[slot.stage], read_policy(false), source, chunks * kBytes);
    }
  }

  const CandidateHeadParams& p_;
  const UpBoxes& boxes_;
  char* const shared_;
  const uint64_t policy_;
  const int stages_, warp_, end_, chunks_;
  int first_, chunk_ = 0;  // what this warp loads next: its first row, and the chunk
  RingCursor cursor_;      // what it reads next in its own ring
  RingCursor slot_;        // and in the shared one
};

}  // namespace samebits::cuda
