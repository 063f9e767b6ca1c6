// A score and a token id as one integer, so that the better candidate has the larger key and no two are equal.
#pragma once

#include <cmath>
#include <cstring>

#include "core/views.h"

namespace samebits {

using CandidateKey = uint64_t;

inline constexpr CandidateKey kNoCandidate = 0;  // below every key
inline constexpr uint32_t kNanOrder = 1;         // below -inf

// Ascends with the score. -0 counts as +0.
SAMEBITS_INLINE uint32_t order_of(float score) {
  const float unsigned_zero = score + 0.0f;
  uint32_t bits;
  memcpy(&bits, &unsigned_zero, sizeof bits);
  return score != score ? kNanOrder : bits >> 31 ? ~bits : bits | 0x80000000;
}

SAMEBITS_INLINE CandidateKey candidate_key(float score, int id) {
  return CandidateKey{order_of(score)} << 32 | ~static_cast<uint32_t>(id);
}

// For the final order, in which every non-finite logit counts as NaN.
SAMEBITS_INLINE CandidateKey logit_key(float logit, int id) {
  return candidate_key(fabsf(logit) < INFINITY ? logit : NAN, id);
}

SAMEBITS_INLINE int id_of(CandidateKey key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

// NaN for anything below the keys of -inf.
SAMEBITS_INLINE float score_of(CandidateKey key) {
  const uint32_t order = static_cast<uint32_t>(key >> 32), bits = order >> 31 ? order & 0x7FFFFFFF : ~order;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

}  // namespace samebits
