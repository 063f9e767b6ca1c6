// The ops that write the cache. A thread owns whole heads, so of two rows sent to one slot the later one stays.
#include "params/cache.h"

#include "cpu/kernels/quantize.h"
#include "cpu/parallel.h"

namespace samebits::cpu {
namespace {

template <class T>
void write_row(const CacheView& cache, const CacheSide& side, Place place, int head, const T* source) {
  float scale = side.head_scale(head);
  if (side.token_scales) {
    scale = *side.scale_address(place, head) = token_scale_for(largest_finite_magnitude(source, cache.head_dim));
  }
  const int64_t offset = side.rows.offset(place.page, head, place.offset) * element_bytes(cache.dtype);
  convert_row(static_cast<char*>(side.rows.data) + offset, cache.dtype, source, cache.head_dim, scale);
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

}  // namespace

template <Isa isa>
void launch(Backend<isa> backend, const KvWriteParams& p) {
  with_element(p.dtype, [&](auto element) {
    parallel_for(backend.context, p.cache.heads, kElementWork * p.batch * p.rows * p.cache.head_dim,
                 [&](int64_t head) { write_head<decltype(element)>(p, static_cast<int>(head)); });
  });
}

template <Isa isa>
void launch(Backend<isa> backend, const KvAcceptParams& p) {
  parallel_for(backend.context, p.cache.heads, kElementWork * p.batch * p.path_length * p.cache.head_dim,
               [&](int64_t head) {
                 for (int sequence = 0; sequence < p.batch; ++sequence) {
                   p.move_path(p.cache.k, sequence, static_cast<int>(head), 0, 1);
                   p.move_path(p.cache.v, sequence, static_cast<int>(head), 0, 1);
                 }
               });
}

template void launch(Backend<kIsa>, const KvWriteParams&);
template void launch(Backend<kIsa>, const KvAcceptParams&);

}  // namespace samebits::cpu
