// sample, log_probs and top_tokens: their launch structs, and all that they do between two sweeps over a row.
//
// A backend supplies the sweeps, as a type with these members. Each result is a maximum or a sum of integers, so no
// order of columns, threads or blocks can change it.
//   Survey survey()                                       every column
//   Rank bound(int wanted)                                0, or any rank that at least `wanted` ranks reach
//   Digit find_digit(Digits, int wanted)                  the digit that holds the wanted-th best rank of those counted
//   uint64_t mass(Scale, Rank floor)                      the sum of weights, over the ranks from `floor` up
//   Winner race(const Race&, Rank floor)                  the best noisy score, over the same
//   Rank best_below(Rank ceiling, Rank floor)             the highest of the same that is below `ceiling`, or 0
#pragma once

#include <cfloat>

#include "core/backends.h"
#include "core/candidate_key.h"
#include "ops/sampling/gumbel.h"

namespace samebits {

// A weight is exp(score) in fixed point, so at most 2^40, and a row's sum fits 64 bits.
inline constexpr float kWeightOfOne = 0x1p40f;
inline constexpr int kMaxSampleWidth = 1 << 23;

// A logit's significant bits, then its id's, inverted: the better token has the higher rank.
using Rank = uint64_t;

struct Ranking {
  int dropped_bits;  // the low bits of a float32 that the logits' type lacks
  int id_bits;

  SAMEBITS_INLINE uint32_t id_mask() const { return (uint32_t{1} << id_bits) - 1; }
  SAMEBITS_INLINE Rank rank(float logit, int id) const {
    return Rank{order_of(logit) >> dropped_bits} << id_bits | (~static_cast<uint32_t>(id) & id_mask());
  }
  SAMEBITS_INLINE int id(Rank rank) const { return ~static_cast<uint32_t>(rank) & id_mask(); }
  // No logit below this has a rank of `floor` or more. It is NaN for the lowest floors.
  SAMEBITS_INLINE float least_logit(Rank floor) const { return score_of(floor >> id_bits << dropped_bits << 32); }
};

// Calls body(logit, id) for a column, unless its logit is below `least` or its id is padding.
struct ColumnIds {
  const void* data = nullptr;  // null: a column's id is its index
  int64_t first = 0, stride = 0;
  bool wide = false;

  template <class Body>
  SAMEBITS_INLINE void visit(float logit, int column, float least, Body& body) const {
    if (logit < least) return;
    const int64_t id = data ? read_index(data, first + column * stride, wide) : column;
    if (id >= 0 && id <= INT32_MAX) body(logit, static_cast<int>(id));
  }
};

struct Survey {
  static constexpr uint64_t kNan = 1, kFinite = 2;
  CandidateKey best;
  uint64_t seen;

  SAMEBITS_INLINE void add(float logit, int id) {
    join({candidate_key(logit, id), logit != logit ? kNan : fabsf(logit) < INFINITY ? kFinite : 0});
  }
  SAMEBITS_INLINE void join(const Survey& other) { best = greater(best, other.best), seen |= other.seen; }
  SAMEBITS_INLINE bool usable() const { return seen == kFinite; }
};

// One step of the search for top-k's edge: counts the ranks from `floor` up by their bits from `shift` up.
struct Digits {
  static constexpr int kBits = 8, kMost = 1 << kBits;
  Rank floor;
  int shift, count;

  // `count` or more for a rank outside this step's range.
  SAMEBITS_INLINE uint64_t of(Rank rank) const { return (rank - floor) >> shift; }
};

struct Digit {
  int value;
  int above, within;  // how many ranks have a higher digit, and this one
};

// Logit to score: 0 for the row's best, and below for the rest.
struct Scale {
  float max, factor;

  SAMEBITS_INLINE static Scale of(float max, float temperature) { return {max, lesser(1 / temperature, FLT_MAX)}; }
  SAMEBITS_INLINE float operator()(float logit) const { return (logit - max) * factor; }
};

struct Winner {
  CandidateKey noisy;  // of its score plus noise
  Rank rank;

  SAMEBITS_INLINE void join(const Winner& other) {
    if (other.noisy > noisy || (other.noisy == noisy && other.rank > rank)) *this = other;
  }
};

struct Race {
  Ranking ranking;
  Scale scale;
  float least_score;  // min-p
  uint64_t stream;
  Winner favourite;  // the best logit, which passes every filter: a sweep starts from it

  // False for most tokens, and cheap.
  SAMEBITS_INLINE bool may_beat(const Winner& winner, float logit, int id) const {
    const float score = scale(logit);
    return !(score < least_score) && !(score + Gumbel::of(stream, id).ceiling() < score_of(winner.noisy));
  }
  SAMEBITS_INLINE void enter(Winner& winner, float logit, int id, Rank floor) const {
    if (!may_beat(winner, logit, id)) return;
    const Rank rank = ranking.rank(logit, id);
    if (rank >= floor) winner.join({candidate_key(scale(logit) + Gumbel::of(stream, id).value(), id), rank});
  }
};

// One value for the call, or a tensor with one for each row.
struct FloatOption {
  Rows per_row;
  float value;

  SAMEBITS_INLINE float at(int64_t row) const { return per_row.data ? *per_row.row<float>(row) : value; }
};

struct IntegerOption {
  Rows per_row;
  bool wide;
  int64_t value;

  SAMEBITS_INLINE int64_t at(int64_t row) const {
    return per_row.data ? read_index(per_row.data, per_row.offset(row), wide) : value;
  }
};

// A list of integers for each row.
struct IdLists {
  Rows rows;
  int64_t stride;
  bool wide;

  SAMEBITS_INLINE ColumnIds of(int64_t row) const { return {rows.data, rows.offset(row), stride, wide}; }
};

struct LogitRows {
  DType dtype;
  Rows logits;
  IdLists token_ids;
  Ranking ranking;
  int64_t rows;
  int width;
};

// NaN fails each of these.
SAMEBITS_INLINE bool is_temperature(double value) { return value >= 0 && value <= FLT_MAX; }
SAMEBITS_INLINE bool is_top_p(double value) { return value > 0 && value <= 1; }
SAMEBITS_INLINE bool is_min_p(double value) { return value >= 0 && value <= 1; }

// Rounded up, so never 0.
SAMEBITS_INLINE uint64_t share_of(uint64_t mass, float share) {
  return static_cast<uint64_t>(ceil(static_cast<double>(mass) * share));
}

// A floor that exactly the best `wanted` ranks reach, or 0 if the row has fewer. `best` is the highest rank.
template <class Sweeps>
SAMEBITS_INLINE Rank top_k_floor(Sweeps& sweeps, Rank best, int wanted) {
  Rank floor = sweeps.bound(wanted);
  for (int unknown = 64 - leading_zeros((best - floor) | 1); unknown > 0;) {
    const int shift = greater(unknown - Digits::kBits, 0);
    const Digit digit = sweeps.find_digit({floor, shift, 1 << (unknown - shift)}, wanted);
    floor += static_cast<Rank>(digit.value) << shift;
    wanted -= digit.above;
    if (digit.within <= wanted) break;
    unknown = shift;
  }
  return floor;
}

struct SampleParams {
  LogitRows in;
  Rows out;
  IntegerOption seeds, positions, top_k;
  FloatOption temperature, top_p, min_p;

  template <class Sweeps>
  SAMEBITS_INLINE int token(int64_t row, Sweeps& sweeps) const {
    const float heat = temperature.at(row), share = top_p.at(row), ratio = min_p.at(row);
    const int64_t count = top_k.at(row);
    const Survey survey = sweeps.survey();
    if (!survey.usable() || !is_temperature(heat) || !is_top_p(share) || !is_min_p(ratio) || count < 0) return -1;
    const float max = score_of(survey.best);
    const int best = id_of(survey.best);
    if (heat == 0 || max == INFINITY) return best;

    const uint64_t stream = Gumbel::stream(seeds.at(row), positions.at(row));
    const Race race{in.ranking, Scale::of(max, heat), natural_log(greater(ratio, FLT_MIN)), stream,
                    Winner{candidate_key(Gumbel::of(stream, best).value(), best), in.ranking.rank(max, best)}};
    Rank floor = count > 0 && count < in.width ? top_k_floor(sweeps, race.favourite.rank, static_cast<int>(count)) : 0;

    // top-p needs no edge. If the tokens above the winner already hold its share, then the winner and all below it are
    // out, and the race is run again among the rest, with the same noise. That takes about 1 - ln(top_p) races.
    const uint64_t limit = share < 1 ? share_of(sweeps.mass(race.scale, floor), share) : 0;
    for (;;) {
      const Winner winner = sweeps.race(race, floor);
      if (limit == 0 || winner.rank >= race.favourite.rank) return id_of(winner.noisy);
      floor = winner.rank + 1;
      if (sweeps.mass(race.scale, floor) < limit) return id_of(winner.noisy);
    }
  }
};

struct LogProbsParams {
  LogitRows in;
  Rows out;
  IdLists ids;
  int64_t ids_per_row;
  FloatOption temperature;

  struct Normalizer {
    Scale scale;
    float log_sum;  // NaN for a row that has no distribution

    SAMEBITS_INLINE float operator()(float logit) const { return scale(logit) - log_sum + 0.0f; }
  };

  template <class Sweeps>
  SAMEBITS_INLINE Normalizer normalizer(int64_t row, Sweeps& sweeps) const {
    const float heat = temperature.at(row);
    const Survey survey = sweeps.survey();
    const float max = score_of(survey.best);
    if (!survey.usable() || max == INFINITY || !is_temperature(heat) || heat == 0) return {{0, 1}, NAN};
    const Scale scale = Scale::of(max, heat);
    return {scale, natural_log(static_cast<float>(sweeps.mass(scale, 0)) / kWeightOfOne)};
  }

  // Writes the row's results `first`, `first + step`, ... `logit(id)` reads the row.
  template <class Logit>
  SAMEBITS_INLINE void store(int64_t row, const Normalizer& log_prob, int first, int step, Logit logit) const {
    const ColumnIds list = ids.of(row);
    for (int64_t i = first; i < ids_per_row; i += step) {
      const int64_t id = read_index(list.data, list.first + i * list.stride, list.wide);
      const float value = id < 0 ? 0.0f : log_prob(id < in.width ? logit(id) : -INFINITY);
      out.row<float>(row)[i] = value == value ? value : NAN;
    }
  }
};

struct TopTokensParams {
  static constexpr int kMost = 256;  // each takes a sweep
  LogitRows in;
  Rows out;
  int count;

  // Every thread of a row finds every id, and those for which `stores` write them.
  template <class Sweeps>
  SAMEBITS_INLINE void list(int64_t row, Sweeps& sweeps, bool stores) const {
    const Survey survey = sweeps.survey();
    Rank rank = survey.usable() ? in.ranking.rank(score_of(survey.best), id_of(survey.best)) : 0;
    const Rank floor = rank != 0 && count > 1 && count < in.width ? top_k_floor(sweeps, rank, count) : 0;
    for (int i = 0; i < count; ++i) {
      if (i > 0 && rank != 0) rank = sweeps.best_below(rank, floor);
      if (stores) out.row<int32_t>(row)[i] = rank != 0 ? in.ranking.id(rank) : -1;
    }
  }
};

SAMEBITS_DECLARE_LAUNCHERS(TopTokensParams)
SAMEBITS_DECLARE_LAUNCHERS(SampleParams)
SAMEBITS_DECLARE_LAUNCHERS(LogProbsParams)

}  // namespace samebits
