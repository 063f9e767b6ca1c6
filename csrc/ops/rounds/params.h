// The decoder's bookkeeping between two forward passes, kept on the device so that a round needs nothing from the host.
// The backends only deal these steps to threads.
#pragma once

#include "ops/cache/params.h"

namespace samebits {

// Each sequence's prompt and new tokens. A sequence runs while its length is below its limit.
struct Texts {
  int32_t *tokens, *lengths, *limits;  // [batch, capacity], [batch], [batch]
  int batch, capacity;

  SAMEBITS_INLINE int32_t* of(int sequence) const { return tokens + int64_t{sequence} * capacity; }
  SAMEBITS_INLINE int length(int sequence) const { return clamp_to_int(lengths[sequence], 1, capacity); }
  SAMEBITS_INLINE int room(int sequence) const {
    return clamp_to_int(limits[sequence], 0, capacity) - length(sequence);
  }
};

// [batch, width]. A draft ends at its first negative entry.
struct Drafts {
  int32_t* tokens;
  int64_t stride;
  int width;

  SAMEBITS_INLINE int32_t* of(int sequence) const { return tokens + sequence * stride; }
};

// Drafts what followed the latest of the longest earlier occurrences of a text's last few tokens.
struct LookUpParams {
  static constexpr int kLongest = 3;
  Texts texts;
  Drafts drafts;

  // The best of the matches that end before index `first`, `first + step`, ..., as length * kMaxPositions + index.
  SAMEBITS_INLINE int best_match(int sequence, int first, int step) const {
    const int32_t* text = texts.of(sequence);
    const int length = texts.length(sequence);
    int best = 0;
    for (int end = first; end < length; end += step) {
      int matched = 0;
      while (matched < lesser(end, int{kLongest}) && text[end - 1 - matched] == text[length - 1 - matched]) ++matched;
      if (matched > 0) best = greater(best, matched * kMaxPositions + end);
    }
    return best;
  }

  // A match near the end means that the text is repeating, so the draft carries the repetition on.
  SAMEBITS_INLINE void write_draft(int sequence, int match, int first, int step) const {
    const int start = match % kMaxPositions, period = texts.length(sequence) - start;
    for (int i = first; i < drafts.width; i += step)
      drafts.of(sequence)[i] = match ? texts.of(sequence)[start + i % period] : -1;
  }
};

// Lays out each running sequence's last token and draft as ragged rows. The rows left over are padding.
struct PackParams {
  Texts texts;
  Drafts drafts;
  const int64_t* seeds;
  int32_t *tokens, *positions, *slots, *next_positions;  // [rows]
  int64_t* row_seeds;
  int32_t *row_offsets, *seq_lens;
  int rows;

  // Three steps. Each needs all of the one before.
  SAMEBITS_INLINE void measure(int sequence) const {
    const int room = texts.room(sequence);
    int drafted = 0;
    while (drafted < lesser(drafts.width, room - 1) && drafts.of(sequence)[drafted] >= 0) ++drafted;
    seq_lens[sequence] = room > 0 ? texts.length(sequence) + drafted : 0;
  }

  // For 0 to `batch`.
  SAMEBITS_INLINE void place(int sequence) const {
    int offset = 0;
    for (int earlier = 0; earlier < sequence; ++earlier)
      offset += greater(seq_lens[earlier] - texts.length(earlier) + 1, 0);
    row_offsets[sequence] = offset;
  }

  // Padding takes a real token. A row of zeros is slow to divide, and slow to sample from, since all its logits tie.
  SAMEBITS_INLINE void fill(int row) const {
    int token = texts.tokens[0], position = -1, slot = -1;
    int64_t seed = 0;
    if (row < row_offsets[texts.batch]) {
      const int sequence = last_start_at_or_before(texts.batch, row, [&](int i) { return row_offsets[i]; });
      const int depth = row - row_offsets[sequence];
      position = texts.length(sequence) - 1 + depth;
      token = depth == 0 ? texts.of(sequence)[position] : drafts.of(sequence)[depth - 1];
      slot = sequence * texts.capacity + position;
      seed = seeds[sequence];
    }
    tokens[row] = token, positions[row] = position, slots[row] = slot;
    next_positions[row] = position + 1, row_seeds[row] = seed;
  }
};

// Appends a sequence's picks for as long as its draft had guessed them. An end token or a failed pick stops it for
// good.
struct AcceptParams {
  Texts texts;
  int32_t* counts;                // [batch]: the picks taken, with a failed one
  const int32_t *tokens, *picks;  // [rows]
  const int32_t* row_offsets;
  const bool* is_end;  // [vocabulary]
  int rows, vocabulary;

  SAMEBITS_INLINE void accept(int sequence) const {
    const int first = clamp_to_int(row_offsets[sequence], 0, rows);
    const int most = lesser(clamp_to_int(row_offsets[sequence + 1], 0, rows) - first, texts.room(sequence));
    const int length = texts.length(sequence);
    int count = 0;
    while (count < most) {
      const int pick = picks[first + count];
      texts.of(sequence)[length + count++] = pick;
      if (pick < 0 || pick >= vocabulary || is_end[pick]) {
        texts.limits[sequence] = 0;
        break;
      }
      if (count < most && tokens[first + count] != pick) break;
    }
    texts.lengths[sequence] = length + count;
    counts[sequence] = count;
  }
};

SAMEBITS_DECLARE_LAUNCHERS(LookUpParams)
SAMEBITS_DECLARE_LAUNCHERS(PackParams)
SAMEBITS_DECLARE_LAUNCHERS(AcceptParams)

}  // namespace samebits
