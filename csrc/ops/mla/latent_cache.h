// Every format of MLA's cache as one view: content, rotary columns and scales, each wherever it lies.
#pragma once

#include <cstring>

#include "ops/cache/params.h"

namespace samebits {

inline constexpr int kRotaryColumns = 64, kMaxContentColumns = 512;
inline constexpr int kMaxLatentColumns = kMaxContentColumns + kRotaryColumns;
inline constexpr int kPackedTokenBytes = 656, kPackedScaleColumns = 128;

// Strides count bytes, and nothing is known to be aligned.
struct LatentPart {
  char* data = nullptr;
  int64_t page_stride = 0, row_stride = 0;
  DType dtype = DType::kOther;

  SAMEBITS_INLINE explicit operator bool() const { return data != nullptr; }
  SAMEBITS_INLINE bool is_float8() const { return dtype == DType::kFloat8E4M3; }
  SAMEBITS_INLINE int element_bytes() const { return is_float8() ? 1 : dtype == DType::kFloat32 ? 4 : 2; }
  SAMEBITS_INLINE char* row(Place place) const { return data + place.page * page_stride + place.offset * row_stride; }
};

enum class LatentScales { kShared, kPerToken, kPerGroup };

struct LatentView {
  LatentPart content, rotary;
  LatentPart scales;  // float32, of whichever columns are float8; null means 1
  LatentScales scaling = LatentScales::kShared;
  Divisor page_size{};
  int slots = 0;         // pages times their size, for a sparse call
  bool aligned = false;  // rows of content and of rotary columns start on multiples of 16 bytes

  SAMEBITS_INLINE char* scale_address(Place place, int column) const {
    return scales.row(place) + (scaling == LatentScales::kPerGroup ? column / kPackedScaleColumns * 4 : 0);
  }
  // What a stored value of `part` at this column is multiplied by.
  SAMEBITS_INLINE float scale_of(const LatentPart& part, Place place, int column) const {
    float scale = 1;
    if (scales && part.is_float8()) memcpy(&scale, scale_address(place, column), sizeof scale);
    return scale;
  }
};

struct MlaWriteParams {
  KvWriteParams rows;  // `k` is the content and `v` the rotary columns; `cache` gives only their places
  LatentView cache;
  int content_columns, rotary_columns;

  // Columns that share a scale are quantised together. The rotary ones follow the content.
  SAMEBITS_INLINE int group_columns() const {
    if (cache.scaling == LatentScales::kPerGroup) return kPackedScaleColumns;
    return content_columns + (cache.rotary.is_float8() ? rotary_columns : 0);
  }
};

SAMEBITS_DECLARE_LAUNCHERS(MlaWriteParams)

}  // namespace samebits
