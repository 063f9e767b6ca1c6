// mla_attention. A task owns one unit, and either all of its chains or one. Rows touch only the keys that they see, so
// nothing in a masked or dead slot can reach them. params/mla.h has the order of sums.
#include "cpu/kernels/softmax.h"
#include "cpu/parallel.h"
#include "params/mla_geometry.h"

namespace samebits::cpu {
namespace {

template <class Body>
void with_stored(DType dtype, Body body) {
  dtype == DType::kFloat8E4M3 ? body(Float8{}) : with_element(dtype, body);
}

void widen_part(float* target, const LatentView& cache, const LatentPart& part, Place place, int columns) {
  with_stored(part.dtype, [&](auto stored) {
    for (int i = 0; i < columns; i += kVec) {
      decltype(stored) values[kVec];
      std::memcpy(values, part.row(place) + i * sizeof stored, sizeof values);
      spill(target + i, load(values) * splat(cache.scale_of(part, place, i)));
    }
  });
}

class ChainTask {
 public:
  ChainTask(const MlaParams& p, const MlaUnit& unit) : p_(p), unit_(unit) {
    const Sequence& s = unit.sequence;
    for (int r = 0; r < unit.count; ++r) {
      const int folded = unit.first + r, query = folded / p.rows.group;
      with_stored(p.q_dtype, [&](auto stored) {
        widen_row(q_[r], p.rows.q.row<decltype(stored)>(s.batch, folded % p.rows.group, s.first_row + query),
                  p.key_dim);
      });
      scales_[r] = row_score_scale(p, s, folded);
      seen_[r] = visible_keys(p.rows, s, query, query);
    }
  }

  void run(int chain, SoftmaxRow* rows) {
    for (int r = 0; r < unit_.count; ++r) rows[r].clear(p_.value_dim());
    for (ChainWalk walk(p_, unit_, chain); !walk.done(); walk.advance(p_, unit_)) {
      const LatentView& cache = p_.sources[walk.source].cache;
      bool found[kKeyTile];
      for (int key = 0; key < kKeyTile; ++key) {
        const Place place = find_key(p_, unit_, walk.source, walk.tile * kKeyTile + key);
        found[key] = place.page >= 0;
        std::memset(keys_[key], 0, sizeof keys_[key]);
        if (!found[key]) continue;
        widen_part(keys_[key], cache, cache.content, place, p_.value_dim());
        widen_part(keys_[key] + p_.value_dim(), cache, cache.rotary, place, p_.key_dim - p_.value_dim());
      }
      for (int r = 0; r < unit_.count; ++r) {
        attend(rows[r], r,
               [&](int key) { return p_.sparse ? found[key] : seen_[r].holds(walk.tile * kKeyTile + key); });
      }
    }
  }

 private:
  template <class Sees>
  void attend(SoftmaxRow& row, int r, Sees sees) const {
    alignas(64) float scores[kKeyTile];
    float top = row.max;
    for (int key = 0; key < kKeyTile; ++key) {
      scores[key] = -INFINITY;
      if (!sees(key)) continue;
      Vec dot = splat(0);
      for (int i = 0; i < p_.key_dim; i += kVec) dot = fma(load(keys_[key] + i), load(q_[r] + i), dot);
      scores[key] = sum(dot) * scales_[r];
      top = greater(top, scores[key]);
    }
    const float rescale = softmax_weight(row.max, top);
    Vec total = splat(0);
    for (int i = 0; i < kKeyTile; i += kVec) {
      spill(scores + i, softmax_weights(load(scores + i), top));
      total = total + load(scores + i);
    }
    row.max = top;
    row.sum = row.sum * rescale + sum(total);
    for (int i = 0; i < p_.value_dim(); i += kVec) {
      Vec values = splat(0);
      for (int key = 0; key < kKeyTile; ++key) {
        if (sees(key)) values = fma(load(keys_[key] + i), splat(scores[key]), values);
      }
      spill(row.values + i, fma(load(row.values + i), splat(rescale), values));
    }
  }

  const MlaParams& p_;
  const MlaUnit& unit_;
  alignas(64) float q_[kCpuRowTile][kMaxLatentColumns], keys_[kKeyTile][kMaxLatentColumns];
  float scales_[kCpuRowTile];
  KeyRange seen_[kCpuRowTile];
};

void finish_row(const AttentionParams& p, const SoftmaxRow& state, int batch, int head, int row) {
  with_element(p.dtype, [&](auto element) {
    using T = decltype(element);
    float sink = -INFINITY;
    if (p.sinks) sink = p.float_sinks ? *p.sinks.row<float>(0, head, 0) : widen(*p.sinks.row<T>(0, head, 0));
    const float lse = state.finish(p.out.row<T>(batch, head, row), p.cache.head_dim, sink, 1);
    if (p.lse) *p.lse.row<float>(batch, head, row) = narrow<float>(lse);
  });
}

void store_partials(const MlaParams& p, const MlaUnit& unit, int slot, int chain) {
  const PartialPool& pool = p.rows.launch.pool;
  SoftmaxRow rows[kCpuRowTile];
  ChainTask(p, unit).run(chain, rows);
  for (int r = 0; r < unit.count; ++r) {
    float* partial = pool.partial(slot, 0, chain, r);
    std::memcpy(partial, rows[r].values, pool.columns * sizeof(float));
    partial[pool.columns] = rows[r].max;
    partial[pool.columns + 1] = rows[r].sum;
  }
}

void fold_chains(const MlaParams& p, const MlaUnit& unit, int slot) {
  const PartialPool& pool = p.rows.launch.pool;
  SoftmaxRow rows[kCpuRowTile], totals[kCpuRowTile];
  ChainTask task(p, unit);
  for (int r = 0; r < unit.count; ++r) totals[r].clear(p.value_dim());
  for (int chain = 0; chain < unit.chains; ++chain) {
    if (pool.slots == 0) task.run(chain, rows);
    for (int r = 0; r < unit.count; ++r) {
      if (pool.slots == 0) {
        totals[r].fold(rows[r].values, rows[r].max, rows[r].sum, p.value_dim());
      } else {
        const float* partial = pool.partial(slot, 0, chain, r);
        totals[r].fold(partial, partial[pool.columns], partial[pool.columns + 1], pool.columns);
      }
    }
  }
  for (int r = 0, folded = unit.first; r < unit.count; ++r, ++folded) {
    finish_row(p.rows, totals[r], unit.sequence.batch, folded % p.rows.group,
               unit.sequence.first_row + folded / p.rows.group);
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const MlaParams& p) {
  if (p.rows.row_offsets) {
    const UnownedRows unowned(p.rows);
    SoftmaxRow empty;
    empty.clear(p.value_dim());
    for (int i = 0; i < unowned.count * p.rows.group; ++i)
      finish_row(p.rows, empty, 0, i % p.rows.group, unowned.row(i / p.rows.group));
  }
  const int units = p.rows.launch.units;
  parallel_for(backend.context, p.rows.launch.pool.slots * p.launch.max_chains, kWorkWorthThreads, [&](int64_t task) {
    const int slot = static_cast<int>(task % units), chain = static_cast<int>(task / units);
    if (const MlaUnit unit = read_mla_unit(p, slot); unit.count > 0 && chain < unit.chains)
      store_partials(p, unit, slot, chain);
  });
  parallel_for(backend.context, units, kWorkWorthThreads, [&](int64_t slot) {
    if (const MlaUnit unit = read_mla_unit(p, static_cast<int>(slot)); unit.count > 0)
      fold_chains(p, unit, static_cast<int>(slot));
  });
}

template void launch(Backend<kIsa>, const MlaParams&);

}  // namespace samebits::cpu
