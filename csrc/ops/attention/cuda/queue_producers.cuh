// The queue kernel's producer warps: one schedules and loads keys, one loads queries and values, and two widen float8.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/queue_tasks.cuh"
#include "ops/attention/cuda/tile_loader.cuh"

namespace samebits::cuda {

// Calls body(task, its place) for each task, and then lets the scheduler refill it.
template <class S, class Body>
SAMEBITS_DEVICE void for_each_task(QueueShared<S>& shared, const MBarrier* ready, Body body) {
#pragma unroll 1
  for (RingCursor at;; at.advance(kTaskSlots)) {
    ready[at.stage].wait(at.parity);
    Task& task = shared.tasks[at.stage];
    const auto kind = static_cast<Task::Kind>(uniform(task.kind));
    body(task, kind == Task::kWork, at);
    if (kind == Task::kStop) return;
    shared.task_barriers.emptied[at.stage].arrive_as_warp();
  }
}

template <class S, int kSide>
SAMEBITS_DEVICE void load_tiles(const AttentionParams& p, const CacheMaps& maps, const Task& task,
                                QueueShared<S>& shared, RingCursor& cursor) {
  const Pass& pass = task.pass;
  auto& ring = [&]() -> auto& {
    if constexpr (S::kFloat8)
      return shared.float8_rings[kSide];
    else
      return shared.rings[kSide];
  }();
  TileLoader<typename S::template Loaded<kSide>> loader(p, maps, pass, kSide);
  int flags = Step::kFirst | Step::kOpensRun;
#pragma unroll 1
  for (TileWalk walk(pass); !uniform(walk.done(pass));
       flags = 0, cursor.advance(S::kFloat8 ? S::kFloat8Stages : S::kStages)) {
    loader.locate(walk, task.paths, shared.sources[kSide]);
    const int tile = walk.tile;
    if (kSide == kKeys) {
      if (walk.opens_run(p, pass)) flags |= Step::kOpensRun;
      if (!pass.common.holds_tile(tile)) flags |= Step::kMasked;
      if (walk.for_one_node(pass)) flags |= Step::kMasked | Step::kOneNode | walk.node << 8;
      if (!S::kFloat8 && !loader.by_boxes()) flags |= Step::kByPieces;
    }
    walk.advance(pass);
    if (walk.done(pass)) flags |= Step::kLast;
    ring.barriers.wait_until_empty(cursor);
    if (lane_id() == 0) ring.steps[cursor.stage] = {tile, flags};
    const uint32_t target = S::kFloat8 ? shared_address(shared.float8_tiles[kSide][cursor.stage])
                                       : shared.template wide_tile<kSide>(cursor.stage);
    loader.copy(target, 0, shared.sources[kSide], ring.token_scales[S::kFloat8 ? cursor.stage : 0],
                ring.barriers.filled[cursor.stage]);
  }
}

template <class S>
SAMEBITS_DEVICE void schedule_and_load_keys(const AttentionParams& p, const CacheMaps& maps, QueueShared<S>& shared,
                                            int first_item) {
  Scheduler scheduler(p, shared.plan, first_item);
  RingCursor cursor;
#pragma unroll 1
  for (RingCursor at;; at.advance(kTaskSlots)) {
    shared.task_barriers.wait_until_empty(at);
    const Task::Kind kind = scheduler.refill(shared.tasks[at.stage], shared.tasks[at.stage ^ 1]);
    shared.task_barriers.filled[at.stage].arrive_as_warp();
    if (kind == Task::kStop) return;
    if (kind == Task::kWork) load_tiles<S, kKeys>(p, maps, shared.tasks[at.stage], shared, cursor);
  }
}

// A thread finds one row of each 32, and eight threads copy it.
template <class S>
SAMEBITS_DEVICE void load_queries(const AttentionParams& p, const Pass& pass, uint32_t target) {
  using Layout = typename S::template Wide<kKeys>;
  using T = typename S::Element;
  const Unit& unit = pass.unit;
  const int piece = lane_id() % 8, count = uniform(unit.count);
#pragma unroll 1
  for (int first = 0; first < count; first += kWarp) {
    const int folded = unit.first + lesser(first + lane_id(), count - 1);
    const T* own =
        RowIndex::of_folded(p, unit.sequence.batch, unit.sequence.first_row, pass.kv_head, folded).in<T>(p.q);
#pragma unroll 2
    for (int i = 0; i < lesser(count - first, kWarp); i += 4) {
      const int row = first + i + lane_id() / 8;
      const T* source =
          reinterpret_cast<const T*>(__shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(own), row)) + 8 * piece;
      const uint32_t place =
          target + row / kShortRowTile * Layout::kBytes + Layout::offset_of(row % kShortRowTile, piece);
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab)
        copy_async<16>(place + slab * Layout::kSlabBytes, source + 64 * slab, 64 * slab + 8 * piece >= p.cache.k.width);
    }
  }
}

template <class S>
SAMEBITS_DEVICE void load_queries_and_values(const AttentionParams& p, const CacheMaps& maps, QueueShared<S>& shared) {
  RingCursor cursor;
  for_each_task(shared, shared.task_barriers.filled, [&](const Task& task, bool works, RingCursor at) {
    if (works) {
      RingCursor next = at;
      next.advance(kTaskSlots);
      if (S::kQuerySlots == 1) shared.task_barriers.wait_until_empty(next);  // the task before this one has ended
      load_queries<S>(p, task.pass, shared.queries(at.stage, 0));
    }
    shared.queries_loaded[at.stage].arrive_as_warp();
    shared.queries_loaded[at.stage].arrive_after_copies();
    if (works) load_tiles<S, kValues>(p, maps, task, shared, cursor);
  });
}

// A thread widens two of the tile's rows. A value's token scale is applied here, because in float16 weights it could
// underflow.
template <class S, bool kScales>
SAMEBITS_DEVICE void widen_tile(uint32_t target, uint32_t source, const float* scales) {
  using T = typename S::Element;
  using From = typename S::template Loaded<kKeys>;
  using To = typename S::template Wide<kKeys>;
  constexpr int kBatch = 4;  // pieces, which fill one row of a slab
#pragma unroll 1
  for (int i = 0; i < 2 * To::kSlabs; ++i) {
    const int key = i % 2 * kWarp + lane_id(), slab = i / 2;
    const uint32_t from = source + From::offset_of(key, kBatch * slab),
                   to = target + To::offset_of(key, 2 * kBatch * slab);
    const float scale = kScales ? scales[key] : 1;
    uint4 pieces[kBatch];
#pragma unroll
    for (int piece = 0; piece < kBatch; ++piece) pieces[piece] = load_shared_16(From::moved(from, 0, piece));
#pragma unroll
    for (int half_piece = 0; half_piece < 2 * kBatch; ++half_piece) {
      const uint4 piece = pieces[half_piece / 2];
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 2; ++w) {
        const uint32_t bytes = half_piece % 2 ? (w ? piece.w : piece.z) : (w ? piece.y : piece.x);
        words[2 * w] = kScales ? scale_half_pair<T>(widen_float8_pair<half, 0, 1>(bytes), scale, scale)
                               : widen_float8_pair<T, 0, 1>(bytes);
        words[2 * w + 1] = kScales ? scale_half_pair<T>(widen_float8_pair<half, 2, 3>(bytes), scale, scale)
                                   : widen_float8_pair<T, 2, 3>(bytes);
      }
      store_shared_16(To::moved(to, 0, half_piece), words);
    }
  }
}

template <class S>
SAMEBITS_DEVICE void widen_tiles(const AttentionParams& p, QueueShared<S>& shared, int side) {
  static_assert(S::kKeyDim == S::kValueDim);
  auto& from = shared.float8_rings[side];
  auto& to = shared.rings[side];
  const bool token_scales = (side == kKeys ? p.cache.k : p.cache.v).token_scales;
  RingCursor reading, writing;
  for_each_task(shared, shared.task_barriers.filled, [&](const Task&, bool works, RingCursor) {
#pragma unroll 1
    for (bool more = works; more; reading.advance(S::kFloat8Stages), writing.advance(S::kStages)) {
      from.barriers.wait_until_filled(reading);
      to.barriers.wait_until_empty(writing);
      const Step step = from.steps[reading.stage];
      const float* scales = from.token_scales[reading.stage];
      const uint32_t source = shared_address(shared.float8_tiles[side][reading.stage]);
      const uint32_t target = side == kKeys ? shared.template wide_tile<kKeys>(writing.stage)
                                            : shared.template wide_tile<kValues>(writing.stage);
      token_scales&& side == kValues ? widen_tile<S, true>(target, source, scales)
                                     : widen_tile<S, false>(target, source, scales);
      if (token_scales && side == kKeys)
        reinterpret_cast<float2*>(to.token_scales[writing.stage])[lane_id()] =
            reinterpret_cast<const float2*>(scales)[lane_id()];
      if (lane_id() == 0) to.steps[writing.stage] = step;
      fence_async_proxy();
      to.barriers.filled[writing.stage].arrive_as_warp();
      from.barriers.emptied[reading.stage].arrive_as_warp();
      more = !uniform(step.has(Step::kLast));
    }
  });
}

}  // namespace samebits::cuda
