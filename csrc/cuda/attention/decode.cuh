// attention's decode kernel, for any device from SM80 on and any options.
//
// A block owns one work item: up to 32 folded rows of one KV head, and a range of lanes. Four warps share each set of
// rows. In a step (decode_step.cuh) each scores 16 of the tile's 64 keys, they agree on the maxima, and each then
// accumulates a quarter of the value columns. params/attention.h has the order of sums.
#pragma once

#include "cuda/attention/decode_step.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/output.cuh"
#include "cuda/attention/work_item.cuh"

namespace samebits::cuda {

template <class S>
class DecodeBlock {
 public:
  SAMEBITS_DEVICE DecodeBlock(const AttentionParams& p, const WorkItem& item, DecodeShared<S>& shared)
      : p_(p), item_(item), shared_(shared) {}

  // While the kernel in front drains, the memory bus is idle. Its lengths may be stale, but L2 is only given a hint.
  SAMEBITS_DEVICE void prefetch() {
    Unit unit = item_.unit;
    unit.sequence.tree = false;
    const Pass pass = pass_for(unit);
    PanelLoader<S>(p_, pass, shared_).prefetch(64 * 1024 / (2 * S::kPanels * S::kPanelBytes));
  }

  // A masked key still enters the product with a weight of 0, so a NaN or an infinity in one row's values shows as NaN
  // in rows that do not see it. That is rare: run the rows together, and only on a NaN run each query row alone.
  SAMEBITS_DEVICE void run() {
    const Unit& unit = item_.unit;
    if (unit.sequence.tree) load_paths();
    Unit rows = unit;
    for (bool alone = false;; alone = true) {
      const bool saw_nan = run_pass(pass_for(rows));
      if (!alone && unit.first_query(p_.group) == unit.last_query(p_.group)) return;
      if (!__syncthreads_or(alone || saw_nan)) return;
      if (alone) rows.first += rows.count;
      rows.count = lesser(p_.group - rows.first % p_.group, unit.first + unit.count - rows.first);
      if (rows.count == 0) return;
    }
  }

 private:
  using T = typename S::Element;
  using State = DecodeState<S>;

  SAMEBITS_DEVICE Pass pass_for(const Unit& rows) const {
    return {p_, rows, item_.kv_head, item_.share.lane_begin, item_.share.lane_end, shared_.paths};
  }

  SAMEBITS_DEVICE RowIndex index_of(const Unit& rows, int row) const {
    return RowIndex::of_folded(p_, rows.sequence.batch, rows.sequence.first_row, item_.kv_head, rows.first + row);
  }

  SAMEBITS_DEVICE void load_paths() {
    const Sequence& sequence = item_.unit.sequence;
    const int node = threadIdx.x;
    int* parents = shared_.schedule_scratch;
    if (node < sequence.rows)
      parents[node] = clamp_to_int(p_.parents.at(sequence.batch, sequence.first_row + node), -1, kMaxTreeNodes);
    __syncthreads();
    if (node < sequence.rows) shared_.paths[node] = path_mask(node, [&](int child) { return parents[child]; });
    __syncthreads();
  }

  // Rows past the last real one repeat it, and are never stored.
  SAMEBITS_DEVICE void load_queries(const Unit& rows) {
    constexpr int kPieces = S::kHeadDim * sizeof(T) / 16, kThreadsPerRow = S::kThreads / S::kRows;
    const int row = threadIdx.x / kThreadsPerRow;
    const RowIndex index = index_of(rows, lesser(row, rows.count - 1));
    const char* source = reinterpret_cast<const char*>(index.in<T>(p_.q));
    with_piece_copier(p_.aligned, [&](auto copy) {
      for (int offset = threadIdx.x % kThreadsPerRow * 16; offset < kPieces * 16; offset += kThreadsPerRow * 16) {
        copy(shared_address(shared_.q[row] + offset), source + offset,
             piece_bytes(p_.cache.head_dim * sizeof(T), offset));
      }
    });
    if (threadIdx.x % kThreadsPerRow != 0) return;
    const int query = index.row - rows.sequence.first_row;
    shared_.rows[row] = {
        query, rows.sequence.tree ? __popcll(shared_.paths[query]) - 1 : query,
        p_.alibi_slopes ? *p_.alibi_slopes.row<float>(rows.sequence.index, index.head, 0) * kLog2e : 0};
  }

  // Returns whether this thread stored a NaN.
  SAMEBITS_DEVICE bool run_pass(const Pass& pass) {
    TileWalk walk(pass, p_.launch.lanes);
    PanelLoader<S> loader(p_, pass, shared_);
    if (!walk.done(pass)) {
      load_queries(pass.unit);
      loader.fill();
    }
    DecodeStep<S> step(p_, pass, shared_, loader);
    State total;
    total.clear();
    bool saw_nan = false;
    for (int lane = pass.lane_begin; lane < pass.lane_end; ++lane) {
      if (walk.lane == lane) {
        State chain;
        chain.clear();
        for (; walk.lane == lane; walk.advance(pass, p_.launch.lanes)) step.run(chain, walk);
        total.fold_in(chain);
      }
      // The fold goes left to right, so only the block that starts at lane 0 may join its lanes before they are stored.
      if (item_.share.slot >= 0 && (pass.lane_begin > 0 || lane + 1 == pass.lane_end)) {
        saw_nan |= store_partial(pass.unit, total, lane);
        total.clear();
      }
    }
    return item_.share.slot >= 0 ? saw_nan : store_output(pass.unit, total);
  }

  // Calls store(column, value) for the thread's values of one row, and returns whether any is NaN.
  template <class Store>
  SAMEBITS_DEVICE static bool store_values(const State& state, int f, int odd, Store store) {
    bool saw_nan = false;
#pragma unroll
    for (int i = 0; i < 2 * State::kValueFragments; ++i) {
      const int c = i / 2, second = i % 2;
      const float value = state.fragments[c][f][2 * second + odd];
      saw_nan |= value != value;
      store(c / S::kPanelFragments * S::kPanelColumns + Products<S>::column_of(c % S::kPanelFragments, second), value);
    }
    return saw_nan;
  }

  SAMEBITS_DEVICE static bool leads_its_rows() { return S::quarter() == 0 && lane_id() < 4; }

  SAMEBITS_DEVICE bool store_partial(const Unit& rows, const State& state, int lane) const {
    const PartialPool& pool = p_.launch.pool;
    float* partials = pool.partial(item_.share.slot, item_.kv_head, lane, rows.first - item_.unit.first);
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      if (S::row_of(f, odd) >= rows.count) return;
      float* partial = partials + S::row_of(f, odd) * pool.row_floats();
      saw_nan |= store_values(state, f, odd, [&](int column, float value) {
        if (column < pool.columns) partial[column] = value;
      });
      if (leads_its_rows()) *reinterpret_cast<float2*>(partial + pool.columns) = {state.max[f][odd], state.sum(f, odd)};
    });
    return saw_nan;
  }

  SAMEBITS_DEVICE bool store_output(const Unit& rows, const State& state) const {
    bool saw_nan = false;
    State::for_each_row([&](int f, int odd) {
      if (S::row_of(f, odd) >= rows.count) return;
      const OutputRow<T> out(p_, index_of(rows, S::row_of(f, odd)), item_.kv_head, state.max[f][odd],
                             state.sum(f, odd));
      saw_nan |= store_values(state, f, odd, [&](int column, float value) { out.store(column, value); });
      if (leads_its_rows()) out.store_lse();
    });
    return saw_nan;
  }

  const AttentionParams& p_;
  const WorkItem& item_;
  DecodeShared<S>& shared_;
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, 2) decode_kernel(const __grid_constant__ AttentionParams p) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<DecodeShared<S>*>(memory);
  let_next_kernel_start();

  // The first wave looks for its work twice: early, to prefetch, and again once the lengths are final.
  WorkItem item;
#pragma unroll 1
  for (bool early = kStartsEarly && p.aligned && blockIdx.x < p.launch.resident_blocks;; early = false) {
    if (!early) wait_for_earlier_kernels();
    item = find_work_item(p, S::kRows, shared.schedule_scratch);
    if (!early) break;
    if (item.unit.count > 0) DecodeBlock<S>(p, item, shared).prefetch();
  }
  write_directory(p, item);
  if (item.unit.count > 0) DecodeBlock<S>(p, item, shared).run();
  clear_unowned_rows<typename S::Element>(p);
}

// Steps the template arguments up to the plan's head bucket and row tile.
template <class T, class Stored, int kHeadBucket = 64, int kRowTile = 8>
void launch_decode_instance(const Backend& backend, const AttentionParams& p) {
  if constexpr (kRowTile == 8 && kHeadBucket < kMaxHeadDim) {
    if (p.cache.head_dim > kHeadBucket) return launch_decode_instance<T, Stored, 2 * kHeadBucket, 8>(backend, p);
  }
  if constexpr (kRowTile < max_row_tile(kHeadBucket, sizeof(T) == 4)) {
    if (p.launch.row_tile > kRowTile) return launch_decode_instance<T, Stored, kHeadBucket, 2 * kRowTile>(backend, p);
  }
  using S = DecodeShape<T, Stored, kHeadBucket, kRowTile>;
  static_assert(sizeof(DecodeShared<S>) <= kAttentionSharedBytes && S::kStages >= 3);
  // With no sequences there are no blocks, yet there may be unowned rows to clear.
  launch_kernel<decode_kernel<S>>("attention", backend,
                                  {greater(p.launch.blocks, 1), S::kThreads, sizeof(DecodeShared<S>)}, p);
}

template <class T, class Stored>
void launch_decode(const Backend& backend, const AttentionParams& p) {
  launch_decode_instance<T, Stored>(backend, p);
}

}  // namespace samebits::cuda
