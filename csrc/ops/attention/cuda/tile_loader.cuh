// A producer warp of attention, which streams the keys or the values of a pass through a ring of panels.
//
// Pages, padding, windows and trees all end here. A tile that is wholly visible goes by TMA copies where it can; any
// other goes in 16-byte pieces, and a slot that no row of the step may see is filled with zeros, unread.
//
// A lone warp takes some 5 cycles an instruction and 50 a branch, and a step may have 800. So the places of many tiles
// are worked out at once, and whole tiles have a loop of their own.
#pragma once

#include "ops/attention/cuda/panel.cuh"
#include "ops/attention/cuda/tile_walk.cuh"

namespace samebits::cuda {

// The largest power of two of keys, up to a tile, that never straddles one of this sequence's pages.
SAMEBITS_DEVICE int keys_together(const AttentionParams& p, const Sequence& sequence) {
  const int edges = kKeyTile | (p.cache.block_table ? p.cache.page_size | sequence.start : 0);
  return edges & -edges;
}
// Under left padding, a tile's boxes may not line up with the pages.
SAMEBITS_DEVICE bool takes_boxes(const AttentionParams& p, const CacheMaps& maps, const Sequence& sequence) {
  return kHasTensorCopies && maps.box_keys == keys_together(p, sequence);
}

// The places of 64 stretches of keys_together(), in shared memory. The next 64 are on their way from the block table.
class PlaceWindow {
 public:
  SAMEBITS_DEVICE PlaceWindow(const AttentionParams& p, const Pass& pass, Place* places)
      : places_(places),
        shift_(uniform(bit_count(keys_together(p, pass.unit.sequence) - 1))),
        end_(uniform(pass.tiles.begin)) {
    read_ahead(p, pass);
  }

  SAMEBITS_DEVICE int end() const { return end_; }

  // Tiles must come in order, and none may be left out.
  SAMEBITS_DEVICE void move_to(const AttentionParams& p, const Pass& pass, int tile) {
    if (tile < end_) return;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) places_[i * kWarp + lane_id()] = p.cache.bounded(ahead_[i]);
    __syncwarp();
    end_ += 1 << shift_;
    if (end_ < uniform(pass.tiles.end)) read_ahead(p, pass);
  }

  SAMEBITS_DEVICE const Place* stretches_of(int tile) const {
    return places_ + 2 * kWarp + ((tile - end_) * kKeyTile >> shift_);
  }
  SAMEBITS_DEVICE Place place_of(int tile, int key) const {
    const Place first = stretches_of(tile)[key >> shift_];
    return {first.page, first.offset + (key & ((1 << shift_) - 1))};
  }

 private:
  SAMEBITS_DEVICE static int bit_count(int bits) { return __popc(bits); }

  SAMEBITS_DEVICE void read_ahead(const AttentionParams& p, const Pass& pass) {
    const Sequence& sequence = pass.unit.sequence;
    const int end = lesser(pass.keys.end, pass.tiles.end * kKeyTile);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = end_ * kKeyTile + ((i * kWarp + lane_id()) << shift_), slot = sequence.start + position;
      const bool wanted = greater(position, pass.keys.begin) < lesser(position + (1 << shift_), end);
      // Without pages, a stretch may begin before slot 0.
      ahead_[i] = p.cache.block_table ? p.cache.look_up(sequence.index, wanted ? slot : -1)
                                      : PendingPlace{{static_cast<uint32_t>(sequence.index), 0}, slot};
    }
  }

  Place* const places_;
  const int shift_;
  int end_;  // the tile after the window's last
  PendingPlace ahead_[2];
};

// Where a loader's panels go.
struct PanelRing {
  MBarrier *filled, *emptied;
  uint32_t first_panel;
  int panel_stride, stages;
  int in_flight;        // the most stages that are being copied at a time, or 0 for all
  float* token_scales;  // kKeyTile for each stage

  SAMEBITS_DEVICE uint32_t wait_for_room(RingCursor at) const {
    const bool wraps = at.stage < in_flight;
    emptied[at.stage].wait(at.parity ^ 1);
    if (in_flight > 0) filled[at.stage - in_flight + (wraps ? stages : 0)].wait(at.parity ^ wraps);
    return first_panel + at.stage * panel_stride;
  }
};

template <class Layout>
class TileLoader {
 public:
  SAMEBITS_DEVICE TileLoader(const AttentionParams& p, const CacheMaps& maps, const Pass& pass, int side,
                             LoaderMemory& memory)
      : p_(p),
        maps_(maps),
        pass_(pass),
        cache_(side == kKeys ? p.cache.k : p.cache.v),
        map_(maps.sides[side]),
        memory_(memory),
        window_(p, pass, memory.places),
        policy_(read_policy(uniform(pass.unit.count == pass.unit.sequence.rows * p.group))),  // no other unit follows
        kv_head_(uniform(pass.kv_head)),
        boxed_{uniform(ceil_div<unsigned>(pass.keys.begin, kKeyTile)),
               uniform(takes_boxes(p, maps, pass.unit.sequence)
                           ? lesser(lesser(pass.keys.end / kKeyTile, pass.tree_tile), pass.tiles.end)
                           : 0)} {}

  // Asks L2 for the first tiles, in place of loading them.
  SAMEBITS_DEVICE void prefetch(int tiles) {
    const int begin = uniform(pass_.tiles.begin);
    if (boxed_.end <= 0) return;
    window_.move_to(p_, pass_, begin);
    if (lane_id() * maps_.box_keys >= lesser(tiles, pass_.tiles.size()) * kKeyTile) return;
    const Place place = memory_.places[lane_id()];
#pragma unroll 1
    for (int byte = 0; byte < row_bytes(); byte += Layout::kSlabRowBytes)
      prefetch_box(map_, byte, place.offset, kv_head_, place.page * maps_.page_step);
  }

  // Each step takes a stage for each of `panels` panels. A stage's barrier gets kLoaderArrivals.
  SAMEBITS_DEVICE void run(const PanelRing& ring, RingCursor& cursor, int first_panel, int panels,
                           const uint64_t* paths) {
    const int end = uniform(pass_.tiles.end);
    TileWalk walk(pass_);
#pragma unroll 1
    while ((walk.tile = uniform(walk.tile)) < end) {
      window_.move_to(p_, pass_, walk.tile);
      const bool by_boxes = walk.tile >= boxed_.begin && walk.tile < boxed_.end;
      if (by_boxes && !has_token_scales()) {
        const TileSpan tiles{walk.tile, lesser(boxed_.end, window_.end())};
        maps_.box_keys == 16 ? stream<16>(ring, cursor, tiles, first_panel, panels)
                             : stream<0>(ring, cursor, tiles, first_panel, panels);
        walk.tile = tiles.end;
      } else {
        load_step(ring, cursor, walk, by_boxes, first_panel, panels, paths);
        walk.advance(pass_);
      }
    }
  }

 private:
  using Stored = typename Layout::Stored;
  static constexpr int kKeysPerCopy = kWarp / Layout::kSlabPieces;

  SAMEBITS_DEVICE int row_bytes() const { return cache_.width * sizeof(Stored); }
  SAMEBITS_DEVICE bool has_token_scales() const { return sizeof(Stored) == 1 && cache_.token_scales; }

  // kBoxKeys is the size of a box, or 0 for any.
  template <int kBoxKeys>
  SAMEBITS_DEVICE void stream(const PanelRing& ring, RingCursor& cursor, TileSpan tiles, int first_panel,
                              int panels) const {
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel, cursor.advance(ring.stages)) {
        const uint32_t target = ring.wait_for_room(cursor);
        if (elect_one_lane()) {
          copy_boxes<kBoxKeys>(target, tile, first_panel + panel, ring.filled[cursor.stage]);
          arrive_for(ring.filled[cursor.stage], kLoaderArrivals);
        }
      }
    }
  }

  // By one thread. Page -1 is out of range, and reads as zeros.
  template <int kBoxKeys>
  SAMEBITS_DEVICE void copy_boxes(uint32_t target, int tile, int panel, MBarrier& filled) const {
    const auto copy = [&](int key, int page, int offset) {
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab) {
        copy_box(target + slab * Layout::kSlabBytes + key * Layout::kSlabRowBytes, filled, policy_, map_,
                 panel * Layout::kRowBytes + slab * Layout::kSlabRowBytes, offset, kv_head_, page);
      }
    };
    const Place* places = window_.stretches_of(tile);
    if constexpr (kBoxKeys == 16) {
      const int4 a = reinterpret_cast<const int4*>(places)[0], b = reinterpret_cast<const int4*>(places)[1];
      expect_bytes(filled, Layout::kBytes);
      copy(0, a.x, a.y), copy(16, a.z, a.w), copy(32, b.x, b.y), copy(48, b.z, b.w);
    } else {
      expect_bytes(filled, Layout::kBytes);
#pragma unroll 1
      for (int key = 0; key < kKeyTile; key += maps_.box_keys, ++places)
        copy(key, places->page * maps_.page_step, places->offset);
    }
  }

  // A thread finds two of the tile's rows.
  SAMEBITS_DEVICE void load_step(const PanelRing& ring, RingCursor& cursor, const TileWalk& walk, bool by_boxes,
                                 int first_panel, int panels, const uint64_t* paths) {
    const bool gathers = uniform(walk.for_one_node(pass_));
    Place places[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = i * kWarp + lane_id();
      Place& place = places[i];
      if (__builtin_expect(gathers, false)) {
        place = p_.cache.bounded(p_.cache.look_up(pass_.unit.sequence.index, walk.slot_of(pass_, key, paths)));
      } else {
        place = pass_.keys.holds(walk.tile * kKeyTile + key) ? window_.place_of(walk.tile, key) : Place{};
      }
      const Stored* row = cache_.rows.template row<const Stored>(
          static_cast<unsigned>(place.page), static_cast<unsigned>(kv_head_), static_cast<unsigned>(place.offset));
      memory_.sources[key] = place.page < 0 ? nullptr : reinterpret_cast<const char*>(row);
    }
    __syncwarp();
#pragma unroll 1
    for (int panel = first_panel; panel < first_panel + panels; ++panel, cursor.advance(ring.stages)) {
      MBarrier& filled = ring.filled[cursor.stage];
      const uint32_t target = ring.wait_for_room(cursor);
      if (sizeof(Stored) > 1 || !by_boxes) {
        copy_by_pieces(target, panel);
      } else if (elect_one_lane()) {
        copy_boxes<0>(target, walk.tile, panel, filled);
      }
      filled.arrive_as_warp();
      if (has_token_scales()) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          copy_async<4>(shared_address(ring.token_scales + cursor.stage * kKeyTile + i * kWarp + lane_id()),
                        cache_.scale_address(places[i], kv_head_), places[i].page < 0);
        }
      }
      filled.arrive_after_copies();
    }
  }

  SAMEBITS_DEVICE void copy_by_pieces(uint32_t target, int panel) const {
    const int piece = lane_id() % Layout::kSlabPieces, first_key = lane_id() / Layout::kSlabPieces;
    const int offset = panel * Layout::kRowBytes + piece * 16;
    if (__builtin_expect(!p_.aligned, false)) {
#pragma unroll 1
      for (int i = 0; i < Layout::kSlabs * kKeyTile; i += kKeysPerCopy) {
        const int key = i % kKeyTile + first_key, slab = i / kKeyTile, byte = offset + slab * Layout::kSlabRowBytes;
        const char* row = memory_.sources[key];
        copy_unaligned_piece<Stored>({target + slab * Layout::kSlabBytes + Layout::offset_of(key, piece), row + byte,
                                      row ? piece_bytes(row_bytes(), byte) : 0});
      }
      return;
    }
    // Addresses are read in batches: a copy is a barrier to the compiler, so a read between two would be waited for.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int batch = 0; batch < kKeyTile; batch += kBatch * kKeysPerCopy) {
      const char* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = memory_.sources[batch + i * kKeysPerCopy + first_key];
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
  const CacheMaps& maps_;
  const Pass& pass_;
  const CacheSide& cache_;
  const CUtensorMap& map_;
  LoaderMemory& memory_;
  PlaceWindow window_;
  const uint64_t policy_;
  const int kv_head_;
  const TileSpan boxed_;  // the tiles that go by TMA
};

}  // namespace samebits::cuda
