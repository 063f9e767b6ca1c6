// mla_write. Tokens are written in order, so of two rows sent to one slot the later one stays.
#include <cmath>

#include "cpu/simd/vec.h"
#include "params/latent_cache.h"

namespace samebits::cpu {
namespace {

template <class T>
void store_value(const LatentPart& part, Place place, int column, T value, float scale) {
  const auto store_as = [&](auto stored) {
    std::memcpy(part.row(place) + column * sizeof stored, &stored, sizeof stored);
  };
  if (part.is_float8()) return store_as(narrow<Float8>(widen(value) / scale));
  with_element(part.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    std::is_same_v<Stored, T> ? store_as(value) : store_as(narrow<Stored>(widen(value)));
  });
}

template <class T>
void write_token(const MlaWriteParams& p, Place place, const T* content, const T* rotary) {
  const LatentView& cache = p.cache;
  const int width = p.content_columns, columns = width + p.rotary_columns;
  const auto value = [&](int column) { return column < width ? content[column] : rotary[column - width]; };
  for (int first = 0; first < columns; first += p.group_columns()) {
    const int end = lesser(first + p.group_columns(), columns);
    if (cache.scaling != LatentScales::kShared && first < width) {
      float largest = 0;
      for (int column = first; column < end; ++column) {
        const float magnitude = std::fabs(widen(value(column)));
        if (magnitude < INFINITY) largest = greater(largest, magnitude);
      }
      const float own = token_scale_for(largest);
      std::memcpy(cache.scale_address(place, first), &own, sizeof own);
    }
    const float scale = cache.scale_of(first < width ? cache.content : cache.rotary, place, first);
    for (int column = first; column < end; ++column) {
      store_value(column < width ? cache.content : cache.rotary, place, column % width, value(column), scale);
    }
  }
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
