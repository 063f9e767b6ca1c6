// The ops that write the cache. A thread owns whole heads, so of two rows sent to one slot the later one stays.
#include "ops/cache/params.h"

#include "core/cpu/parallel.h"
#include "ops/cache/cpu/quantize.h"
#include "ops/cache/rope_kv_write.h"
#include "ops/rows/cpu/row_steps.h"

namespace samebits::cpu {
namespace {

template <class T>
void write_row(const CacheView& cache, const CacheSide& side, Place place, int head, const T* source) {
  float scale = side.head_scale(head);
  if (side.token_scales) {
    scale = *side.scale_address(place, head) = token_scale_for(largest_finite_magnitude(source, side.width));
  }
  const int64_t offset = side.rows.offset(place.page, head, place.offset) * element_bytes(cache.dtype);
  convert_row(static_cast<char*>(side.rows.data) + offset, cache.dtype, source, side.width, scale);
}

template <class T>
void write_head(const KvWriteParams& p, int head) {
  for (int batch = 0; batch < p.batch; ++batch) {
    for (int row = 0; row < p.rows; ++row) {
      const Place place = p.destination(batch, row);
      if (place.page < 0) continue;
      write_row(p.cache, p.cache.k, place, head, p.k.row<T>(batch, head, row));
      write_row(p.cache, p.cache.v, place, head, p.v.row<T>(batch, head, row));
    }
  }
}

// rope_kv_write's norm and turn for `heads` heads of one token. `x` and `out` are views of those heads alone.
template <class T>
void normalize_and_turn(const RopeKvWriteParams& p, const HeadRows& out, const HeadRows& x, const void* weight,
                        int64_t heads, int batch, int row) {
  RopeParams rope = p.rope;
  rope.out = out, rope.x = weight ? out : x, rope.heads = heads;
  for (int64_t head = 0; weight && head < heads; ++head) {
    const Rows from{x.row<T>(batch, head, row)}, to{out.row<T>(batch, head, row)};
    rmsnorm_row<T>({rope.dtype, to, from, {}, weight, 1, rope.head_dim, p.eps, p.weight_offset}, 0);
  }
  rope_token<T>(rope, batch, row);
}

constexpr int kHeadsAtOnce = 8;  // they share a token's angles

template <class T>
void turn_and_write_heads(const RopeKvWriteParams& p, Span heads) {
  const KvWriteParams& write = p.write;
  T keys[kHeadsAtOnce][RopeKvWriteParams::kMaxHeadDim];
  const HeadRows scratch{keys, 0, RopeKvWriteParams::kMaxHeadDim, 0};
  for (int token = 0; token < write.batch * write.rows; ++token) {
    const int batch = token / write.rows, row = token % write.rows;
    const Place place = write.destination(batch, row);
    for (int first = heads.begin; first < heads.end && place.page >= 0; first += kHeadsAtOnce) {
      const int count = lesser(heads.end - first, kHeadsAtOnce);
      HeadRows source = write.k;
      source.data = write.k.row<T>(0, first, 0);
      normalize_and_turn<T>(p, scratch, source, p.k_weight, count, batch, row);
      for (int i = 0; i < count; ++i) {
        write_row(write.cache, write.cache.k, place, first + i, keys[i]);
        write_row(write.cache, write.cache.v, place, first + i, write.v.row<T>(batch, first + i, row));
      }
    }
  }
}

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const KvWriteParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.cache.heads, kElementWork * p.batch * p.rows * p.cache.k.width,
                 [&](int64_t head) { write_head<decltype(element)>(p, static_cast<int>(head)); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const RopeKvWriteParams& p) {
  const int tokens = p.write.batch * p.write.rows, rows = p.write.rows;
  const double head_work = kElementWork * p.rope.head_dim;
  with_element(p.rope.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(backend.context, tokens, head_work * p.rope.heads, [&](int64_t token) {
      normalize_and_turn<T>(p, p.rope.out, p.rope.x, p.q_weight, p.rope.heads, token / rows, token % rows);
    });
    if (p.write.cache.heads == 0) return;
    parallel_ranges(backend.context, p.write.cache.heads, 1, 2 * head_work * tokens,
                    [&](Span heads) { turn_and_write_heads<T>(p, heads); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const KvAcceptParams& p) {
  parallel_for(backend.context, p.cache.heads, kElementWork * p.batch * p.path_length * p.cache.k.width,
               [&](int64_t head) {
                 for (int sequence = 0; sequence < p.batch; ++sequence) {
                   p.move_path(p.cache.k, sequence, static_cast<int>(head), 0, 1);
                   p.move_path(p.cache.v, sequence, static_cast<int>(head), 0, 1);
                 }
               });
}

template void launch(Backend<kIsa>, const KvWriteParams&);
template void launch(Backend<kIsa>, const RopeKvWriteParams&);
template void launch(Backend<kIsa>, const KvAcceptParams&);

}  // namespace samebits::cpu
