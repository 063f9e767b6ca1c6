// The decode kernel's pipeline: it streams each tile's key panels, then its value panels, through a ring of stages.
//
// A warp copies the same few keys of every panel. Its lower 16 lanes find those keys' rows and the upper 16 their
// values', one tile ahead, so a block table's latency is hidden. A slot that the pass may not see is filled with zeros,
// unread.
#pragma once

#include "cuda/attention/decode_shape.cuh"
#include "cuda/attention/tile_walk.cuh"
#include "cuda/common/staging.cuh"

namespace samebits::cuda {

template <class S>
class PanelLoader {
 public:
  SAMEBITS_DEVICE PanelLoader(const AttentionParams& p, const Pass& pass, DecodeShared<S>& shared)
      : p_(p), pass_(pass), shared_(shared), walk_(pass, p.launch.lanes) {
    look_up();
  }

  // Asks L2 for the first tiles, in place of using this loader.
  SAMEBITS_DEVICE void prefetch(int tiles) {
    const int bytes = p_.cache.head_dim * sizeof(Stored) / 16 * 16;
#pragma unroll 1
    for (int i = 0; i < tiles && bytes > 0 && !walk_.done(pass_); ++i) {
      begin_tile();
      if (row_ && lane_id() % 16 < kKeysPerWarp) prefetch_to_l2(row_, bytes);
    }
  }

  // Starts the pipeline. Copies that the thread has issued before count as part of the first panel.
  SAMEBITS_DEVICE void fill() {
#pragma unroll 1
    for (int i = 0; i < S::kStages - 1; ++i) issue();
  }

  // Waits for the next panel, behind a block-wide barrier, and returns its stage. The stage before it is refilled.
  SAMEBITS_DEVICE int next() {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
    issue();
    return stage_;  // the ring is full, so the next to be written is the oldest
  }

 private:
  using Stored = typename S::Stored;
  static constexpr int kKeysPerWarp = kKeyTile / S::kWarps;
  static constexpr int kPieces = S::kPanelRowBytes / 16, kKeysPerCopy = kWarp / kPieces;

  SAMEBITS_DEVICE static int own_key() { return warp_id() * kKeysPerWarp + lane_id() % kKeysPerWarp; }
  SAMEBITS_DEVICE const CacheSide& own_side() const { return lane_id() < 16 ? p_.cache.k : p_.cache.v; }

  SAMEBITS_DEVICE void look_up() {
    const int slot = walk_.done(pass_) ? -1 : walk_.slot_of(pass_, own_key(), shared_.paths);
    ahead_ = slot < 0 ? PendingPlace{} : p_.cache.look_up(pass_.unit.sequence.index, slot);
  }

  SAMEBITS_DEVICE void begin_tile() {
    const Place place = p_.cache.bounded(ahead_);
    row_ =
        place.page < 0 ? nullptr : own_side().rows.template row<const Stored>(place.page, pass_.kv_head, place.offset);
    if constexpr (S::kFloat8) scale_ = own_side().scale_address(place, pass_.kv_head);
    walk_.advance(pass_, p_.launch.lanes);
    look_up();
  }

  SAMEBITS_DEVICE void copy_panel() {
    const bool values = panel_ >= S::kPanels;
    const int piece = lane_id() % kPieces, offset = panel_ % S::kPanels * S::kPanelRowBytes + piece * 16;
    const int bytes = piece_bytes(p_.cache.head_dim * sizeof(Stored), offset);
    const uint32_t target = shared_address(shared_.panels[stage_]);
    with_piece_copier(p_.aligned, [&](auto copy) {
#pragma unroll
      for (int i = 0; i < kKeysPerWarp / kKeysPerCopy; ++i) {
        const int key = i * kKeysPerCopy + lane_id() / kPieces;
        const uintptr_t row = __shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(row_), key + (values ? 16 : 0));
        copy(target + swizzled<S::kPanelRowBytes>(warp_id() * kKeysPerWarp + key, piece),
             reinterpret_cast<const char*>(row) + offset, row ? bytes : 0);
      }
    });
    if constexpr (S::kFloat8) {
      if (own_side().token_scales && values == (lane_id() >= 16) && lane_id() % 16 < kKeysPerWarp) {
        copy_async_4(shared_address(&shared_.token_scales[stage_][own_key()]), scale_, row_ ? 4 : 0);
      }
    }
  }

  SAMEBITS_DEVICE void issue() {
    if (panel_ > 0 || !walk_.done(pass_)) {
      if (panel_ == 0) begin_tile();
      copy_panel();
      panel_ = (panel_ + 1) % (2 * S::kPanels);
    }
    commit_copies();
    stage_ = stage_ + 1 == S::kStages ? 0 : stage_ + 1;
  }

  const AttentionParams& p_;
  const Pass& pass_;
  DecodeShared<S>& shared_;
  TileWalk walk_;  // one tile ahead of the copies
  PendingPlace ahead_;
  const Stored* row_ = nullptr;  // this lane's key or value in the tile being copied
  const float* scale_ = nullptr;
  unsigned panel_ = 0;
  int stage_ = 0;
};

}  // namespace samebits::cuda
