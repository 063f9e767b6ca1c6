// attention. A task owns one unit of one KV head, and either all of its lanes or one. Rows touch only the keys that
// they see, so nothing in a masked or dead slot can reach them. params/attention.h has the order of sums.
#include "cpu/kernels/attention_tile.h"
#include "cpu/parallel.h"
#include "params/attention_geometry.h"

namespace samebits::cpu {
namespace {

// What a page outside the pool reads as.
alignas(64) constexpr float kZeroRow[kMaxHeadDim] = {};

template <class T>
void finish_row(const AttentionParams& p, const SoftmaxRow& state, const Unit& unit, int kv_head, int index) {
  const int folded = unit.first + index, batch = unit.sequence.batch;
  const int head = kv_head * p.group + folded % p.group, row = unit.sequence.first_row + folded / p.group;
  float sink = -INFINITY;
  if (p.sinks) sink = p.float_sinks ? *p.sinks.row<float>(0, head, 0) : widen(*p.sinks.row<T>(0, head, 0));
  const float lse = state.finish(p.out.row<T>(batch, head, row), p.cache.head_dim, sink, p.cache.v.head_scale(kv_head));
  if (p.lse) *p.lse.row<float>(batch, head, row) = narrow<float>(lse);
}

template <class T, class Stored>
class UnitTask {
 public:
  UnitTask(const AttentionParams& p, const Unit& unit, int kv_head)
      : p_(p), s_(unit.sequence), count_(unit.count), kv_head_(kv_head) {
    int shallowest = kMaxPositions, deepest = 0;
    for (int r = 0; r < count_; ++r) {
      const int query = (unit.first + r) / p.group, head = kv_head * p.group + (unit.first + r) % p.group;
      paths_[r] = s_.tree ? path_mask(query, [&](int node) { return p.parents.at(s_.batch, s_.first_row + node); }) : 0;
      const int depth = s_.tree ? __builtin_popcountll(paths_[r]) - 1 : query;
      shallowest = lesser(shallowest, depth);
      deepest = greater(deepest, depth);
      widen_row(rows_[r].q, p.q.row<T>(s_.batch, head, s_.first_row + query), p.cache.head_dim);
      rows_[r].position = s_.prefix() + depth;
      rows_[r].slope = alibi_slope(p, s_, head);
    }
    tiles_ = LaneTiles::of(visible_keys(p, s_, shallowest, deepest), p.launch.lanes);
  }

  bool has_keys(int lane) const { return tiles_.first_of(lane) < tiles_.end; }

  void run_lane(int lane) {
    for (int r = 0; r < count_; ++r) rows_[r].chain.clear(p_.cache.head_dim);
    for (int tile = tiles_.first_of(lane); tile < tiles_.end; tile += tiles_.lanes) {
      run_tile(tile * kKeyTile);
    }
  }

  const SoftmaxRow& chain(int row) const { return rows_[row].chain; }

 private:
  // Rows with equal views of a tile can share its loads.
  struct View {
    int begin, end;
    uint64_t path;  // 0 unless the tile holds tree nodes

    bool operator==(const View& other) const { return begin == other.begin && end == other.end && path == other.path; }
  };

  View view_of(int row, int position) const {
    const int depth = rows_[row].position - s_.prefix();
    const KeyRange keys = visible_keys(p_, s_, depth, depth);
    return {greater(keys.begin - position, 0), lesser(keys.end - position, kKeyTile),
            position + kKeyTile > s_.prefix() ? paths_[row] : 0};
  }

  void run_tile(int position) {
    tile_.position = position;
    View located{0, 0, 0};
    for (int row = 0, count; row < count_; row += count) {
      const View view = view_of(row, position);
      for (count = 1; count < kRowsAtOnce && row + count < count_ && view_of(row + count, position) == view;) ++count;
      if (view.end <= view.begin) continue;
      if (!(view == located)) locate_keys(located = view);
      attend_tile(p_, tile_, rows_ + row, count);
    }
  }

  // The slot of the key at `position`. Past the prefix, a tree node sees its ancestor at that depth.
  int slot_of(int position, uint64_t path) const {
    if (path == 0 || position < s_.prefix()) return s_.start + position;
    for (int depth = position - s_.prefix(); depth > 0; --depth) path &= path - 1;
    return s_.start + s_.prefix() + __builtin_ctzll(path);
  }

  void locate_keys(const View& view) {
    const CacheSide &k = p_.cache.k, &v = p_.cache.v;
    const float head_scale = k.head_scale(kv_head_);
    tile_.begin = view.begin;
    tile_.end = view.end;
    for (float& scale : tile_.value_scale) scale = 1;
    for (int key = view.begin; key < view.end; ++key) {
      const Place place = p_.cache.place_of(s_.index, slot_of(tile_.position + key, view.path));
      const bool stored = place.page >= 0;
      const auto row = [&](const CacheSide& side) {
        return stored ? side.rows.row<const Stored>(place.page, kv_head_, place.offset)
                      : reinterpret_cast<const Stored*>(kZeroRow);
      };
      tile_.k[key] = row(k);
      tile_.v[key] = row(v);
      tile_.score_scale[key] =
          p_.score_scale * (stored && k.token_scales ? *k.scale_address(place, kv_head_) : head_scale);
      if (stored && v.token_scales) tile_.value_scale[key] = *v.scale_address(place, kv_head_);
    }
  }

  const AttentionParams& p_;
  const Sequence s_;
  const int count_, kv_head_;
  LaneTiles tiles_;
  QueryRow rows_[kCpuRowTile];
  uint64_t paths_[kCpuRowTile];
  KeyTile<Stored> tile_{};
};

template <class T, class Stored>
void run_whole_unit(const AttentionParams& p, const Unit& unit, int kv_head) {
  const int head_dim = p.cache.head_dim;
  UnitTask<T, Stored> task(p, unit, kv_head);
  SoftmaxRow totals[kCpuRowTile];
  for (int r = 0; r < unit.count; ++r) totals[r].clear(head_dim);
  for (int lane = 0; lane < p.launch.lanes; ++lane) {
    if (!task.has_keys(lane)) continue;
    task.run_lane(lane);
    for (int r = 0; r < unit.count; ++r)
      totals[r].fold(task.chain(r).values, task.chain(r).max, task.chain(r).sum, head_dim);
  }
  for (int r = 0; r < unit.count; ++r) finish_row<T>(p, totals[r], unit, kv_head, r);
}

template <class T, class Stored>
void run_one_lane(const AttentionParams& p, const Unit& unit, int slot, int kv_head, int lane) {
  const PartialPool& pool = p.launch.pool;
  UnitTask<T, Stored> task(p, unit, kv_head);
  task.run_lane(lane);
  for (int r = 0; r < unit.count; ++r) {
    float* partial = pool.partial(slot, kv_head, lane, r);
    std::memcpy(partial, task.chain(r).values, p.cache.head_dim * sizeof(float));
    partial[pool.columns] = task.chain(r).max;
    partial[pool.columns + 1] = task.chain(r).sum;
  }
}

template <class T>
void fold_lanes(const AttentionParams& p, const Unit& unit, int slot, int kv_head) {
  const PartialPool& pool = p.launch.pool;
  for (int r = 0; r < unit.count; ++r) {
    SoftmaxRow total;
    total.clear(p.cache.head_dim);
    for (int lane = 0; lane < pool.lanes; ++lane) {
      const float* partial = pool.partial(slot, kv_head, lane, r);
      total.fold(partial, partial[pool.columns], partial[pool.columns + 1], p.cache.head_dim);
    }
    finish_row<T>(p, total, unit, kv_head, r);
  }
}

template <class T>
void clear_unowned_rows(const AttentionParams& p) {
  const UnownedRows unowned(p);
  SoftmaxRow empty;
  empty.clear(p.cache.head_dim);
  for (int i = 0; i < unowned.count; ++i) {
    Unit unit{};
    unit.sequence.first_row = unowned.row(i);
    for (int head = 0; head < p.cache.heads * p.group; ++head)
      finish_row<T>(p, empty, unit, head / p.group, head % p.group);
  }
}

template <class T, class Stored>
void attention(const Context& context, const AttentionParams& p) {
  if (p.row_offsets) clear_unowned_rows<T>(p);
  const int heads = p.cache.heads, units = p.launch.units, lanes = p.launch.lanes;
  // Threads take runs of tasks, so heads and lanes vary slowest: a run then holds long and short units alike.
  const auto for_each = [&](int parts, double work, auto body) {
    parallel_for(context, int64_t{units} * heads * parts, work, [&](int64_t task) {
      const int index = static_cast<int>(task % units), kv_head = static_cast<int>(task / units / parts);
      const Unit unit = read_unit(p, index, kCpuRowTile);
      if (unit.count > 0) body(unit, index, kv_head, static_cast<int>(task / units % parts));
    });
  };
  const double work_per_key = 2.0 * lesser(p.rows * p.group, kCpuRowTile) * p.cache.head_dim;
  if (p.launch.schedule == AttentionSchedule::kWhole) {
    for_each(1, work_per_key * p.cache.capacity,
             [&](const Unit& unit, int, int kv_head, int) { run_whole_unit<T, Stored>(p, unit, kv_head); });
    return;
  }
  for_each(lanes, work_per_key * p.cache.capacity / lanes, [&](const Unit& unit, int slot, int kv_head, int lane) {
    run_one_lane<T, Stored>(p, unit, slot, kv_head, lane);
  });
  for_each(1, work_per_key * lanes,
           [&](const Unit& unit, int slot, int kv_head, int) { fold_lanes<T>(p, unit, slot, kv_head); });
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const AttentionParams& p) {
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    p.cache.dtype == DType::kFloat8E4M3 ? attention<T, Float8>(backend.context, p)
                                        : attention<T, T>(backend.context, p);
  });
}

template void launch(Backend<kIsa>, const AttentionParams&);

}  // namespace samebits::cpu
