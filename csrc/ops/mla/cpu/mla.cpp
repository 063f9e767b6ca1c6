// mla_attention: where a unit's queries and keys are. lanes.h deals the work, and attention_tile.h does it.
//
// Order of sums: chains.h has that of the tiles. A score is the dot product of the content, or of each of its
// groups that has a scale, and then that of the rotary columns, each times its scale. A group's scale multiplies the
// weights of its values.
#include "ops/attention/cpu/lanes.h"
#include "ops/mla/cpu/chains.h"

namespace samebits::cpu {
namespace {

constexpr int kMaxGroups = kMaxContentColumns / kV4ScaleColumns;

// What only MLA reports of a row, after UnitRows::finish().
void write_statistics(const MlaParams& p, RowPlace at, float max, float sum) {
  if (p.max_logits) *p.max_logits.row<float>(at.batch, at.head, at.row) = narrow<float>(max * kLn2);
  if (p.lse_omits_sink && p.rows.lse) {
    *p.rows.lse.row<float>(at.batch, at.head, at.row) = sum == 0 ? -INFINITY : narrow<float>((max + log2(sum)) * kLn2);
  }
}

class MlaReader;

struct MlaJob : UnitRows {
  using Reader = MlaReader;

  const MlaParams& mla;
  MlaUnit geometry;
  UnitChains lanes;

  int tiles() const { return geometry.keys.tiles() + geometry.keys_of(1).tiles(); }
  int chains() const { return lanes.count; }
  ChainWalk walk(int chain) const { return {geometry, lanes, chain}; }
  void finish(int row, const SoftmaxRow& state) const {
    UnitRows::finish(row, state);
    write_statistics(mla, place(row), state.max, state.sum);
  }
};

class MlaReader {
 public:
  MlaReader(const MlaJob& job, RowBlock& block) : p_(job.mla), unit_(job.geometry), block_(block) {
    for (int r = 0; r < unit_.count; ++r) {
      block.load_query(r, p_.q_dtype, p_.rows.q, job.place(r), p_.key_dim);
      row_scales_[r] = row_score_scale(p_, unit_.sequence, unit_.first + r);
      seen_[r] = visible_keys(p_.rows, unit_.sequence, job.query(r), job.query(r));
    }
  }

  void locate(const ChainWalk& walk) {
    std::swap(current_, next_);
    Tile& tile = *next_;
    tile.cache = &p_.sources[walk.source].cache;
    tile.first_key = walk.tile * kKeyTile;
    tile.found = {kKeyTile, 0};
    const Span keys = within_tile(unit_.keys_of(walk.source), tile.first_key);
    for (int key = keys.begin; key < keys.end; ++key) {
      const Place place = find_key(p_, unit_, walk.source, tile.first_key + key);
      locate_key(tile, key, place);
      tile.skipped[key] = p_.sparse && place.page < 0;
      if (place.page >= 0) tile.found = {lesser(tile.found.begin, key), key + 1};
    }
  }

  void attend() {
    const Tile& tile = *current_;
    const Span rows{0, unit_.count};
    const Span keys =
        block_.set_views(rows, [&](int r) { return p_.sparse ? tile.found : within_tile(seen_[r], tile.first_key); });
    if (keys.size() <= 0) return;
    const LatentView& cache = *tile.cache;
    const int width = group_columns(cache), groups = cache.content_columns / width;
    const Panel content{cache.content.dtype, tile.content.rows, keys, next_->content.rows};
    for (int g = 0; g < groups; ++g) block_.score_part(rows, content, {g * width, (g + 1) * width}, 0, tile.scales[g]);
    const Panel rotary{cache.rotary.dtype, tile.rotary.rows, keys, next_->rotary.rows};
    if (has_rotary(cache))
      block_.score_part(rows, rotary, {0, kRotaryColumns}, cache.content_columns, tile.rotary_scales);
    block_.update_softmax(rows, [&](int r, int key, const Vec& dots) __attribute__((always_inline)) {
      return if_less(splat(0), load(tile.skipped + key), splat(-INFINITY), dots * splat(row_scales_[r]));
    });
    for (int g = 0; g < groups; ++g) {
      block_.accumulate_values(rows, content, {g * width, (g + 1) * width}, cache.scales ? tile.scales + g : nullptr);
    }
    if (cache.content_columns < p_.value_dim()) {
      block_.accumulate_values(rows, rotary, {0, kRotaryColumns}, nullptr, cache.content_columns);
    }
  }

 private:
  struct Tile {
    const LatentView* cache = nullptr;
    TileRows content, rotary;
    TileScales scales[kMaxGroups], rotary_scales;
    PanelRow skipped = {};  // 1 for a sparse key that is nowhere: it reads as zeros and weighs nothing
    Span found{};
    int first_key = 0;
  };

  bool has_rotary(const LatentView& cache) const { return p_.key_dim > cache.content_columns; }
  int group_columns(const LatentView& cache) const {
    return cache.scaling == LatentScales::kPerGroup ? cache.group_columns : cache.content_columns;
  }

  void locate_key(Tile& tile, int key, Place place) const {
    const LatentView& cache = *tile.cache;
    const bool stored = place.page >= 0;
    const auto row = [&](const LatentPart& part) -> const void* {
      return stored ? part.row(place) : reinterpret_cast<const char*>(kZeroRow);
    };
    const auto scale = [&](const LatentPart& part, int column) {
      return stored ? cache.scale_of(part, place, column) : 1;
    };
    tile.content.rows[key] = row(cache.content);
    for (int g = 0, column = 0; column < cache.content_columns; ++g, column += group_columns(cache)) {
      tile.scales[g].of_key[key] = scale(cache.content, column);
    }
    if (!has_rotary(cache)) return;
    tile.rotary.rows[key] = row(cache.rotary);
    tile.rotary_scales.of_key[key] = scale(cache.rotary, 0);
  }

  const MlaParams& p_;
  const MlaUnit& unit_;
  RowBlock& block_;
  float row_scales_[kCpuRowTile];
  KeyRange seen_[kCpuRowTile];
  Tile tiles_[2], *current_ = tiles_, *next_ = tiles_ + 1;
};

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const MlaParams& p) {
  run_units(backend.context, p.rows, p.key_dim + p.value_dim(), [&](int index, int) {
    const MlaUnit unit = read_mla_unit(p, index);
    return MlaJob{{p.rows, unit, 0}, p, unit, {p, unit}};
  });
  if (!p.rows.row_offsets) return;
  const UnownedRows unowned(p.rows);
  for (int i = 0; i < unowned.count; ++i) {
    for (int head = 0; head < p.rows.group; ++head) write_statistics(p, {0, head, unowned.row(i)}, -INFINITY, 0);
  }
}

template void launch(Backend<kIsa>, const MlaParams&);

}  // namespace samebits::cpu
