// The decoder's bookkeeping around a forward pass. It stays on the device, so that the host can queue a round before it
// knows how many drafts the last one accepted. The backends only deal these steps to threads.
#pragma once

#include "ops/cache/params.h"

namespace samebits {

// The positions of one text that a pass takes: `first` to `stop`, with logits from `scored` on.
struct Segment {
  int place, first, scored, stop;
  bool draws;      // its picks go into the text
  bool idle;       // it has reached its limit, which the host could not know. It keeps one row, which touches no page
  int leaves = 0;  // rows of a tree draft, which follow the others

  SAMEBITS_INLINE int rows() const { return stop - first + leaves; }
  SAMEBITS_INLINE int logit_rows() const { return stop - scored + leaves; }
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
// Leaf j is a second guess in place of the draft's token j. Only an entry that starts at its text's end takes leaves.
// For a drafter, it lays out the pass that guesses the token after `drafts`. Entry i then has logit row i.
struct PackParams {
  enum Model { kTarget, kWithOwnCache, kOnTargetsCache };
  // A parent is counted from its entry's first row, or first logit row.
  enum RowField { kToken, kPosition, kSlot, kParent, kRowFields };
  enum DrawField { kRow, kPlace, kNextPosition, kNextToken, kOwnToken, kOwnParent, kDrawFields };
  enum StateField { kStateSlot, kStatePosition, kStateHeld, kStateSettled, kStateFields };  // gated_delta's arguments

  Texts texts;
  Entries entries;
  Drafts drafts, leaves;
  Table pages, settings;  // of each place
  int page_size;
  Model model;

  Table rows, draws;   // [kRowFields, rows], [kDrawFields, logit rows]
  Table block_table;   // of each entry
  Table row_settings;  // of each logit row
  Table states;        // [kStateFields, entries], or empty for a model that has none
  int32_t *row_offsets, *logit_offsets, *seq_lens;
  int32_t* held;  // how many tokens each place's states hold

  SAMEBITS_INLINE Segment segment(int entry) const {
    Segment own = entries.segment(entry, texts);
    const bool at_end = entries.starts_at_end(entry);
    if (own.draws) {
      const int room = texts.room(own.place) - 1;
      int drafted = 0;
      while (drafted < lesser(drafts.width, room) && drafts.of(entry)[drafted] >= 0) ++drafted;
      own.stop += drafted;
      if (at_end) own.leaves = lesser(lesser(leaves.width, drafted), room - drafted);
    }
    if (model == kTarget) return own;
    if (model == kOnTargetsCache || drafts.width > 0) {
      // The target's cache lacks a chunk's keys until the target has run it.
      const bool goes_on = (own.draws || own.idle) && (at_end || model == kWithOwnCache);
      own.first = goes_on ? own.stop - 1 : own.stop;
    } else if (own.draws && at_end) {
      own.first = greater(own.first - 1, 0);  // after a leaf or a whole draft was accepted, two tokens are new to it
    }
    own.scored = own.stop - 1;
    return own;
  }

  // Every thread of `step` calls this for one entry, given the rows and logit rows of the entries before it.
  SAMEBITS_INLINE void fill(int entry, int64_t rows_before, int64_t logit_rows_before, int first, int step) const {
    const Segment own = segment(entry);
    const int row = clamp_to_int(rows_before, 0, rows.width), draw = clamp_to_int(logit_rows_before, 0, draws.width);
    const int length = texts.length(own.place);
    int32_t* text = texts.of(own.place);
    if (first == 0) {
      row_offsets[entry] = row, logit_offsets[entry] = draw;
      seq_lens[entry] = own.idle || own.rows() == 0 ? 0 : own.stop + own.leaves;
      if (states.width > 0) set_state(entry, own, length);
    }
    for (int i = first; i < pages.width; i += step) block_table.of(entry)[i] = pages.of(own.place)[i];
    for (int position = length + first; position < own.stop; position += step)
      text[position] = drafts.of(entry)[position - length];

    // What stands i places after `start` in the cache.
    const auto node = [&](int start, int i) {
      const int index = start + i, leaf = index - own.stop;
      if (leaf >= 0) return Node{leaves.of(entry)[leaf], length + leaf, leaf};
      return Node{index < length ? text[greater(index, 0)] : drafts.of(entry)[index - length], index, i - 1};
    };
    for (int i = first; i < lesser(own.rows(), rows.width - row); i += step) {
      const int index = own.first + i;
      const int64_t slot = int64_t{pages.of(own.place)[index / page_size]} * page_size + index % page_size;
      set_row(row + i, node(own.first, i), own.idle ? -1 : clamp_to_int(slot, -1, INT32_MAX));
    }
    for (int i = first; i < lesser(own.logit_rows(), draws.width - draw); i += step) {
      const Node at = node(own.scored, i);
      const int source = own.rows() > 0 ? lesser(row + own.scored - own.first + i, rows.width - 1) : 0;
      set_draw(draw + i, at, source, own.place, at.position + 1 < length ? text[at.position + 1] : -1);
    }
  }

  // Padding takes a real token. A row of zeros is slow to divide, and slow to sample from, since all its logits tie.
  SAMEBITS_INLINE void pad(int64_t used_rows, int64_t used_logit_rows, int first, int step) const {
    const int row = clamp_to_int(used_rows, 0, rows.width), draw = clamp_to_int(used_logit_rows, 0, draws.width);
    const Node padding{texts.tokens[0], 0, -1};
    if (first == 0) row_offsets[entries.count] = row, logit_offsets[entries.count] = draw;
    for (int i = row + first; i < rows.width; i += step) set_row(i, padding, -1);
    for (int i = draw + first; i < draws.width; i += step) set_draw(i, padding, 0, 0, -1);
  }

 private:
  struct Node {
    int token, position, parent;
  };

  // A state takes the tokens that no later pass starts before: never a draft's.
  SAMEBITS_INLINE void set_state(int entry, const Segment& own, int length) const {
    const bool runs = !own.idle && own.rows() > 0;
    const int before = runs && own.first > 0 ? held[own.place] : 0;
    const int after = model == kOnTargetsCache ? before : lesser(own.stop, length - (model == kWithOwnCache));
    states.of(kStateSlot)[entry] = runs ? own.place : -1, states.of(kStatePosition)[entry] = own.first;
    states.of(kStateHeld)[entry] = before, states.of(kStateSettled)[entry] = after;
    if (runs) held[own.place] = after;
  }
  SAMEBITS_INLINE void set_row(int row, const Node& node, int slot) const {
    rows.of(kToken)[row] = node.token, rows.of(kPosition)[row] = node.position;
    rows.of(kSlot)[row] = slot, rows.of(kParent)[row] = node.parent;
  }
  SAMEBITS_INLINE void set_draw(int draw, const Node& node, int row, int place, int next_token) const {
    draws.of(kRow)[draw] = row, draws.of(kPlace)[draw] = place;
    draws.of(kNextPosition)[draw] = node.position + 1, draws.of(kNextToken)[draw] = next_token;
    draws.of(kOwnToken)[draw] = node.token, draws.of(kOwnParent)[draw] = node.parent;
    for (int i = 0; i < settings.width; ++i) row_settings.of(draw)[i] = settings.of(place)[i];
  }
};

// Logits in float32, with the penalties for each row's own token and those before it, a draft's among them.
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
      const int token = i + 1 < length ? text[i] : draws.of(PackParams::kOwnToken)[row];  // a leaf is not in the text
      if (token < 0 || token >= width) continue;
      int32_t* tally = out.row<int32_t>(row) + token;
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

// Appends an entry's picks to its text for as long as one of its rows had guessed them.
struct AcceptParams {
  Texts texts;
  Entries entries;
  Rows picks;
  Table draws;
  const int32_t* logit_offsets;
  // [2, entries]. First the picks taken, or for an entry that draws nothing its logit rows. Then the logit row of the
  // last of them, counted from the entry's first: the others are the rows from that first one on.
  Table counts;
  Table moves;  // of each entry, if it is not empty: kv_accept's start, and then its path

  SAMEBITS_INLINE void accept(int entry) const {
    const Segment segment = entries.segment(entry, texts);
    const int first = clamp_to_int(logit_offsets[entry], 0, draws.width);
    const int rows = clamp_to_int(logit_offsets[entry + 1], first, draws.width) - first;
    const int32_t *tokens = draws.of(PackParams::kOwnToken) + first,
                  *parents = draws.of(PackParams::kOwnParent) + first;
    int count = 0, last = rows - 1;
    for (int node = 0; segment.draws && node < rows && count < texts.room(segment.place); ++count) {
      const int pick = texts.of(segment.place)[segment.stop + count] = *picks.row<int32_t>(first + node);
      if (count + 1 < moves.width) moves.of(entry)[count + 1] = node;
      last = node++;
      while (node < rows && (parents[node] != last || tokens[node] != pick)) ++node;
    }
    if (segment.draws) texts.lengths[segment.place] = segment.stop + count;
    if (moves.width > 0) moves.of(entry)[0] = greater(segment.stop - 1, 0);
    for (int i = count + 1; i < moves.width; ++i) moves.of(entry)[i] = -1;
    counts.of(0)[entry] = segment.draws || segment.idle ? count : rows;
    counts.of(1)[entry] = last;
  }
};

SAMEBITS_DECLARE_LAUNCHERS(LookUpParams)
SAMEBITS_DECLARE_LAUNCHERS(PackParams)
SAMEBITS_DECLARE_LAUNCHERS(PenalizeParams)
SAMEBITS_DECLARE_LAUNCHERS(AcceptParams)

}  // namespace samebits
