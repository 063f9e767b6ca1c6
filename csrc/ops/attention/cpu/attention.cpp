// attention: where a unit's queries, keys and outputs are. lanes.h deals the work, and attention_tile.h does it. Only
// keys that some row of the unit sees are read.
//
// Order of sums: tile t belongs to lane t % 16; a lane is one online-softmax chain over its tiles, ascending; lanes are
// folded left to right, and the sink comes last.
#include "ops/attention/cpu/lanes.h"

namespace samebits::cpu {
namespace {

// Tile t is in lane t % lanes. The first tile's lane need not be the first lane.
struct AttentionWalk {
  int tile, end, lanes;

  bool done() const { return tile >= end; }
  void advance() { tile += lanes; }
};

class AttentionReader;

struct AttentionJob : UnitRows {
  using Reader = AttentionReader;

  KeyRange keys = unit_keys(p, unit);

  int tiles() const { return keys.tiles(); }
  int chains() const { return lesser<int>(tiles(), p.launch.lanes); }
  AttentionWalk walk(int chain) const {
    const int wrapped = greater(keys.first_tile() % p.launch.lanes + chains() - p.launch.lanes, 0);
    return {keys.first_tile() + chain - wrapped + (chain < wrapped ? chains() : 0), keys.end_tile(), p.launch.lanes};
  }
};

class AttentionReader {
 public:
  AttentionReader(const AttentionJob& job, RowBlock& block)
      : p_(job.p), s_(job.unit.sequence), keys_(job.keys), rows_(job.unit.count), kv_head_(job.kv_head), block_(block) {
    const auto parent_of = [&](int node) { return p_.parents.at(s_.batch, s_.first_row + node); };
    for (int r = 0; r < rows_; ++r) {
      block.load_query(r, p_.dtype, p_.q, job.place(r), p_.cache.k.width);
      const uint64_t path = s_.tree ? path_mask(job.query(r), parent_of) : 0;
      const int depth = s_.tree ? __builtin_popcountll(path) - 1 : job.query(r);
      views_[r] = {visible_keys(p_, s_, depth, depth), path, s_.prefix() + depth,
                   alibi_slope(p_, s_, job.place(r).head)};
    }
  }

  void locate(const AttentionWalk& walk) {
    std::swap(current_, next_);
    next_->position = walk.tile * kKeyTile;
    locate_keys(*next_, within_tile(keys_, next_->position), 0);
  }

  void attend() {
    if (!s_.tree || current_->position + kKeyTile <= s_.prefix()) return attend_rows({0, rows_}, 0);
    // Past the prefix, each node of a tree has keys of its own.
    for (int first = 0, end = 0; first < rows_; first = end) {
      while (end < rows_ && views_[end].path == views_[first].path) ++end;
      attend_rows({first, end}, views_[first].path);
    }
  }

 private:
  struct View {
    KeyRange keys;
    uint64_t path;  // 0 outside trees
    int position;
    float slope;  // in base 2
  };

  struct Tile {
    TileRows k, v;
    TileScales score_scales, value_scales;
    int position = 0;  // of key 0
  };

  void attend_rows(Span rows, uint64_t path) {
    Tile& tile = *current_;
    const Span keys = block_.set_views(rows, [&](int r) { return within_tile(views_[r].keys, tile.position); });
    if (keys.size() <= 0) return;
    if (path != 0) locate_keys(tile, keys, path);
    block_.score_keys(rows, {p_.cache.dtype, tile.k.rows, keys, tile.v.rows}, {0, p_.cache.k.width});
    block_.update_softmax(rows, [&](int r, int key, const Vec& dots) __attribute__((always_inline)) {
      const Vec scores = dots * load(tile.score_scales.of_key + key);
      return p_.score_cap == 0 && !p_.alibi_slopes ? scores : capped_and_biased(scores, views_[r], tile.position + key);
    });
    block_.accumulate_values(rows, {p_.cache.dtype, tile.v.rows, keys, next_->k.rows}, {0, p_.cache.v.width},
                             p_.cache.v.token_scales ? &tile.value_scales : nullptr);
  }

  SAMEBITS_INLINE Vec capped_and_biased(Vec scores, const View& view, int position) const {
    if (p_.score_cap != 0) scores = tanh(scores) * splat(p_.score_cap);
    if (!p_.alibi_slopes) return scores;
    return fma(splat(view.slope), lane_numbers() + splat(static_cast<float>(position - view.position)), scores);
  }

  // The slot of the key at `position`. Past the prefix, a tree node sees its ancestor at that depth.
  int slot_of(int position, uint64_t path) const {
    if (path == 0 || position < s_.prefix()) return s_.start + position;
    for (int depth = position - s_.prefix(); depth > 0; --depth) path &= path - 1;
    return s_.start + s_.prefix() + __builtin_ctzll(path);
  }

  // A run of keys in one page at a time.
  void locate_keys(Tile& tile, Span keys, uint64_t path) const {
    const CacheSide &k = p_.cache.k, &v = p_.cache.v;
    const int bytes = element_bytes(p_.cache.dtype);
    std::fill_n(tile.score_scales.of_key, kKeyTile, p_.score_scale * k.head_scale(kv_head_));
    for (int key = keys.begin, run; key < keys.end; key += run) {
      const Place place = p_.cache.place_of(s_.index, slot_of(tile.position + key, path));
      if (place.page < 0) {
        tile.k.rows[key] = tile.v.rows[key] = kZeroRow;
        tile.value_scales.of_key[key] = run = 1;
        continue;
      }
      run = path != 0 ? 1 : lesser(keys.end - key, p_.cache.page_size - place.offset);
      const auto point = [&](TileRows& rows, const HeadRows& side) {
        const int64_t first = side.offset(place.page, kv_head_, place.offset);
        rows.point(key, run, static_cast<const char*>(side.data) + first * bytes, side.row_stride * bytes);
      };
      point(tile.k, k.rows);
      point(tile.v, v.rows);
      if (k.token_scales) {
        tile.score_scales.gather(key, run, k.scale_address(place, kv_head_), k.scales.row_stride, p_.score_scale);
      }
      if (v.token_scales) tile.value_scales.gather(key, run, v.scale_address(place, kv_head_), v.scales.row_stride, 1);
    }
  }

  const AttentionParams& p_;
  const Sequence s_;
  const KeyRange keys_;
  const int rows_, kv_head_;
  RowBlock& block_;
  View views_[kCpuRowTile];
  Tile tiles_[2], *current_ = tiles_, *next_ = tiles_ + 1;
};

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const AttentionParams& p) {
  run_units(backend.context, p, p.cache.k.width + p.cache.v.width,
            [&](int unit, int kv_head) { return AttentionJob{{p, read_unit(p, unit, kCpuRowTile), kv_head}}; });
}

template void launch(Backend<kIsa>, const AttentionParams&);

}  // namespace samebits::cpu
