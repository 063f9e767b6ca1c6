// Brings gated_delta's tokens into shared memory, 16 or 4 at a time, with a team of 8 threads for each.
//
// Order of sums in a length, or in the overlap of k and q: thread t of the team has columns 8t to 8t + 7, and the same
// 64 further on, as one chain. team_sum() adds the threads.
#pragma once

#include "core/cuda/element.cuh"
#include "ops/delta/params.h"

namespace samebits::cuda {

inline constexpr int kTeam = 8, kTeams = 16, kDeltaThreads = kTeam * kTeams;

// Two teams alternate. Neighbouring threads then read the same 16 bytes of a token, which halves that read's cost.
SAMEBITS_DEVICE int team_id() { return threadIdx.x / (2 * kTeam) * 2 + threadIdx.x % 2; }
SAMEBITS_DEVICE int member_id() { return threadIdx.x / 2 % kTeam; }
SAMEBITS_DEVICE float from_member(float value, int gap) { return __shfl_xor_sync(kFullMask, value, 2 * gap); }

// Adds members 1 apart, then 2 and 4 apart.
SAMEBITS_DEVICE float team_sum(float value) {
#pragma unroll
  for (int gap = 1; gap < kTeam; gap *= 2) value += from_member(value, gap);
  return value;
}

struct alignas(16) TokenGates {
  float decay, strength, overlap;
};

// A block has kTeams * kColumns of each value's columns.
template <int kColumns, int kTokens>
struct alignas(16) StagedTokens {
  static constexpr int kPitch = kMaxDeltaKey + 4;  // against bank conflicts
  float q[kTokens][kPitch], k[kTokens][kPitch], v[kTokens][kTeams * kColumns];
  TokenGates gates[kTokens];
};

// What one block works on.
struct DeltaPlace {
  Sequence sequence;
  DeltaTokens tokens;
  int head, first_column;
};

// A thread's part of one row, between its loads and their first use. `kWhole` is DeltaParams::whole.
template <class T, int kColumns, int kTokens, bool kWhole>
class TokenLoader {
 public:
  // The team's token of those from `position` on. One that is no row reads the nearest row.
  SAMEBITS_DEVICE void fetch(const DeltaParams& p, const DeltaPlace& at, int position) {
    const Sequence& s = at.sequence;
    const int row = s.first_row + lesser(greater(position + token() - s.position, 0), s.rows - 1);
    const T *q = p.q.row<T>(s.batch, at.head / p.group, row), *k = p.k.row<T>(s.batch, at.head / p.group, row);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int column = key_column(h);
      q_[h] = kWhole ? *reinterpret_cast<const Half*>(q + column) : Half::load(q + column, p.key_dim - column);
      k_[h] = kWhole ? *reinterpret_cast<const Half*>(k + column) : Half::load(k + column, p.key_dim - column);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      v_[i] = p.v.row<T>(s.batch, at.head, row)[lesser(at.first_column + value_column(i), p.value_dim - 1)];
    if (p.wide_gates) {
      wide_g_ = *p.g.row<float>(s.batch, at.head, row), wide_beta_ = *p.beta.row<float>(s.batch, at.head, row);
    } else {
      g_ = *p.g.row<T>(s.batch, at.head, row), beta_ = *p.beta.row<T>(s.batch, at.head, row);
    }
  }

  // `rate` is -exp(a_log).
  SAMEBITS_DEVICE void stage(StagedTokens<kColumns, kTokens>& staged, const DeltaParams& p, const DeltaPlace& at,
                             int position, float rate, float dt_bias) const {
    float q[16], k[16], v[kValues], q_squares = 0, k_squares = 0, overlap = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      q[i] = q_[i / 8][i % 8], k[i] = k_[i / 8][i % 8];
      q_squares = fmaf(q[i], q[i], q_squares), k_squares = fmaf(k[i], k[i], k_squares);
      overlap = fmaf(q[i], k[i], overlap);
    }
    const float q_factor = p.q_scale * rsqrtf(team_sum(q_squares) + kLengthEps);
    const float k_factor = rsqrtf(team_sum(k_squares) + kLengthEps);
#pragma unroll
    for (int i = 0; i < 16; ++i) q[i] *= q_factor, k[i] *= k_factor;
#pragma unroll
    for (int i = 0; i < kValues; ++i) v[i] = widen(v_[i]);
    float g = p.wide_gates ? wide_g_ : widen(g_), beta = p.wide_gates ? wide_beta_ : widen(beta_);
    if (p.a_log) {
      g += dt_bias;
      g = rate * (g > 20 ? g : log1pf(expf(g))), beta = 1.0f / (1.0f + expf(-beta));
    }
    TokenGates gates{expf(g), beta, team_sum(overlap) * q_factor * k_factor};

    position += token();
    if (const bool replays = position < at.tokens.first;
        replays || (position < at.tokens.end && p.records(at.sequence, at.tokens, position))) {
      float* const record = p.record(at.sequence, at.head, position);
      // The head's first block records what all of them share.
      const auto exchange = [&](float& value, int index, bool exists, bool is_own) {
        if (replays) value = exists ? record[index] : 0;
        if (!replays && exists && is_own) record[index] = value;
      };
#pragma unroll
      for (int i = 0; i < 16; ++i)
        exchange(k[i], key_column(i / 8) + i % 8, kWhole || key_column(i / 8) + i % 8 < p.key_dim,
                 at.first_column == 0);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const int column = at.first_column + value_column(i);
        exchange(v[i], p.key_dim + column, kWhole || column < p.value_dim, true);
      }
      const bool records_gates = at.first_column == 0 && member_id() == 0;
      exchange(gates.decay, p.key_dim + p.value_dim, true, records_gates);
      exchange(gates.strength, p.key_dim + p.value_dim + 1, true, records_gates);
    }

#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const int column = key_column(i / 8) + i % 8;
      *reinterpret_cast<float4*>(&staged.q[token()][column]) = {q[i], q[i + 1], q[i + 2], q[i + 3]};
      *reinterpret_cast<float4*>(&staged.k[token()][column]) = {k[i], k[i + 1], k[i + 2], k[i + 3]};
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) staged.v[token()][value_column(i)] = v[i];
    if (member_id() == 0) staged.gates[token()] = gates;
  }

 private:
  using Half = Chunk<T, 8>;
  static constexpr int kValues = kTeams * kColumns / kTeam;
  SAMEBITS_DEVICE static int token() { return team_id() % kTokens; }
  SAMEBITS_DEVICE static int key_column(int half) { return kMaxDeltaKey / 2 * half + 8 * member_id(); }
  SAMEBITS_DEVICE static int value_column(int i) { return kTeam * i + member_id(); }

  Half q_[2], k_[2];
  T v_[kValues], g_{}, beta_{};
  float wide_g_ = 0, wide_beta_ = 0;
};

}  // namespace samebits::cuda
