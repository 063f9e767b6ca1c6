#pragma once

#include "core/backends.h"
#include "core/views.h"

namespace samebits {

inline constexpr int kMaxTaps = 4, kMaxDeltaKey = 128, kMaxDeltaExtent = 1 << 28;
inline constexpr float kLengthEps = 1e-6f;  // is added to a row's sum of squares

// One sequence's part of a call, with every index bounded.
struct Sequence {
  int batch, first_row, rows;  // where its rows lie
  int position;                // of the first
  int slot;                    // or -1
};

struct SequenceList {
  Indices slots, positions, row_offsets;
  int count, rows, slot_count;  // `rows` is the tensors' own

  SAMEBITS_INLINE int offset(int index) const { return clamp_to_int(row_offsets.at(index), 0, rows); }
  SAMEBITS_INLINE Sequence at(int index) const {
    const IndexWords slot_words = slots.fetch(index), position = positions.fetch(index);
    const IndexWords first_words = row_offsets.fetch(index), end_words = row_offsets.fetch(index + 1);
    const int64_t slot = slots ? slots.from(slot_words) : index;
    const int first = clamp_to_int(row_offsets.from(first_words), 0, rows);
    const int end = row_offsets ? clamp_to_int(row_offsets.from(end_words), first, rows) : rows;
    return {row_offsets ? 0 : index, first, end - first, clamp_to_int(positions.from(position), 0, kMaxDeltaExtent),
            slot >= 0 && slot < slot_count ? static_cast<int>(slot) : -1};
  }
  // Calls body(row) for every `step`-th of the ragged rows that no sequence owns.
  template <class Body>
  SAMEBITS_INLINE void for_unowned(int first, int step, Body body) const {
    for (int row = first, end = offset(0); row < end; row += step) body(row);
    for (int row = offset(count) + first; row < rows; row += step) body(row);
  }
};

struct ConvParams {
  DType dtype;
  HeadRows out, x, history;  // with one head
  const void* weight;
  int64_t weight_stride;
  SequenceList sequences;
  int batch, channels, taps, ring;

  // Tap `tap` of kMaxTaps, of which the first are zeros.
  template <class T>
  SAMEBITS_INLINE T tap_weight(int channel, int tap) const {
    tap -= kMaxTaps - taps;
    return tap >= 0 && channel < channels ? static_cast<const T*>(weight)[channel * weight_stride + tap] : T{};
  }
  // Row `row` of a sequence, which may be negative; or null for zeros.
  template <class T>
  SAMEBITS_INLINE const T* input(const Sequence& s, int row) const {
    if (row >= 0) return x.row<T>(s.batch, 0, s.first_row + row);
    return row > -taps && s.slot >= 0 && s.position + row >= 0 ? remembered<T>(s, row) : nullptr;
  }
  template <class T>
  SAMEBITS_INLINE T* remembered(const Sequence& s, int row) const {
    return history.row<T>(s.slot, 0, (s.position + row) % ring);
  }
};

// The tokens of one sequence's recurrence, by position: from `held` they are replayed, and from `first` they are rows.
struct DeltaTokens {
  int held, first, end, settled;
};

struct DeltaParams {
  DType dtype;
  HeadRows out, q, k, v, g, beta, states, recent;
  const void *a_log, *dt_bias;  // may be null
  SequenceList sequences;
  Indices held, settled;
  int heads, group, key_dim, value_dim, ring;  // `group` value heads share a head of q and k
  bool wide_gates;                             // g and beta are float32
  bool whole;  // heads of 128 keys and a multiple of 64 values, and rows of q, k and states that are whole pieces
  float q_scale;

  SAMEBITS_INLINE DeltaTokens tokens(const Sequence& s, IndexWords held_words, IndexWords settled_words) const {
    const int end = s.position + s.rows, earliest = s.slot < 0 ? s.position : greater(s.position - ring, 0);
    const int from = held ? clamp_to_int(held.from(held_words), earliest, s.position) : s.position;
    return {from, s.position, end, settled ? clamp_to_int(settled.from(settled_words), from, end) : end};
  }
  // A token's normalised key, its value, its decay and its strength.
  SAMEBITS_INLINE float* record(const Sequence& s, int head, int position) const {
    return recent.row<float>(s.slot, head, position % ring);
  }
  SAMEBITS_INLINE bool records(const Sequence& s, const DeltaTokens& t, int position) const {
    return s.slot >= 0 && position >= greater(t.settled, t.end - ring);
  }
};

SAMEBITS_DECLARE_LAUNCHERS(ConvParams)
SAMEBITS_DECLARE_LAUNCHERS(DeltaParams)

}  // namespace samebits
