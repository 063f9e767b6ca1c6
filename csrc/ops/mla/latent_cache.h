// Every format of MLA's cache as one view: content, rotary columns and scales, each wherever it lies.
#pragma once

#include <cstring>

#include "ops/cache/params.h"

namespace samebits {

inline constexpr int kRotaryColumns = 64, kMaxContentColumns = 512;
inline constexpr int kMaxLatentColumns = kMaxContentColumns + kRotaryColumns;
// DeepSeek-V3.2's token: float8 content, a float32 scale for each group of its columns, and bfloat16 rotary columns.
inline constexpr int kPackedTokenBytes = 656, kPackedScaleColumns = 128;
// DeepSeek-V4's page: each token's float8 content and bfloat16 rotary columns, and then each token's e8m0 scales.
inline constexpr int kV4ContentColumns = 448, kV4ScaleColumns = 64;
inline constexpr int kV4RowBytes = kV4ContentColumns + 2 * kRotaryColumns, kV4ScaleBytes = 8;
inline constexpr int kV4TokenBytes = kV4RowBytes + kV4ScaleBytes;

// An e8m0 byte is 2^(byte - 127), or NaN if it is 255.
SAMEBITS_INLINE float scale_of_exponent(uint8_t byte) {
  const uint32_t bits = uint32_t{byte} << 23 | (byte == 0 || byte == 255 ? 1u << 22 : 0);
  float scale;
  memcpy(&scale, &bits, sizeof scale);
  return scale;
}

// The e8m0 byte of the least power of two that is at least 1e-4 and brings `largest` into the float8 range.
SAMEBITS_INLINE uint8_t exponent_for(float largest) {
  const float least = greater(largest / kFloat8Max, 1e-4f);
  uint32_t bits;
  memcpy(&bits, &least, sizeof bits);
  return static_cast<uint8_t>((bits + 0x7fffff) >> 23);
}

// Strides count bytes, and nothing is known to be aligned.
struct LatentPart {
  char* data = nullptr;
  int64_t page_stride = 0, row_stride = 0;
  DType dtype = DType::kOther;

  SAMEBITS_INLINE explicit operator bool() const { return data != nullptr; }
  SAMEBITS_INLINE bool is_float8() const { return dtype == DType::kFloat8E4M3; }
  SAMEBITS_INLINE int element_bytes() const { return is_float8() ? 1 : dtype == DType::kFloat32 ? 4 : 2; }
  SAMEBITS_INLINE char* row(Place place) const {
    return data + static_cast<uint32_t>(place.page) * page_stride + static_cast<uint32_t>(place.offset) * row_stride;
  }
};

enum class LatentScales { kShared, kPerToken, kPerGroup };

struct LatentView {
  LatentPart content, rotary;
  LatentPart scales;  // of whichever columns are float8; null means 1
  LatentScales scaling = LatentScales::kShared;
  int content_columns = 0;       // the rotary ones follow. In DeepSeek-V4's format the value has both.
  int group_columns = 0;         // that share a scale, under kPerGroup
  bool exponent_scales = false;  // a scale is one e8m0 byte, not a float32
  Divisor page_size{};
  int slots = 0;         // pages times their size, for a sparse call
  bool aligned = false;  // rows of content and of rotary columns start on multiples of 16 bytes

  SAMEBITS_INLINE char* scale_address(Place place, int column) const {
    if (scaling != LatentScales::kPerGroup) return scales.row(place);
    return scales.row(place) + (exponent_scales ? column / kV4ScaleColumns : column / kPackedScaleColumns * 4);
  }
  // What a stored value of `part` at this column is multiplied by.
  SAMEBITS_INLINE float scale_of(const LatentPart& part, Place place, int column) const {
    if (!scales || !part.is_float8()) return 1;
    if (exponent_scales) return scale_of_exponent(static_cast<uint8_t>(*scale_address(place, column)));
    float scale;
    memcpy(&scale, scale_address(place, column), sizeof scale);
    return scale;
  }
  // The scale of columns whose largest finite magnitude is `largest`.
  SAMEBITS_INLINE float scale_for(float largest) const {
    return exponent_scales ? scale_of_exponent(exponent_for(largest)) : token_scale_for(largest);
  }
  // Stores that scale, for the columns from `column` on.
  SAMEBITS_INLINE void store_scale_for(float largest, Place place, int column) const {
    char* address = scale_address(place, column);
    if (exponent_scales) {
      *address = static_cast<char>(exponent_for(largest));
    } else {
      const float scale = token_scale_for(largest);
      memcpy(address, &scale, sizeof scale);
    }
  }
};

struct MlaWriteParams {
  KvWriteParams rows;  // `k` is the content and `v` the rotary columns; `cache` gives only their places
  LatentView cache;
  int rotary_columns;

  // Columns that share a scale are quantised together. The rotary ones follow the content.
  SAMEBITS_INLINE int group_columns() const {
    if (cache.scaling == LatentScales::kPerGroup) return cache.group_columns;
    return cache.content_columns + (cache.rotary.is_float8() ? rotary_columns : 0);
  }
};

SAMEBITS_DECLARE_LAUNCHERS(MlaWriteParams)

}  // namespace samebits
