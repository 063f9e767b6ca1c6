// A block's pipeline over its slab of `up`: tile after tile, and within a tile, 128 bytes of every row at a time.
//
// Each warp streams its own 16 rows through a private ring of stages. If the projected rows stay in shared memory, no
// warp waits for another, so one's arithmetic hides behind the others' loads. If they are too long for that, their
// chunks pass through a shared ring, and the warps move in step.
#pragma once

#include "core/cuda/staging.cuh"
#include "core/cuda/tensor_copy.cuh"
#include "ops/candidate_head/params.h"

namespace samebits::cuda {

// Offsets in shared memory of one step's operands.
struct UpStage {
  int up, scales, projected;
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

// Whatever lies past the vocabulary, the rank or the pass's rows is loaded as zeros.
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
    if (!by_boxes() || lane_id() != 0) return;
    for (int stage = 0; stage < stages_; ++stage) landed(stage).init(1);
    fence_async_proxy();
  }

  SAMEBITS_DEVICE int chunks() const { return chunks_; }
  SAMEBITS_DEVICE bool in_step() const { return !p_.launch.memory.projected_stays; }

  // Asks L2 for the first step's rows. More would only delay the loads of the previous kernel.
  SAMEBITS_DEVICE void prefetch() const {
    if (by_boxes() && lane_id() == 0 && first_ < end_) prefetch_box(boxes_.map, 0, first_, 0, 0);
  }

  // Starts to fill the ring. A barrier must follow, after which projected rows that stay have arrived.
  SAMEBITS_DEVICE void start() {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_ && !in_step(); ++chunk) load_projected(chunk, chunk);
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) load_next(stage, stage);
    wait_until_pending(stages_ - 1);
  }

  // Waits for the next step, which is chunk `chunk` of its tile. `live` is whether the warp has rows in that tile.
  SAMEBITS_DEVICE UpStage acquire(int chunk, bool live) const {
    if (kFormat == UpFormat::kInt4 || in_step() || !by_boxes()) {
      wait_until_pending(stages_ - 1);
      in_step() ? __syncthreads() : __syncwarp();
    }
    if (by_boxes() && live) landed(cursor_.stage).wait(cursor_.parity);
    return {up_offset(cursor_.stage), scales_offset(cursor_.stage), slot_offset(in_step() ? slot_ : chunk)};
  }

  // Refills this step's stage. Other warps may still read its slot, so the shared ring has one more, and the slot
  // refilled is that of the step before.
  SAMEBITS_DEVICE void release() {
    __syncwarp();
    load_next(cursor_.stage, slot_ == 0 ? stages_ : slot_ - 1);
    cursor_.advance(stages_);
    slot_ = slot_ == stages_ ? 0 : slot_ + 1;
  }

 private:
  SAMEBITS_DEVICE bool by_boxes() const { return kHasTensorCopies && boxes_.usable; }
  SAMEBITS_DEVICE int own(int stage) const { return warp_ * stages_ + stage; }
  SAMEBITS_DEVICE MBarrier& landed(int stage) const {
    return reinterpret_cast<MBarrier*>(shared_ + p_.launch.memory.barriers)[own(stage)];
  }
  SAMEBITS_DEVICE int up_offset(int stage) const { return p_.launch.memory.stages + own(stage) * kUpStageBytes; }
  SAMEBITS_DEVICE int scales_offset(int stage) const {
    return p_.launch.memory.scales + own(stage) * UpChunk(kFormat).scale_bytes();
  }
  SAMEBITS_DEVICE static int slot_offset(int slot) { return slot * kRows * UpChunk(kFormat).projected_pitch(); }

  SAMEBITS_DEVICE void load_next(int stage, int slot) {
    if (in_step() && first_ - kWarpTokens * warp_ < end_) load_projected(slot, chunk_);
    if (first_ < end_) {
      if constexpr (kFormat == UpFormat::kInt4) load_scales(shared_address(shared_) + scales_offset(stage));
      const uint32_t target = shared_address(shared_) + up_offset(stage);
      if (!by_boxes()) {
        load_pieces(target);
      } else if (lane_id() == 0) {
        arrive_expecting(landed(stage), kUpStageBytes);
        copy_box(target, landed(stage), policy_, boxes_.map, chunk_ * kUpChunkBytes, first_, 0, 0);
      }
    }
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

  // As [row][group], a scale and an offset in each word.
  SAMEBITS_DEVICE void load_scales(uint32_t target) const {
    constexpr int kGroups = UpChunk(UpFormat::kInt4).groups();
    const int group = chunk_ * kGroups + lane_id() % kGroups;
#pragma unroll
    for (int i = 0; i < kWarpTokens * kGroups; i += kWarp) {
      const int word = i + lane_id(), id = first_ + word / kGroups;
      copy_async<4>(target + 4 * word, p_.up_scale.row(id) + 4 * group, id >= end_ || group * kInt4Group >= p_.rank);
    }
  }

  SAMEBITS_DEVICE void load_projected(int slot, int chunk) const {
    constexpr UpChunk kChunk(kFormat);
    constexpr int kPieces = kChunk.columns() / 8;
    const int piece = threadIdx.x % kPieces, offset = (chunk * kPieces + piece) * 16;
#pragma unroll 1
    for (int row = threadIdx.x / kPieces; row < kRows; row += blockDim.x / kPieces) {
      copy_async<16>(shared_address(shared_) + slot_offset(slot) + row * kChunk.projected_pitch() + piece * 16,
                     p_.projected.row(row) + offset, row >= p_.rows || offset >= 2 * p_.rank);
    }
  }

  const CandidateHeadParams& p_;
  const UpBoxes& boxes_;
  char* const shared_;
  const uint64_t policy_;
  const int stages_, warp_, end_, chunks_;
  int first_, chunk_ = 0;  // what this warp loads next: its first row, and the chunk
  RingCursor cursor_;      // what it reads next in its own ring
  int slot_ = 0;           // and in the shared one
};

}  // namespace samebits::cuda
