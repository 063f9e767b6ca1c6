// sample, log_probs and top_tokens. A team of up to 8 blocks owns one row. ops/sampling/params.h has the steps; these
// are the sweeps. Each ends with every thread of the team holding the same result, so all take the same branches. top-k
// first narrows the row to a few hundred survivors, and the sweeps after it read only those.
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"
#include "ops/sampling/cuda/own_columns.cuh"
#include "ops/sampling/params.h"

namespace samebits::cuda {
namespace {

constexpr int kMaxThreads = 512;            // 128 registers each; with 80, sample spills
constexpr int kMinThreads = Digits::kMost;  // a thread for each digit

struct Mass {
  uint64_t total;

  SAMEBITS_DEVICE void join(const Mass& other) { total += other.total; }
};

struct Highest {
  Rank rank;

  SAMEBITS_DEVICE void join(const Highest& other) { rank = greater(rank, other.rank); }
};

struct Shared {
  JoinSpace<Survey> survey;
  JoinSpace<Highest> highest;
  JoinSpace<Mass> mass;
  JoinSpace<Winner> winner;
  int counts[2][Digits::kMost];  // by turns, like JoinSpace::block
  int warp_counts[Digits::kMost / kWarp];
  Digit digit;
  struct {
    float logit;
    int id;
  } survivors[kMaxThreads];
  int survivor_count;
  uint32_t sink;
};

template <class T>
class RowSweeps {
 public:
  SAMEBITS_DEVICE RowSweeps(const LogitRows& in, int64_t row, const Team& team, Shared& shared)
      : columns_(in.logits.row<T>(row), in.width, team),
        ids_(in.token_ids.of(row)),
        ranking_(in.ranking),
        team_(team),
        shared_(shared) {}

  SAMEBITS_DEVICE float logit(int64_t column) const { return columns_.logit(column); }

  SAMEBITS_DEVICE Survey survey() {
    if (!ids_.data) own_max_ = columns_.max();
    const float max = warp_max(own_max_);
    Survey survey{};
    sweep(max < INFINITY ? max : -INFINITY, [&](float logit, int id) { survey.add(logit, id); });
    return join_team(team_, shared_.survey, next_turn(), survey);
  }

  // Cuts the team into `wanted` or more groups of threads. Each group has a logit at or above the least of their
  // maxima.
  SAMEBITS_DEVICE Rank bound(int wanted) {
    const int threads = team_.blocks * blockDim.x;
    if (ids_.data || wanted > threads) return 0;
    float max = own_max_;
    for (int gap = 1; gap < kWarp && 2 * gap * wanted <= threads; gap *= 2)
      max = fmaxf(max, __shfl_xor_sync(kFullMask, max, gap));
    const Rank rank = max > -INFINITY ? ranking_.rank(max, 0) - ranking_.id_mask() : 0;
    if (threadIdx.x == 0) shared_.survivor_count = 0;
    const Rank bound = ~join_team(team_, shared_.highest, next_turn(), Highest{~rank}).rank;  // the least
    if (bound != 0) gather_survivors(ranking_.least_logit(bound));
    return bound;
  }

  SAMEBITS_DEVICE Digit find_digit(const Digits& digits, int wanted) {
    int* counts = shared_.counts[next_turn()];
    const bool has_digit = threadIdx.x < Digits::kMost;
    const int value = Digits::kMost - 1 - static_cast<int>(threadIdx.x);
    if (has_digit) counts[value] = 0;
    __syncthreads();
    sweep(ranking_.least_logit(digits.floor), [&](float logit, int id) {
      const uint64_t digit = digits.of(ranking_.rank(logit, id));
      if (digit < static_cast<uint64_t>(digits.count)) atomicAdd(counts + static_cast<int>(digit), 1);
    });
    team_.meet();

    int within = 0, through = 0;  // `through` counts this digit and all higher ones
    if (has_digit) {
#pragma unroll
      for (int other = 0; other < kMaxTeamBlocks; ++other) {
        if (other < team_.blocks) within += team_.read(counts[value], other);
      }
      through = warp_running_sum(within);
      if (lane_id() == kWarp - 1) shared_.warp_counts[warp_id()] = through;
    }
    __syncthreads();
    if (has_digit) {
      for (int warp = 0; warp < warp_id(); ++warp) through += shared_.warp_counts[warp];
      const int above = through - within;
      if (above < wanted && (through >= wanted || value == 0)) shared_.digit = {value, above, within};
    }
    __syncthreads();
    return shared_.digit;
  }

  SAMEBITS_DEVICE uint64_t mass(const Scale& scale, Rank floor) {
    Mass mass{};
    const auto add = [&](float logit, int id) {
      const uint64_t weight = __float2ull_rz(exp2_approx(scale(logit) * kLog2e) * kWeightOfOne);
      mass.total += floor == 0 || ranking_.rank(logit, id) >= floor ? weight : 0;
    };
    ids_.data || survivors_ >= 0 ? sweep(ranking_.least_logit(floor), add) : columns_.for_each(add);
    return join_team(team_, shared_.mass, next_turn(), mass).total;
  }

  SAMEBITS_DEVICE Winner race(const Race& race, Rank floor) {
    Winner winner = race.favourite;
    sweep(
        ranking_.least_logit(floor), [&](float logit, int id) { return race.may_beat(winner, logit, id); },
        [&](float logit, int id) { race.enter(winner, logit, id, floor); });
    return join_team(team_, shared_.winner, next_turn(), winner);
  }

  SAMEBITS_DEVICE Rank best_below(Rank ceiling, Rank floor) {
    Highest best{};
    sweep(ranking_.least_logit(floor), [&](float logit, int id) {
      if (const Rank rank = ranking_.rank(logit, id); rank < ceiling) best.join({rank});
    });
    return join_team(team_, shared_.highest, next_turn(), best).rank;
  }

 private:
  SAMEBITS_DEVICE int next_turn() { return turn_ ^= 1; }

  // If this block's columns from `least` up are few enough, deals them out, one to a thread, for all later sweeps.
  SAMEBITS_DEVICE void gather_survivors(float least) {
    sweep(least, [&](float logit, int id) {
      if (const int place = atomicAdd(&shared_.survivor_count, 1); place < kMaxThreads)
        shared_.survivors[place] = {logit, id};
    });
    __syncthreads();
    if (shared_.survivor_count <= blockDim.x) survivors_ = shared_.survivor_count;
  }

  template <class Body>
  SAMEBITS_DEVICE void sweep(float least, Body body) const {
    sweep(least, [](float, int) { return true; }, body);
  }

  // Calls body(logit, id) for this thread's columns. It may leave out those whose logit is below `least`, and those for
  // which matters(logit, id) is false.
  template <class Filter, class Body>
  SAMEBITS_DEVICE void sweep(float least, Filter matters, Body body) const {
    if (survivors_ >= 0) {
      if (threadIdx.x < survivors_) body(shared_.survivors[threadIdx.x].logit, shared_.survivors[threadIdx.x].id);
    } else if (!(own_max_ < least)) {
      columns_.for_each_chosen(
          [&](float logit, int column) { return !(logit < least) && (ids_.data || matters(logit, column)); },
          [&](float logit, int column) { ids_.visit(logit, column, least, body); });
    }
  }

  OwnColumns<T> columns_;
  ColumnIds ids_;
  Ranking ranking_;
  Team team_;
  Shared& shared_;
  int turn_ = 0;
  int survivors_ = -1;        // negative until they are gathered
  float own_max_ = INFINITY;  // of this thread's columns, or NaN; unknown with token_ids, which may be padding
};

template <class T, class Params>
__global__ void __launch_bounds__(kMaxThreads, 1) row_kernel(const __grid_constant__ Params p, int team_blocks) {
  __shared__ Shared shared;
  const Team team{team_blocks, static_cast<int>(blockIdx.x % team_blocks)};
  const int64_t row = blockIdx.x / team_blocks;
  RowSweeps<T> sweeps(p.in, row, team, shared);
  touch_arguments(p, shared.sink);
  take_turn();

  if constexpr (std::is_same_v<Params, SampleParams>) {
    const int token = p.token(row, sweeps);
    if (team.member == 0 && threadIdx.x == 0) *p.out.template row<int32_t>(row) = token;
  } else if constexpr (std::is_same_v<Params, TopTokensParams>) {
    p.list(row, sweeps, team.member == 0 && threadIdx.x == 0);
  } else {
    p.store(row, p.normalizer(row, sweeps), team.member * blockDim.x + threadIdx.x, team.blocks * blockDim.x,
            [&](int64_t id) { return sweeps.logit(id); });
  }
  team.meet();  // the others may still be reading this block's shared memory
}

template <class Params>
void launch_rows(const char* op, const Backend& backend, const Params& p) {
  // A larger team pays while it finds idle SMs, and while each of its threads still has a chunk.
  const int chunks = ceil_div(p.in.width, 8);
  int blocks = 1;
  while (backend.dependent_launch && blocks < kMaxTeamBlocks && 2 * blocks * p.in.rows <= backend.sm_count &&
         blocks * kMaxThreads < chunks) {
    blocks *= 2;
  }
  const int threads = round_up(clamp_to_int(ceil_div(chunks, blocks), kMinThreads, kMaxThreads), kWarp);
  const Grid grid{p.in.rows * blocks, threads, 0, Carveout::kAsNeeded, blocks};
  with_element(p.in.dtype, [&](auto element) {
    launch_kernel<row_kernel<decltype(element), Params>>(op, backend, grid, p, blocks);
  });
}

}  // namespace

void launch(const Backend& backend, const SampleParams& p) { launch_rows("sample", backend, p); }

void launch(const Backend& backend, const LogProbsParams& p) { launch_rows("log_probs", backend, p); }

void launch(const Backend& backend, const TopTokensParams& p) { launch_rows("top_tokens", backend, p); }

}  // namespace samebits::cuda
