// sample and log_probs. A team of up to 8 blocks owns one row, whose 16-byte chunks are dealt round-robin to its
// threads. params/sample.h has the steps; these are the sweeps. Each reads the row again, from the cache, and ends with
// every thread of the team holding the same result, so all take the same branches.
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/sampling/team.cuh"
#include "params/sample.h"

namespace samebits::cuda {
namespace {

constexpr int kMaxThreads = 768;            // 80 registers each; with 64, sample spills
constexpr int kMinThreads = Digits::kMost;  // a thread for each digit

struct Mass {
  uint64_t total;

  SAMEBITS_DEVICE void join(const Mass& other) { total += other.total; }
};

struct Shared {
  JoinSpace<Survey> survey;
  JoinSpace<Mass> mass;
  JoinSpace<Winner> winner;
  int counts[2][Digits::kMost];  // by turns, like JoinSpace::block
  int warp_counts[Digits::kMost / kWarp];
  Digit digit;
  uint32_t sink;
};

template <class T>
class RowSweeps {
 public:
  SAMEBITS_DEVICE RowSweeps(const LogitRows& in, int64_t row, const Team& team, Shared& shared)
      : logits_(in.logits.row<T>(row)),
        ids_(in.token_ids.of(row)),
        ranking_(in.ranking),
        width_(in.width),
        team_(team),
        shared_(shared) {}

  SAMEBITS_DEVICE float logit(int64_t column) const { return widen(logits_[column]); }

  SAMEBITS_DEVICE Survey survey() {
    Survey survey{};
    sweep(-INFINITY, [&](float logit, int id) { survey.add(logit, id); });
    return join_team(team_, shared_.survey, next_turn(), survey);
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
    sweep(ranking_.least_logit(floor), [&](float logit, int id) {
      if (floor == 0 || ranking_.rank(logit, id) >= floor)
        mass.total += __float2ull_rz(exp2_approx(scale(logit) * kLog2E) * kWeightOfOne);
    });
    return join_team(team_, shared_.mass, next_turn(), mass).total;
  }

  SAMEBITS_DEVICE Winner race(const Race& race, Rank floor) {
    Winner winner = race.favourite;
    sweep(ranking_.least_logit(floor), [&](float logit, int id) { race.enter(winner, logit, id, floor); });
    return join_team(team_, shared_.winner, next_turn(), winner);
  }

 private:
  SAMEBITS_DEVICE int next_turn() { return turn_ ^= 1; }

  // Calls body(logit, id) for this thread's columns, less those whose logit is below `least`. The loops stay rolled:
  // a thread has about 20 columns, so unrolled code would be fetched to run once.
  template <class Body>
  SAMEBITS_DEVICE void sweep(float least, Body body) const {
    constexpr int kStep = 16 / sizeof(T), kPerWord = 4 / sizeof(T);
    struct Word {
      T values[kPerWord];
    };
    const auto load = [&](int first) { return bit_cast<uint4>(Chunk<T>::load(logits_ + first, width_ - first)); };
    const int stride = team_.blocks * blockDim.x * kStep;
    int first = (team_.member * blockDim.x + threadIdx.x) * kStep;
    uint4 next = load(first);
#pragma unroll 1
    for (; first < width_; first += stride) {
      uint4 words = next;
      next = load(first + stride);
#pragma unroll 1
      for (int column = first; column < first + kStep; column += kPerWord) {
        const Word word = bit_cast<Word>(words.x);
        words = {words.y, words.z, words.w, 0};
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) {
          if (column + i < width_) ids_.visit(widen(word.values[i]), column + i, least, body);
        }
      }
    }
  }

  const T* logits_;
  ColumnIds ids_;
  Ranking ranking_;
  int width_;
  Team team_;
  Shared& shared_;
  int turn_ = 0;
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

}  // namespace samebits::cuda
