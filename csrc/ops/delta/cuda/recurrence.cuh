// gated_delta: one float32 recurrence for prompts, steps and verify passes, with the state in registers.
//
// A block owns 32 or 64 value columns of one head of one sequence, since the columns never meet. A team of 8 threads
// owns 2 or 4 of them, and thread t of a team has key columns 4t to 4t + 3 of every 32.
//
// Order of sums: a thread's products of a state's row with k, or with q, are two chains, of its even columns and its
// odd ones. They are added, and team_sum() adds the threads. Both products take the state from before the token, so
// that one can be summed while the other's sum is under way:
//   update = strength * (v - decay * S k);  out = update * (k . q) + decay * S q;  S = update * k + decay * S.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/delta/cuda/tokens.cuh"

namespace samebits::cuda {

inline constexpr int kPieces = kMaxDeltaKey / (4 * kTeam);
using Row = Chunk<float>[kPieces];  // a thread's part of 128 key columns

SAMEBITS_DEVICE int key_column(int piece) { return 4 * (kTeam * piece + member_id()); }

SAMEBITS_DEVICE float dot(const Row& a, const Row& b) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < 4 * kPieces; i += 2)
    even = fmaf(a[i / 4][i % 4], b[i / 4][i % 4], even), odd = fmaf(a[i / 4][i % 4 + 1], b[i / 4][i % 4 + 1], odd);
  return even + odd;
}

// team_sum() of each value, with its bits. Thread t gets that of value t % kCount, which takes fewer exchanges.
template <int kCount>
SAMEBITS_DEVICE float own_team_sum(float (&values)[kCount]) {
#pragma unroll
  for (int gap = 1; gap < kTeam; gap *= 2) {
    const bool upper = gap < kCount && member_id() & gap;
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * gap) {
      const float other = values[gap < kCount ? i + gap : i];
      values[i] = (upper ? other : values[i]) + from_member(upper ? values[i] : other, gap);
    }
  }
  return values[0];
}

template <int kColumns>
struct Token {
  Row q, k;
  struct alignas(4 * kColumns) {
    float of[kColumns];
  } v;
  TokenGates gates;

  template <int kTokens>
  SAMEBITS_DEVICE Token(const StagedTokens<kColumns, kTokens>& staged, int index) : gates(staged.gates[index]) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      k[i] = *reinterpret_cast<const Chunk<float>*>(&staged.k[index][key_column(i)]);
      q[i] = *reinterpret_cast<const Chunk<float>*>(&staged.q[index][key_column(i)]);
    }
    v = *reinterpret_cast<const decltype(v)*>(&staged.v[index][team_id() * kColumns]);
  }

  // Returns the output of the team's column member_id() % kColumns.
  SAMEBITS_DEVICE float apply(Row (&state)[kColumns]) const {
    float recalled[kColumns], asked[kColumns], own_update = 0;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) recalled[c] = team_sum(dot(state[c], k));
#pragma unroll
    for (int c = 0; c < kColumns; ++c) asked[c] = dot(state[c], q);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const float update = gates.strength * fmaf(-gates.decay, recalled[c], v.of[c]);
      own_update = member_id() % kColumns == c ? update : own_update;
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        float& entry = state[c][i / 4].values[i % 4];
        entry = fmaf(update, k[i / 4][i % 4], gates.decay * entry);
      }
    }
    return fmaf(own_update, gates.overlap, gates.decay * own_team_sum(asked));
  }
};

// A block's part of a call: kTeams * kColumns value columns of one head of one sequence.
template <class T, int kColumns>
struct DeltaBlock : DeltaPlace {
  int team_column, own_column;
  bool has_output;
  T a_log, dt_bias;

  // Takes the kernel's turn. Returns false if the block has no tokens.
  SAMEBITS_DEVICE bool start(const DeltaParams& p, Divisor parts, Divisor heads) {
    __shared__ uint32_t sink;
    const int item = static_cast<int>(blockIdx.x) / parts, index = item / heads;
    head = item % heads, first_column = static_cast<int>(blockIdx.x) % parts * kTeams * kColumns;
    team_column = first_column + team_id() * kColumns, own_column = team_column + member_id();
    has_output = team_id() < kTeams && member_id() < kColumns && own_column < p.value_dim;
    touch_arguments(p, sink);
    wait_for_earlier_kernels();
    let_next_kernel_start();  // any sooner, and the blocks of calls that follow each other would crowd on a few SMs
    if (index == p.sequences.count) {
      if (has_output) p.sequences.for_unowned(0, 1, [&](int row) { p.out.row<T>(0, head, row)[own_column] = T{}; });
      return false;
    }
    const IndexWords held = p.held.fetch(index), settled = p.settled.fetch(index);
    a_log = p.a_log ? static_cast<const T*>(p.a_log)[head] : T{};
    dt_bias = p.a_log ? static_cast<const T*>(p.dt_bias)[head] : T{};
    sequence = p.sequences.at(index);
    tokens = p.tokens(sequence, held, settled);
    return sequence.rows > 0;
  }

  // Where the output of the first token, replayed or not, would go.
  SAMEBITS_DEVICE T* first_output(const DeltaParams& p) const {
    return p.out.row<T>(sequence.batch, head, sequence.first_row + tokens.held - tokens.first) + own_column;
  }

  // Calls body(piece, place, count) for each piece of the thread's state. Only `count` floats of its place exist.
  template <bool kWhole, class Body>
  SAMEBITS_DEVICE void for_state(const DeltaParams& p, Row (&state)[kColumns], Body body) const {
#pragma unroll
    for (int i = 0; i < kColumns * kPieces; ++i) {
      const int column = team_column + i / kPieces, key = key_column(i % kPieces);
      body(state[i / kPieces][i % kPieces], p.states.row<float>(sequence.slot, head, column) + key,
           kWhole                 ? 4
           : column < p.value_dim ? p.key_dim - key
                                  : 0);
    }
  }
  template <bool kWhole>
  SAMEBITS_DEVICE void load(const DeltaParams& p, Row (&state)[kColumns]) const {
    if (sequence.slot < 0 || tokens.held == 0) {
      for_state<true>(p, state, [](Chunk<float>& piece, float*, int) { piece = {}; });
    } else {
      for_state<kWhole>(p, state, [](Chunk<float>& piece, float* place, int count) {
        piece = kWhole ? bit_cast<Chunk<float>>(__ldcg(reinterpret_cast<float4*>(place)))
                       : Chunk<float>::load(place, count);
      });
    }
  }

  // Whether the tokens from position `first` on are all rows, and the state is not stored among them.
  SAMEBITS_DEVICE bool is_inside_prompt(int first, int count) const {
    return first >= tokens.first && first + count < (first < tokens.settled ? tokens.settled : tokens.end);
  }
  template <int kTokens>
  SAMEBITS_DEVICE void apply_all(const DeltaParams& p, const StagedTokens<kColumns, kTokens>& staged,
                                 Row (&state)[kColumns], T*& out) const {
#pragma unroll 4
    for (int i = 0; i < kTokens; ++i, out += p.out.row_stride) {
      const float result = Token<kColumns>(staged, i).apply(state);
      if (has_output) *out = narrow<T>(result);
    }
  }

  // Applies the staged tokens from position `first` on, one at a time, and stores the state once it is settled.
  template <bool kWhole, int kTokens>
  SAMEBITS_DEVICE void apply_each(const DeltaParams& p, const StagedTokens<kColumns, kTokens>& staged, int first,
                                  Row (&state)[kColumns], T*& out) const {
#pragma unroll 1
    for (int position = first; position < lesser(first + kTokens, tokens.end); out += p.out.row_stride) {
      const float result = Token<kColumns>(staged, position - first).apply(state);
      if (has_output && position >= tokens.first) *out = narrow<T>(result);
      if (++position != tokens.settled || sequence.slot < 0) continue;
      for_state<kWhole>(p, state, [](const Chunk<float>& piece, float* place, int count) {
        kWhole ? void(*reinterpret_cast<Chunk<float>*>(place) = piece) : piece.store(place, count);
      });
    }
  }
};

}  // namespace samebits::cuda
