// mla_write. Tokens are written in order, so of two rows sent to one slot the later one stays.
#include "ops/cache/cpu/quantize.h"
#include "ops/mla/latent_cache.h"

namespace samebits::cpu {
namespace {

template <class T>
void write_token(const MlaWriteParams& p, Place place, const T* content, const T* rotary) {
  const LatentView& cache = p.cache;
  const int width = lesser(p.group_columns(), cache.content_columns);  // the rest of a group is rotary columns
  for (int first = 0; first < cache.content_columns; first += width) {
    if (cache.scaling != LatentScales::kShared) {
      const float largest = greater(largest_finite_magnitude(content + first, width),
                                    largest_finite_magnitude(rotary, p.group_columns() - width));
      cache.store_scale_for(largest, place, first);
    }
    convert_row(cache.content.row(place) + first * cache.content.element_bytes(), cache.content.dtype, content + first,
                width, cache.scale_of(cache.content, place, first));
  }
  if (p.rotary_columns == 0) return;
  convert_row(cache.rotary.row(place), cache.rotary.dtype, rotary, p.rotary_columns,
              cache.scale_of(cache.rotary, place, 0));
}

}  // namespace

template <Isa isa>
void launch(Backend<isa>, const MlaWriteParams& p) {
  with_element(p.rows.dtype, [&](auto element) {
    using T = decltype(element);
    for (int batch = 0; batch < p.rows.batch; ++batch) {
      for (int row = 0; row < p.rows.rows; ++row) {
        const Place place = p.rows.destination(batch, row);
        if (place.page >= 0) write_token(p, place, p.rows.k.row<T>(batch, 0, row), p.rows.v.row<T>(batch, 0, row));
      }
    }
  });
}

template void launch(Backend<kIsa>, const MlaWriteParams&);

}  // namespace samebits::cpu
