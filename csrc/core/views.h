// The plain views that launch structs are made of, shared by host and device code.
#pragma once

#include <cstdint>

#include "samebits/tensor.h"

#if defined(__CUDACC__)
#define SAMEBITS_INLINE __host__ __device__ __forceinline__
#else
#define SAMEBITS_INLINE inline __attribute__((always_inline))
#endif

namespace samebits {

inline constexpr float kLog2e = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <class T>
SAMEBITS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
SAMEBITS_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
SAMEBITS_INLINE constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}
template <class T>
SAMEBITS_INLINE constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}
SAMEBITS_INLINE constexpr int clamp_to_int(int64_t value, int low, int high) {
  return static_cast<int>(lesser<int64_t>(greater<int64_t>(value, low), high));
}

// A positive int that divides numbers from 0 to 2^31 - 1 in three instructions; a GPU's own division takes about 25.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static Divisor of(int64_t value) {
    int shift = 0;
    while (int64_t{1} << shift < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {static_cast<int>(value), value > 0 ? static_cast<uint32_t>((excess << 32) / value + 1) : 0, shift};
  }
  SAMEBITS_INLINE operator int() const { return value; }
};

SAMEBITS_INLINE int operator/(int number, Divisor divisor) {
  const uint32_t n = static_cast<uint32_t>(number);
  return static_cast<int>((static_cast<uint32_t>(uint64_t{n} * divisor.multiplier >> 32) + n) >> divisor.shift);
}
SAMEBITS_INLINE int operator%(int number, Divisor divisor) { return number - number / divisor * divisor.value; }

// Volatile, so that a kernel which peeks at an index before the previous kernel has finished reads it afresh later.
SAMEBITS_INLINE int64_t read_index(const void* data, int64_t offset, bool wide) {
  if (wide) return static_cast<const volatile int64_t*>(data)[offset];
  return static_cast<const volatile int32_t*>(data)[offset];
}

// An index as it was loaded. An int32 is not sign-extended, because even that would wait for the load.
struct IndexWords {
  uint32_t low, high;
};

// An optional int32 or int64 tensor of one or two dimensions. Its values are unchecked: bound them before use.
struct Indices {
  const void* data = nullptr;
  int64_t strides[2] = {};
  bool wide = false;

  SAMEBITS_INLINE explicit operator bool() const { return data != nullptr; }
  SAMEBITS_INLINE int64_t at(int64_t i, int64_t j = 0) const {
    return read_index(data, i * strides[0] + j * strides[1], wide);
  }
  SAMEBITS_INLINE IndexWords words_at(int64_t i, int64_t j) const {
    const int64_t offset = i * strides[0] + j * strides[1];
    const volatile uint32_t* words = static_cast<const volatile uint32_t*>(data) + (wide ? 2 * offset : offset);
    return {words[0], wide ? words[1] : 0};
  }
  // at(i) in two steps, so that other loads can start between them. An absent tensor gives 0.
  SAMEBITS_INLINE IndexWords fetch(int64_t i) const { return data ? words_at(i, 0) : IndexWords{}; }
  SAMEBITS_INLINE int64_t from(IndexWords fetched) const {
    return wide ? static_cast<int64_t>(uint64_t{fetched.high} << 32 | fetched.low) : static_cast<int32_t>(fetched.low);
  }
};

// A tensor whose leading dimensions are numbered as one list of rows.
struct Rows {
  void* data = nullptr;
  int dims = 1;  // after merging neighbours; innermost first
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  SAMEBITS_INLINE int64_t offset(int64_t row) const {
    int64_t offset = 0;
    int dim = 0;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (; dim + 1 < dims; ++dim) {
      offset += row % sizes[dim] * strides[dim];
      row /= sizes[dim];
    }
    return offset + row * strides[dim];
  }
  template <class T>
  SAMEBITS_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + offset(index);
  }
};

// A tensor indexed as [batch or page, head, row], with or without a last axis of stride 1.
struct HeadRows {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  SAMEBITS_INLINE explicit operator bool() const { return data != nullptr; }
  SAMEBITS_INLINE int64_t offset(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
  template <class T>
  SAMEBITS_INLINE T* row(int64_t batch, int64_t head, int64_t row) const {
    return static_cast<T*>(data) + offset(batch, head, row);
  }
};

// The position of each row: given row by row, or counted up from each sequence's first.
struct Positions {
  Indices values;
  bool per_row = false;

  // `sequence` and `row_in_sequence` differ from `batch` and `row` only for ragged rows.
  SAMEBITS_INLINE int64_t at(int64_t batch, int64_t row, int64_t sequence, int64_t row_in_sequence) const {
    if (per_row) return values.at(batch, row);
    return static_cast<int64_t>(static_cast<uint64_t>(values.at(sequence)) + row_in_sequence);  // garbage may wrap
  }
  SAMEBITS_INLINE int64_t at(int64_t batch, int64_t row) const { return at(batch, row, batch, row); }

  // at(batch, row) in two steps, so that other loads can start between them.
  SAMEBITS_INLINE IndexWords fetch(int64_t batch, int64_t row) const {
    return values.words_at(batch, per_row ? row : 0);
  }
  SAMEBITS_INLINE int64_t from(IndexWords fetched, int64_t row) const {
    const uint64_t value = values.from(fetched);
    return static_cast<int64_t>(per_row ? value : value + row);
  }
};

}  // namespace samebits
