// A producer warp of attention, which copies the keys or the values of each step into panels.
//
// Pages, padding, windows and trees all end here. A tile that is wholly visible goes by TMA copies where it can; any
// other goes in 16-byte pieces, and a slot that no row of the step may see is filled with zeros, unread.
#pragma once

#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/tile_walk.cuh"

namespace samebits::cuda {

// The pages of a pass's tiles. A read of the block table takes about as long as a step, so the warp holds 64 entries
// and reads the next 64 meanwhile. An entry stands for the largest power of two of keys that never straddles a page.
class PageWindow {
 public:
  SAMEBITS_DEVICE PageWindow(const AttentionParams& p, const Pass& pass)
      : shift_(
            uniform(lowest_bit(kKeyTile | (p.cache.block_table ? p.cache.page_size | pass.unit.sequence.start : 0)))),
        first_tile_(uniform(pass.tiles.begin) - keys_together()) {
    if (p.cache.block_table) read_ahead(p, pass);
  }

  SAMEBITS_DEVICE int keys_together() const { return 1 << shift_; }

  // Tiles must come in order, and none may be left out.
  SAMEBITS_DEVICE void move_to(const AttentionParams& p, const Pass& pass, int tile) {
    if (!p.cache.block_table || tile < first_tile_ + keys_together()) return;
    first_tile_ += keys_together();
#pragma unroll
    for (int i = 0; i < 2; ++i) pages_[i] = p.cache.bounded({ahead_[i], 0}).page;
    read_ahead(p, pass);
  }

  // By the whole warp, for one key or 32 consecutive ones.
  SAMEBITS_DEVICE int page_of(int tile, int key) const {
    const int entry = ((tile - first_tile_) * kKeyTile + key) >> shift_;
    return __shfl_sync(kFullMask, entry < kWarp ? pages_[0] : pages_[1], entry);
  }

 private:
  SAMEBITS_DEVICE static int lowest_bit(int bits) { return __ffs(bits) - 1; }

  SAMEBITS_DEVICE void read_ahead(const AttentionParams& p, const Pass& pass) {
    const Sequence& sequence = pass.unit.sequence;
    const int end = lesser(pass.keys.end, pass.tiles.end * kKeyTile);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = (first_tile_ + keys_together()) * kKeyTile + ((i * kWarp + lane_id()) << shift_);
      const bool wanted = greater(position, pass.keys.begin) < lesser(position + keys_together(), end);
      ahead_[i] = p.cache.look_up(sequence.index, wanted ? sequence.start + position : -1).page;
    }
  }

  const int shift_;
  int first_tile_;
  int pages_[2];
  IndexWords ahead_[2];
};

template <class Layout>
class TileLoader {
 public:
  SAMEBITS_DEVICE TileLoader(const AttentionParams& p, const CacheMaps& maps, const Pass& pass, int side)
      : p_(p),
        pass_(pass),
        cache_(side == kKeys ? p.cache.k : p.cache.v),
        map_(maps.sides[side]),
        window_(p, pass),
        policy_(read_policy(pass.unit.count == pass.unit.sequence.rows * p.group)),  // no other unit follows
        // Under left padding, a tile's boxes may not line up with the pages.
        box_keys_(maps.box_keys),
        boxes_end_(kHasTensorCopies && box_keys_ != 0 && box_keys_ <= window_.keys_together()
                       ? lesser(pass.keys.end / kKeyTile, pass.tree_tile)
                       : 0) {}

  // Asks L2 for the first steps, in place of loading them.
  SAMEBITS_DEVICE void prefetch(int steps) {
    const int begin = uniform(pass_.tiles.begin);
    const int end = uniform(lesser(lesser(begin + steps, pass_.tiles.end), boxes_end_ == 0 ? 0 : boxes_end_ + 1));
#pragma unroll 1
    for (tile_ = begin; tile_ < end; ++tile_) {
      window_.move_to(p_, pass_, tile_);
      for_each_box([&](int, Place place) {
#pragma unroll 1
        for (int byte = 0; byte < row_bytes(); byte += Layout::kSlabRowBytes)
          prefetch_box(map_, byte, place.offset, pass_.kv_head, place.page);
      });
    }
  }

  // Once for each step, before its panels are copied.
  SAMEBITS_DEVICE void locate(const TileWalk& walk, const uint64_t* paths, TileSources& sources) {
    tile_ = uniform(walk.tile);
    by_boxes_ = uniform((tile_ < boxes_end_) & (tile_ * kKeyTile >= pass_.keys.begin));
    window_.move_to(p_, pass_, tile_);
    if (!by_boxes_ || has_token_scales()) find_places(walk, paths);
    if (by_boxes_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Place place = places_[i];
      const Stored* row = cache_.rows.template row<const Stored>(
          static_cast<unsigned>(place.page), static_cast<unsigned>(pass_.kv_head), static_cast<unsigned>(place.offset));
      sources[i * kWarp + lane_id()] = place.page < 0 ? nullptr : reinterpret_cast<const char*>(row);
    }
    __syncwarp();
  }

  SAMEBITS_DEVICE bool by_boxes() const { return by_boxes_; }

  // `scales` gets the tile's token scales, if there are any. `filled` gets kLoaderArrivals.
  SAMEBITS_DEVICE void copy(uint32_t target, int panel, const TileSources& sources, float* scales, MBarrier& filled) {
    by_boxes_ ? copy_boxes(target, panel, filled) : copy_by_pieces(target, panel, sources);
    filled.arrive_as_warp();
    if (has_token_scales()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async<4>(shared_address(scales + i * kWarp + lane_id()), cache_.scale_address(places_[i], pass_.kv_head),
                      places_[i].page < 0);
      }
    }
    filled.arrive_after_copies();
  }

 private:
  using Stored = typename Layout::Stored;
  static constexpr int kKeysPerCopy = kWarp / Layout::kSlabPieces;

  SAMEBITS_DEVICE int row_bytes() const { return cache_.width * sizeof(Stored); }

  SAMEBITS_DEVICE bool has_token_scales() const { return sizeof(Stored) == 1 && cache_.token_scales; }

  // A thread finds two of the tile's rows.
  SAMEBITS_DEVICE void find_places(const TileWalk& walk, const uint64_t* paths) {
    const bool in_window = p_.cache.block_table && !uniform(walk.for_one_node(pass_));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = i * kWarp + lane_id(), slot = walk.slot_of(pass_, key, paths);
      if (in_window) {
        const int page = window_.page_of(walk.tile, key);
        places_[i] = slot < 0 ? Place{} : Place{page, slot % p_.cache.page_size};
      } else {
        places_[i] = p_.cache.bounded(p_.cache.look_up(pass_.unit.sequence.index, slot));
      }
    }
  }

  // One thread calls body(first key, place) for each of the tile's boxes. Page -1 is out of range, and reads as zeros.
  template <class Body>
  SAMEBITS_DEVICE void for_each_box(Body body) const {
    const int first_slot = pass_.unit.sequence.start + tile_ * kKeyTile;
    if (!p_.cache.block_table) {
      if (elect_one_lane()) body(0, Place{pass_.unit.sequence.index, first_slot});
      return;
    }
    const auto place_of = [&](int key) {
      return Place{window_.page_of(tile_, key), (first_slot + key) % p_.cache.page_size};
    };
    if (box_keys_ == 16) {  // the usual page, whose four look-ups should not wait for each other
      const Place places[4] = {place_of(0), place_of(16), place_of(32), place_of(48)};
      if (elect_one_lane()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) body(16 * i, places[i]);
      }
      return;
    }
#pragma unroll 1
    for (int key = 0; key < kKeyTile; key += box_keys_) {
      const Place place = place_of(key);
      if (elect_one_lane()) body(key, place);
    }
  }

  SAMEBITS_DEVICE void copy_boxes(uint32_t target, int panel, MBarrier& filled) {
    const int head = pass_.kv_head;
    if (elect_one_lane()) expect_bytes(filled, Layout::kBytes);
    for_each_box([&](int key, Place place) {
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab) {
        copy_box(target + slab * Layout::kSlabBytes + key * Layout::kSlabRowBytes, filled, policy_, map_,
                 panel * Layout::kRowBytes + slab * Layout::kSlabRowBytes, place.offset, head, place.page);
      }
    });
  }

  SAMEBITS_DEVICE void copy_by_pieces(uint32_t target, int panel, const TileSources& sources) {
    const int piece = lane_id() % Layout::kSlabPieces, first_key = lane_id() / Layout::kSlabPieces;
    const int offset = panel * Layout::kRowBytes + piece * 16;
    if (!p_.aligned) {
#pragma unroll 1
      for (int i = 0; i < Layout::kSlabs * kKeyTile; i += kKeysPerCopy) {
        const int key = i % kKeyTile + first_key, slab = i / kKeyTile, byte = offset + slab * Layout::kSlabRowBytes;
        copy_unaligned_piece<Stored>({target + slab * Layout::kSlabBytes + Layout::offset_of(key, piece),
                                      sources[key] + byte, sources[key] ? piece_bytes(row_bytes(), byte) : 0});
      }
      return;
    }
    // Addresses are read in batches: a copy is a barrier to the compiler, so a read between two would be waited for.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int batch = 0; batch < kKeyTile; batch += kBatch * kKeysPerCopy) {
      const char* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = sources[batch + i * kKeysPerCopy + first_key];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t first = Layout::moved(target + Layout::offset_of(i * kKeysPerCopy + first_key, piece), batch, 0);
#pragma unroll
        for (int slab = 0; slab < Layout::kSlabs; ++slab) {
          const int byte = offset + slab * Layout::kSlabRowBytes;
          copy_async_under(policy_, first + slab * Layout::kSlabBytes, rows[i] + byte,
                           !rows[i] | (byte >= row_bytes()));
        }
      }
    }
  }

  const AttentionParams& p_;
  const Pass& pass_;
  const CacheSide& cache_;
  const CUtensorMap& map_;
  PageWindow window_;
  const uint64_t policy_;
  const int box_keys_, boxes_end_;  // no tile from there on goes by TMA

  int tile_;
  bool by_boxes_;
  Place places_[2];
};

}  // namespace samebits::cuda
