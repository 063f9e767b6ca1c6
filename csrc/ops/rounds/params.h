// The decoder's bookkeeping around a forward pass. It stays on the device, so that the host can queue a round before it
// knows how many drafts the last one accepted. The backends only deal these steps to threads.
#pragma once

#include "ops/cache/params.h"

namespace samebits {

// The positions of one text that a pass takes: `first` to `stop`, with logits from `scored` on.
struct Segment {
  int place, first, scored, stop;
  bool draws;  // its picks go into the text
  bool idle;   // it has reached its limit, which the host could not know. It keeps one row, which touches no page

  SAMEBITS_INLINE int rows() const { return stop - first; }
  SAMEBITS_INLINE int logit_rows() const { return stop - scored; }
};

// Each running sequence has a place, which holds its prompt and new tokens. A text grows while its length is below its
// limit. The key of its last token is not yet cached, and its draft lies past its end.
struct Texts {
  int32_t *tokens, *lengths, *limits;  // [places, capacity], [places], [places]
  int places, capacity;

  SAMEBITS_INLINE int32_t* of(int place) const { return tokens + int64_t{place} * capacity; }
  SAMEBITS_INLINE int length(int place) const { return clamp_to_int(lengths[place], 1, capacity); }
  SAMEBITS_INLINE int room(int place) const { return clamp_to_int(limits[place], 0, capacity) - length(place); }
};

// The host's plan for a round, [count, 4]: a place, and the `first`, `scored` and `stop` of its segment.
//   place < 0   padding, which follows the other entries
//   first < 0   from the text's last token
//   stop < 0    to the text's end, where it draws
struct Entries {
  const int32_t* fields;
  int count;

  SAMEBITS_INLINE bool starts_at_end(int entry) const { return fields[4 * entry + 1] < 0; }

  // Without the draft.
  SAMEBITS_INLINE Segment segment(int entry, const Texts& texts) const {
    const int32_t* own = fields + 4 * entry;
    const int place = own[0];
    if (place < 0 || place >= texts.places) return {};
    const int length = texts.length(place);
    const bool draws = own[3] < 0;
    const int stop = draws ? length : clamp_to_int(own[3], 1, length);
    const int first = own[1] < 0 ? stop - 1 : lesser(own[1], stop - 1);
    const bool idle = draws && texts.room(place) <= 0;
    return {place, first, draws ? stop - 1 : clamp_to_int(own[2], first, stop), stop, draws && !idle, idle};
  }
};

// [count, width], with rows of any stride.
struct Table {
  int32_t* data;
  int64_t stride;
  int width;

  SAMEBITS_INLINE int32_t* of(int64_t index) const { return data + index * stride; }
};

using Drafts = Table;  // of each entry. A draft ends at its first negative token

// Drafts what followed the latest of the longest earlier occurrences of a text's last few tokens.
struct LookUpParams {
  static constexpr int kLongest = 3;
  Texts texts;
  Entries entries;
  Drafts drafts;

  // The best of the matches that end before index `first`, `first + step`, ..., as length * kMaxPositions + index.
  SAMEBITS_INLINE int best_match(const Segment& segment, int first, int step) const {
    const int32_t* text = texts.of(segment.place);
    int best = 0;
    for (int end = first; segment.draws && end < segment.stop; end += step) {
      int matched = 0;
      while (matched < lesser(end, int{kLongest}) && text[end - 1 - matched] == text[segment.stop - 1 - matched])
        ++matched;
      if (matched > 0) best = greater(best, matched * kMaxPositions + end);
    }
    return best;
  }

  // A match near the end means that the text is repeating, so the draft carries the repetition on.
  SAMEBITS_INLINE void write_draft(int entry, const Segment& segment, int match, int first, int step) const {
    const int start = match % kMaxPositions, period = segment.stop - start;
    for (int i = first; i < drafts.width; i += step)
      drafts.of(entry)[i] = match ? texts.of(segment.place)[start + i % period] : -1;
  }
};

// Lays out the entries' segments and drafts as the ragged rows of a pass, and says which of them need logits.
//
// For a draft model, it lays out the pass that guesses the token after `drafts`. Entry i then has logit row i.
struct PackParams {
  enum RowField { kToken, kPosition, kSlot, kRowFields };
  enum DrawField { kRow, kPlace, kNextPosition, kNextToken, kDrawFields };

  Texts texts;
  Entries entries;
  Drafts drafts;
  Table pages, settings;  // of each place
  int page_size;
  bool for_drafter;

  Table rows, draws;   // [kRowFields, rows], [kDrawFields, logit rows]
  Table block_table;   // of each entry
  Table row_settings;  // of each logit row
  int32_t *row_offsets, *logit_offsets, *seq_lens;

  SAMEBITS_INLINE Segment segment(int entry) const {
    Segment segment = entries.segment(entry, texts);
    int drafted = 0;
    if (segment.draws) {
      const int most = lesser(drafts.width, texts.room(segment.place) - 1);
      while (drafted < most && drafts.of(entry)[drafted] >= 0) ++drafted;
    }
    segment.stop += drafted;
    if (!for_drafter) return segment;
    if (drafts.width > 0) {
      segment.first = segment.draws ? segment.stop - 1 : segment.stop;
    } else if (segment.draws && entries.starts_at_end(entry)) {
      segment.first = greater(segment.first - 1, 0);  // after a draft that was accepted whole, two tokens are new to it
    }
    segment.scored = segment.stop - 1;
    return segment;
  }

  // Every thread of `step` calls this for one entry, given the rows and logit rows of the entries before it.
  SAMEBITS_INLINE void fill(int entry, int64_t rows_before, int64_t logit_rows_before, int first, int step) const {
    const Segment own = segment(entry);
    const int row = clamp_to_int(rows_before, 0, rows.width), draw = clamp_to_int(logit_rows_before, 0, draws.width);
    const int length = texts.length(own.place);
    int32_t* text = texts.of(own.place);
    if (first == 0) {
      row_offsets[entry] = row, logit_offsets[entry] = draw;
      seq_lens[entry] = own.idle || own.rows() == 0 ? 0 : own.stop;
    }
    for (int i = first; i < pages.width; i += step) block_table.of(entry)[i] = pages.of(own.place)[i];
    for (int position = length + first; position < own.stop; position += step)
      text[position] = drafts.of(entry)[position - length];
    for (int i = first; i < lesser(own.rows(), rows.width - row); i += step) {
      const int position = own.first + i;
      const int64_t slot = int64_t{pages.of(own.place)[position / page_size]} * page_size + position % page_size;
      const int token = position < length ? text[position] : drafts.of(entry)[position - length];
      set_row(row + i, token, position, own.idle ? -1 : clamp_to_int(slot, -1, INT32_MAX));
    }
    for (int i = first; i < lesser(own.logit_rows(), draws.width - draw); i += step) {
      const int next = own.scored + i + 1;
      const int source = own.rows() > 0 ? lesser(row + own.scored - own.first + i, rows.width - 1) : 0;
      set_draw(draw + i, source, own.place, next, next < length ? text[next] : -1);
    }
  }

  // Padding takes a real token. A row of zeros is slow to divide, and slow to sample from, since all its logits tie.
  SAMEBITS_INLINE void pad(int64_t used_rows, int64_t used_logit_rows, int first, int step) const {
    const int row = clamp_to_int(used_rows, 0, rows.width), draw = clamp_to_int(used_logit_rows, 0, draws.width);
    if (first == 0) row_offsets[entries.count] = row, logit_offsets[entries.count] = draw;
    for (int i = row + first; i < rows.width; i += step) set_row(i, texts.tokens[0], 0, -1);
    for (int i = draw + first; i < draws.width; i += step) set_draw(i, 0, 0, 0, -1);
  }

 private:
  SAMEBITS_INLINE void set_row(int row, int token, int position, int slot) const {
    rows.of(kToken)[row] = token, rows.of(kPosition)[row] = position, rows.of(kSlot)[row] = slot;
  }
  SAMEBITS_INLINE void set_draw(int draw, int row, int place, int next_position, int next_token) const {
    draws.of(kRow)[draw] = row, draws.of(kPlace)[draw] = place;
    draws.of(kNextPosition)[draw] = next_position, draws.of(kNextToken)[draw] = next_token;
    for (int i = 0; i < settings.width; ++i) row_settings.of(draw)[i] = settings.of(place)[i];
  }
};

// Logits in float32, with the penalties for the tokens before each row's next position, its draft's among them.
// A row of `out` first holds each token's tally. Each of the three steps needs all of the one before.
struct PenalizeParams {
  static constexpr int32_t kInPrompt = 1 << 30;  // the lower bits count a token among the new ones
  Texts texts;
  DType dtype;
  Rows out, logits;
  Rows penalties;  // repetition, presence, frequency
  Rows prompt_lengths;
  Table draws;
  int rows, width;

  SAMEBITS_INLINE void clear(int row, int first, int step) const {
    for (int token = first; token < width; token += step) out.row<int32_t>(row)[token] = 0;
  }

  // Calls mark(tally) for a token of the prompt, and count(tally) for a new one.
  template <class Mark, class Count>
  SAMEBITS_INLINE void tally(int row, int first, int step, Mark mark, Count count) const {
    const int32_t* text = texts.of(clamp_to_int(draws.of(PackParams::kPlace)[row], 0, texts.places - 1));
    const int length = lesser(draws.of(PackParams::kNextPosition)[row], texts.capacity);
    const int prompt = *prompt_lengths.row<int32_t>(row);
    for (int i = first; i < length; i += step) {
      if (text[i] < 0 || text[i] >= width) continue;
      int32_t* tally = out.row<int32_t>(row) + text[i];
      i < prompt ? mark(tally) : count(tally);
    }
  }

  SAMEBITS_INLINE float penalized(int row, float logit, int32_t tally) const {
    if (tally == 0) return logit;
    const float* own = penalties.row<float>(row);
    logit = logit > 0 ? logit / own[0] : logit * own[0];
    const int count = tally & ~kInPrompt;
    return count > 0 ? logit - (own[2] * static_cast<float>(count) + own[1]) : logit;
  }
};

// Appends an entry's picks to its text for as long as its draft had guessed them.
struct AcceptParams {
  Texts texts;
  Entries entries;
  int32_t* counts;  // [entries]: the picks taken; or for an entry that draws nothing, its logit rows
  Rows picks;
  const int32_t* logit_offsets;
  int rows;

  SAMEBITS_INLINE void accept(int entry) const {
    const Segment segment = entries.segment(entry, texts);
    const int first = clamp_to_int(logit_offsets[entry], 0, rows);
    int count = clamp_to_int(logit_offsets[entry + 1], first, rows) - first;
    if (segment.draws) {
      const int most = lesser(count, texts.room(segment.place));
      int32_t* drafted = texts.of(segment.place) + segment.stop;
      bool guessed = true;
      for (count = 0; guessed && count < most; ++count) {
        const int pick = *picks.row<int32_t>(first + count);
        guessed = drafted[count] == pick;
        drafted[count] = pick;
      }
      texts.lengths[segment.place] = segment.stop + count;
    }
    counts[entry] = segment.idle ? 0 : count;
  }
};

SAMEBITS_DECLARE_LAUNCHERS(LookUpParams)
SAMEBITS_DECLARE_LAUNCHERS(PackParams)
SAMEBITS_DECLARE_LAUNCHERS(PenalizeParams)
SAMEBITS_DECLARE_LAUNCHERS(AcceptParams)

}  // namespace samebits
