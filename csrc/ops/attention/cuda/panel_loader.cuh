// Attention's producer warps. One streams the keys of each step through a ring of panels, and one the values.
//
// A thread finds two of the tile's rows, one step ahead so that a block table's latency is hidden. Pages, padding,
// windows and trees all end here. A tile that is wholly visible goes by TMA copies where it can; any other goes in
// 16-byte pieces, and a slot that no row of the step may see is filled with zeros, unread.
#pragma once

#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/tile_walk.cuh"

namespace samebits::cuda {

template <class S, class Shared>
class PanelLoader {
 public:
  SAMEBITS_DEVICE PanelLoader(const AttentionParams& p, const CacheMaps& maps, const Pass& pass, Shared& shared,
                              int side)
      : p_(p),
        pass_(pass),
        shared_(shared),
        side_(side),
        cache_(side == kKeys ? p.cache.k : p.cache.v),
        map_(maps.sides[side]),
        // Under left padding, a tile's boxes may not line up with the pages.
        box_keys_(kHasTensorCopies && !(p.cache.block_table && pass.unit.sequence.start & (maps.box_keys - 1))
                      ? maps.box_keys
                      : 0) {}

  // Asks L2 for the first steps. The pass must not be a tree's.
  SAMEBITS_DEVICE void prefetch(int steps) {
    if (box_keys_ == 0) return;
    TileWalk walk(pass_);
#pragma unroll 1
    for (int step = 0; step < steps && !walk.done(pass_); ++step, walk.advance(pass_)) {
      look_up(walk);
      take_places();
      for_each_box([&](int, Place place) {
        for (int slab = 0; slab < S::kPanels * S::kSlabs; ++slab)
          prefetch_box(map_, slab * S::kSlabRowBytes, place.offset, pass_.kv_head, place.page);
      });
    }
  }

  SAMEBITS_DEVICE void run(RingCursor& cursor, int stages) {
    const uint64_t policy =
        read_policy(pass_.unit.count == pass_.unit.sequence.rows * p_.group);  // no other unit follows
    TileWalk walk(pass_);
    if (!walk.done(pass_)) look_up(walk);
    while (!walk.done(pass_)) {
      const bool by_boxes = box_keys_ != 0 && pass_.keys.holds_tile(walk.tile) && !walk.for_one_node(pass_);
      take_places();
      walk.advance(pass_);
      if (!walk.done(pass_)) look_up(walk);
      if (!by_boxes) publish_sources();
#pragma unroll 1
      for (int panel = 0; panel < S::kPanels; ++panel, cursor.advance(stages)) {
        MBarrier& filled = shared_.barriers[side_].filled[cursor.stage];
        const uint32_t target = shared_address(shared_.panel(side_, cursor.stage));
        shared_.barriers[side_].wait_until_empty(cursor);
        if (by_boxes) {
          copy_boxes(target, panel, filled, policy);
        } else {
          copy_by_pieces(target, panel, policy);
          filled.arrive_as_warp();
        }
        if (S::kFloat8 && cache_.token_scales) copy_scales(cursor.stage);
        filled.arrive_after_copies();
      }
    }
  }

 private:
  using Stored = typename S::Stored;
  static constexpr int kPieces = S::kPanelRowBytes / 16, kKeysPerCopy = kWarp / kPieces;

  SAMEBITS_DEVICE void look_up(const TileWalk& walk) {
    int slots[2];
    walk.slots_of(pass_, lane_id(), kWarp, shared_.paths, slots);
#pragma unroll
    for (int i = 0; i < 2; ++i) ahead_[i] = p_.cache.look_up(pass_.unit.sequence.index, slots[i]);
  }

  SAMEBITS_DEVICE void take_places() {
#pragma unroll
    for (int i = 0; i < 2; ++i) places_[i] = p_.cache.bounded(ahead_[i]);
  }

  // Calls body(key, place) in the thread that holds each box's first key. Page -1 is out of range, and reads as zeros.
  template <class Body>
  SAMEBITS_DEVICE void for_each_box(Body body) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int key = i * kWarp + lane_id(); (key & (box_keys_ - 1)) == 0) body(key, places_[i]);
    }
  }

  SAMEBITS_DEVICE void copy_boxes(uint32_t target, int panel, MBarrier& filled, uint64_t policy) {
    if (lane_id() == 0) arrive_expecting(filled, S::kPanelBytes);
    filled.arrive_if(lane_id() != 0);
    for_each_box([&](int key, Place place) {
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        copy_box(target + slab * S::kSlabBytes + key * S::kSlabRowBytes, filled, policy, map_,
                 panel * S::kPanelRowBytes + slab * S::kSlabRowBytes, place.offset, pass_.kv_head, place.page);
      }
    });
  }

  SAMEBITS_DEVICE void publish_sources() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Place place = places_[i];
      const Stored* row = cache_.rows.template row<const Stored>(
          static_cast<unsigned>(place.page), static_cast<unsigned>(pass_.kv_head), static_cast<unsigned>(place.offset));
      shared_.sources[side_][i * kWarp + lane_id()] = place.page < 0 ? nullptr : reinterpret_cast<const char*>(row);
    }
    __syncwarp();
  }

  SAMEBITS_DEVICE void copy_by_pieces(uint32_t target, int panel, uint64_t policy) {
    const int piece = lane_id() % kPieces, offset = panel * S::kPanelRowBytes + piece * 16;
    const int bytes = piece_bytes(cache_.width * sizeof(Stored), offset);
    if (!p_.aligned) {
#pragma unroll 1
      for (int key = lane_id() / kPieces; key < kKeyTile; key += kKeysPerCopy) {
        const char* source = shared_.sources[side_][key];
        copy_unaligned_piece<Stored>({target + S::offset_of(key, piece), source + offset, source ? bytes : 0});
      }
      return;
    }
    // Addresses are read in batches: a copy is a barrier to the compiler, so a read between two would be waited for.
    constexpr int kBatch = 8;
#pragma unroll 1
    for (int batch = 0; batch < kKeyTile; batch += kBatch * kKeysPerCopy) {
      const auto key = [&](int i) { return i * kKeysPerCopy + lane_id() / kPieces; };
      const char* sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sources[i] = shared_.sources[side_][batch + key(i)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        copy_async_under(policy, S::moved(target + S::offset_of(key(i), piece), batch, 0), sources[i] + offset,
                         !sources[i] | (bytes == 0));
      }
    }
  }

  SAMEBITS_DEVICE void copy_scales(int stage) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_async<4>(shared_address(&shared_.token_scales[side_][stage][i * kWarp + lane_id()]),
                    cache_.scale_address(places_[i], pass_.kv_head), places_[i].page < 0);
    }
  }

  const AttentionParams& p_;
  const Pass& pass_;
  Shared& shared_;
  const int side_;
  const CacheSide& cache_;
  const CUtensorMap& map_;
  const int box_keys_;

  PendingPlace ahead_[2];
  Place places_[2];
};

}  // namespace samebits::cuda
