// MLA's loader warps. Each fills its own places of the ring, so they never wait for each other.
//
// A lane finds two of a tile's keys, ahead of their use so that the latency of tables and indices is hidden. Pages,
// padding, windows, indices and formats all end here: what lands in the ring is in the compute type, and a key that no
// row of the unit may see is zeros, unread.
#pragma once

#include "cuda/mla/widen.cuh"

namespace samebits::cuda {

template <class S>
class MlaLoader {
 public:
  SAMEBITS_DEVICE MlaLoader(const MlaParams& p, const LatentMaps& maps, MlaShared<S>& shared, int loader)
      : p_(p), maps_(maps), shared_(shared), loader_(loader) {}

  SAMEBITS_DEVICE void run(const MlaItem& item) {
    const MlaUnit& unit = item.unit;
    const uint64_t policy = read_policy(p_.launch.tune & 4 || unit.count == (p_.sparse ? 1 : unit.sequence.rows) *
                                                                                p_.rows.group);  // no other reader
    Lookahead ahead(p_, item);
    for (int step = 0; !ahead.done() && !(item.guess && step == (p_.launch.tune & 8 ? 4 : kGuessedTiles)); ++step) {
      const Tile tile = ahead.tile(p_, maps_, unit);
      ahead.advance(p_, item);
      // The slabs' places may not be free for another tile's time, in which the keys can come as far as L2.
      if (item.guess || (!(p_.launch.tune & 1) && (step > 0 || !tile.by_boxes))) prefetch(tile);
      if (item.guess) continue;
#pragma unroll 1
      for (int column = 0; column < p_.key_dim; column += kSlabColumns, cursor_.advance(p_.launch.ring_slabs)) {
        if (cursor_.stage % S::kRowWarps == loader_) fill_slab(tile, column, policy);
      }
    }
  }

 private:
  using T = typename S::Element;
  static constexpr int kGuessedTiles = 2;

  struct Tile {
    Place places[2];  // of keys lane and lane + 32
    int source;
    bool by_boxes;
  };

  // An item's tiles in order, with the current one's keys being looked up.
  struct Lookahead {
    int chain;
    ChainWalk walk;
    PendingKey keys[2];

    SAMEBITS_DEVICE Lookahead(const MlaParams& p, const MlaItem& item)
        : chain(item.first_chain), walk(p, item.unit, chain) {
      look_up(p, item.unit);
    }
    SAMEBITS_DEVICE bool done() const { return walk.done(); }
    SAMEBITS_DEVICE void advance(const MlaParams& p, const MlaItem& item) {
      walk.advance(p, item.unit);
      if (walk.done() && ++chain < item.end_chain) walk = ChainWalk(p, item.unit, chain);
      look_up(p, item.unit);
    }
    SAMEBITS_DEVICE Tile tile(const MlaParams& p, const LatentMaps& maps, const MlaUnit& unit) const {
      return {{place_of_key(p, unit, walk.source, keys[0]), place_of_key(p, unit, walk.source, keys[1])},
              walk.source,
              maps.copies(p, unit, walk.tile)};
    }
    SAMEBITS_DEVICE void look_up(const MlaParams& p, const MlaUnit& unit) {
      if (done()) return;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        keys[i] = look_up_key(p, unit, walk.source, walk.tile * kKeyTile + i * kWarp + lane_id());
    }
  };

  // Eight neighbouring lanes copy a key, a piece each, and take the 16 keys that they found in turn.
  template <class Value>
  SAMEBITS_DEVICE static Value in_turn(const Value (&own)[2], int turn) {
    return __shfl_sync(kFullMask, own[turn / 8], turn % 8, 8);
  }
  SAMEBITS_DEVICE static uint32_t piece_in_turn(uint32_t slab, int turn) {
    const uint32_t first = slab + swizzled<kSlabRowBytes>(lane_id() / 8 * 8, lane_id() % 8);
    return (first ^ turn % 8 * 16) + (turn / 8 * kWarp + turn % 8) * kSlabRowBytes;
  }

  using Rows = uintptr_t[2];  // one slab's columns of the lane's two keys; 0 for a key of zeros

  // Calls body(key, map, byte, place) in the lane that holds each box's first key. Page -1 reads as zeros.
  template <class Body>
  SAMEBITS_DEVICE void for_each_box(const Tile& tile, int column, Body body) const {
    const bool rotary = column >= p_.value_dim();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int key = i * kWarp + lane_id(); (key & (maps_.box_keys - 1)) == 0)
        body(key, rotary ? maps_.rotary : maps_.content, rotary ? 0 : 2 * column, tile.places[i]);
    }
  }

  // The loaders share this.
  SAMEBITS_DEVICE void prefetch(const Tile& tile) const {
    if (tile.by_boxes) {
#pragma unroll 1
      for (int column = loader_ * kSlabColumns; column < p_.key_dim; column += S::kRowWarps * kSlabColumns) {
        for_each_box(tile, column, [](int, const CUtensorMap& map, int byte, Place place) {
          prefetch_box(map, byte, place.offset, 0, place.page);
        });
      }
      return;
    }
    const LatentView& cache = p_.sources[tile.source].cache;
    if (!cache.aligned || lane_id() % S::kRowWarps != loader_) return;
    const int content_bytes = p_.value_dim() * cache.content.element_bytes();
    const int rotary_bytes = cache.rotary ? kRotaryColumns * cache.rotary.element_bytes() : 0;
#pragma unroll
    for (const Place place : tile.places) {
      if (place.page < 0) continue;
      const char *content = cache.content.row(place), *rotary = cache.rotary.row(place);
      const bool joined = rotary >= content + content_bytes && rotary <= content + content_bytes + 16;
      prefetch_to_l2(content, joined ? static_cast<int>(rotary - content) + rotary_bytes : content_bytes);
      if (!joined && rotary_bytes > 0) prefetch_to_l2(rotary, rotary_bytes);
    }
  }

  SAMEBITS_DEVICE void fill_slab(const Tile& tile, int column, uint64_t policy) {
    MBarrier& filled = shared_.ring.filled[cursor_.stage];
    const uint32_t target = shared_.slab(p_, cursor_.stage);
    if (tile.by_boxes) {
      shared_.ring.wait_until_empty(cursor_);
      if (lane_id() == 0) arrive_expecting(filled, kLatentSlabBytes);
      for_each_box(tile, column, [&](int key, const CUtensorMap& map, int byte, Place place) {
        copy_box(target + key * kSlabRowBytes, filled, policy, map, byte, place.offset, 0, place.page);
      });
    } else {
      gather_slab(tile, column, target, policy);
      const uint64_t low = __ballot_sync(kFullMask, tile.places[0].page >= 0),
                     high = __ballot_sync(kFullMask, tile.places[1].page >= 0);
      if (lane_id() == 0) shared_.found_keys[cursor_.stage] = high << kWarp | low;
      filled.arrive_as_warp();
    }
    filled.arrive_after_copies();
  }

  SAMEBITS_DEVICE void gather_slab(const Tile& tile, int column, uint32_t target, uint64_t policy) const {
    const LatentView& cache = p_.sources[tile.source].cache;
    const LatentPart& part = column < p_.value_dim() ? cache.content : cache.rotary;
    const int byte = (column < p_.value_dim() ? column : 0) * part.element_bytes();
    Rows rows;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows[i] = tile.places[i].page < 0 ? 0 : reinterpret_cast<uintptr_t>(part.row(tile.places[i]) + byte);
    if (cache.aligned && part.dtype == p_.rows.dtype) return copy_as_stored(rows, target, policy);
    if (cache.aligned && part.is_float8()) {
      float scales[2] = {1, 1};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (rows[i] && cache.scales)
          scales[i] = __ldcg(reinterpret_cast<const float*>(cache.scale_address(tile.places[i], column)));
      }
      return widen_float8(rows, scales, target);
    }
    shared_.ring.wait_until_empty(cursor_);
#pragma unroll 1
    for (int key = 0; key < kKeyTile; ++key) {
      const Place own = key < kWarp ? tile.places[0] : tile.places[1];
      const Place place{__shfl_sync(kFullMask, own.page, key), __shfl_sync(kFullMask, own.offset, key)};
      const bool found = place.page >= 0;
      copy_slab_row<T>(target, key, found ? part.row(place) + byte : nullptr, part.dtype,
                       found ? cache.scale_of(part, place, column) : 1);
    }
  }

  SAMEBITS_DEVICE void copy_as_stored(const Rows& rows, uint32_t target, uint64_t policy) const {
    shared_.ring.wait_until_empty(cursor_);
#pragma unroll
    for (int turn = 0; turn < 16; ++turn) {
      const uintptr_t row = in_turn(rows, turn);
      copy_async_under(policy, piece_in_turn(target, turn), reinterpret_cast<const uint4*>(row) + lane_id() % 8, !row);
    }
  }

  // The bytes wait in registers for the slab's place.
  SAMEBITS_DEVICE void widen_float8(const Rows& rows, const float (&scales)[2], uint32_t target) const {
    uint2 bytes[16] = {};
#pragma unroll
    for (int turn = 0; turn < 16; ++turn) {
      if (const uintptr_t row = in_turn(rows, turn))
        bytes[turn] = __ldcg(reinterpret_cast<const uint2*>(row) + lane_id() % 8);
    }
    shared_.ring.wait_until_empty(cursor_);
#pragma unroll
    for (int turn = 0; turn < 16; ++turn)
      store_widened<T>(piece_in_turn(target, turn), bytes[turn].x, bytes[turn].y, in_turn(scales, turn));
  }

  const MlaParams& p_;
  const LatentMaps& maps_;
  MlaShared<S>& shared_;
  const int loader_;
  RingCursor cursor_;
};

}  // namespace samebits::cuda
