// attention: where a unit's queries, keys and outputs are. lanes.h deals the work, and attention_tile.h does it. Only
// keys that some row of the unit sees are read. params/attention.h has the order of sums.
#include "cpu/kernels/lanes.h"
#include "params/attention_geometry.h"

namespace samebits::cpu {
namespace {

struct DealtTiles : LaneTiles {
  int after(int tile) const { return tile + lanes; }
  int lanes_used() const { return lesser(end, lanes); }
};

template <class T, class Stored>
class AttentionReader;

template <class T, class Stored>
struct AttentionJob {
  using Reader = AttentionReader<T, Stored>;

  const AttentionParams& p;
  Unit unit;
  int kv_head;

  int rows() const { return unit.count; }
  int value_dim() const { return p.cache.head_dim; }
  int query(int row) const { return (unit.first + row) / p.group; }
  int head(int row) const { return kv_head * p.group + (unit.first + row) % p.group; }

  // A tree node may lie at any depth up to its row's number.
  KeyRange keys() const {
    return visible_keys(p, unit.sequence, unit.sequence.tree ? 0 : query(0), query(unit.count - 1));
  }
  DealtTiles tiles() const { return {LaneTiles::of(keys(), p.launch.lanes)}; }

  void finish(int row, const SoftmaxRow& state) const {
    const int b = unit.sequence.batch, h = head(row), n = unit.sequence.first_row + query(row);
    float sink = -INFINITY;
    if (p.sinks) sink = p.float_sinks ? *p.sinks.row<float>(0, h, 0) : widen(*p.sinks.row<T>(0, h, 0));
    state.finish(p.out.row<T>(b, h, n), p.lse ? p.lse.row<float>(b, h, n) : nullptr, value_dim(), sink,
                 p.cache.v.head_scale(kv_head));
  }
};

template <class T, class Stored>
class AttentionReader {
 public:
  AttentionReader(const AttentionJob<T, Stored>& job, RowBlock& block)
      : p_(job.p), s_(job.unit.sequence), keys_(job.keys()), rows_(job.rows()), kv_head_(job.kv_head), block_(block) {
    const auto parent_of = [&](int node) { return p_.parents.at(s_.batch, s_.first_row + node); };
    for (int r = 0; r < rows_; ++r) {
      const int query = job.query(r), head = job.head(r);
      widen_row(block.query(r), p_.q.row<T>(s_.batch, head, s_.first_row + query), p_.cache.head_dim);
      const uint64_t path = s_.tree ? path_mask(query, parent_of) : 0;
      const int depth = s_.tree ? __builtin_popcountll(path) - 1 : query;
      views_[r] = {visible_keys(p_, s_, depth, depth), path, s_.prefix() + depth, alibi_slope(p_, s_, head)};
    }
  }

  void locate(int tile) {
    std::swap(current_, next_);
    next_->position = tile * kKeyTile;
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

  static Span within_tile(KeyRange keys, int position) {
    return {greater(keys.begin - position, 0), lesser(keys.end - position, kKeyTile)};
  }

  void attend_rows(Span rows, uint64_t path) {
    Tile& tile = *current_;
    const Span keys = block_.set_views(rows, [&](int r) { return within_tile(views_[r].keys, tile.position); });
    if (keys.size() <= 0) return;
    if (path != 0) locate_keys(tile, keys, path);
    const Span columns{0, p_.cache.head_dim};
    block_.score_keys<Stored>(rows, {tile.k.rows, keys, tile.v.rows}, columns);
    block_.update_softmax(rows, [&](int r, int key, const Vec& dots) __attribute__((always_inline)) {
      const Vec scores = dots * load(tile.score_scales.of_key + key);
      return p_.score_cap == 0 && !p_.alibi_slopes ? scores : capped_and_biased(scores, views_[r], tile.position + key);
    });
    block_.accumulate_values<Stored>(rows, {tile.v.rows, keys, next_->k.rows}, columns,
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
    std::fill_n(tile.score_scales.of_key, kKeyTile, p_.score_scale * k.head_scale(kv_head_));
    for (int key = keys.begin, run; key < keys.end; key += run) {
      const Place place = p_.cache.place_of(s_.index, slot_of(tile.position + key, path));
      if (place.page < 0) {
        tile.k.rows[key] = tile.v.rows[key] = kZeroRow;
        tile.value_scales.of_key[key] = run = 1;
        continue;
      }
      run = path != 0 ? 1 : lesser(keys.end - key, p_.cache.page_size - place.offset);
      tile.k.point(key, run, k.rows.row<Stored>(place.page, kv_head_, place.offset), k.rows.row_stride);
      tile.v.point(key, run, v.rows.row<Stored>(place.page, kv_head_, place.offset), v.rows.row_stride);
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

template <class Job>
void clear_unowned_rows(const AttentionParams& p) {
  const UnownedRows unowned(p);
  SoftmaxRow empty;
  empty.clear(p.cache.head_dim);
  for (int i = 0; i < unowned.count; ++i) {
    Unit unit{};
    unit.sequence.first_row = unowned.row(i);
    for (int h = 0; h < p.cache.heads * p.group; ++h) Job{p, unit, h / p.group}.finish(h % p.group, empty);
  }
}

template <class Job>
void attention(const Context& context, const AttentionParams& p) {
  if (p.row_offsets) clear_unowned_rows<Job>(p);
  run_units(context, p.launch.pool, p.launch.units, p.cache.heads, p.launch.lanes, 2.0 * p.cache.head_dim,
            [&](int unit, int kv_head) { return Job{p, read_unit(p, unit, kCpuRowTile), kv_head}; });
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const AttentionParams& p) {
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    p.cache.dtype == DType::kFloat8E4M3 ? attention<AttentionJob<T, Float8>>(backend.context, p)
                                        : attention<AttentionJob<T, T>>(backend.context, p);
  });
}

template void launch(Backend<kIsa>, const AttentionParams&);

}  // namespace samebits::cpu
