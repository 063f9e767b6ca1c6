// The queue kernel's producer warps: one schedules and loads keys, one loads queries and values, and two spare ones
// prefetch, and widen float8.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/queue_tasks.cuh"
#include "ops/attention/cuda/tile_loader.cuh"

namespace samebits::cuda {

template <class S, int kSide>
SAMEBITS_DEVICE void load_tiles(const AttentionParams& p, const CacheMaps& maps, const Task& task,
                                QueueShared<S>& shared, RingCursor& cursor) {
  using Layout = typename S::template Loaded<kSide>;
  const auto ring_of = [&](auto& state) {
    constexpr int kInFlight = lesser(greater(kBytesInFlight / Layout::kBytes, 2), S::loaded_stages(kSide));
    return PanelRing{state.barriers.filled, state.barriers.emptied,  shared.template loaded_panel<kSide>(0),
                     Layout::kBytes,        S::loaded_stages(kSide), kInFlight,
                     state.token_scales[0]};
  };
  const bool halved = kSide == kValues && S::kHalves > 1;
  TileLoader<Layout>(p, maps, task.item.pass, kSide, shared.loaders[kSide])
      .run(S::kFloat8 ? ring_of(shared.float8[kSide]) : ring_of(shared.wide[kSide]), cursor,
           halved ? greater(uniform(task.item.value_half), 0) : 0, halved ? task.value_panels<S>() : 1, task.paths);
}

template <class S>
SAMEBITS_DEVICE void schedule_and_load_keys(const AttentionParams& p, const CacheMaps& maps, QueueShared<S>& shared) {
  Scheduler scheduler(p);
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

// By a spare warp, before the plan is there: asks L2 for a few tiles, from lengths that may still change. Any tile of
// the call will do, since L2 keeps it while others stream past, and the memory bus would be idle until the first items.
template <class S>
SAMEBITS_DEVICE void prefetch_tiles(const AttentionParams& p, const CacheMaps& maps, int side) {
  using Layout = typename S::template Loaded<kKeys>;
  const int keys = lesser(kBytesInFlight / Layout::kRowBytes, kWarp * maps.box_keys);
  if (p.sequences == 0 || lane_id() * maps.box_keys >= keys) return;
  const unsigned job = static_cast<int>(blockIdx.x) / p.cache.heads, turn = job / p.sequences;
  const Sequence s = read_sequence(p, job % p.sequences);
  const KeyRange seen = visible_keys(p, s, 0, s.rows - 1);
  const int position = seen.begin + turn * keys + lane_id() * maps.box_keys;
  if (s.rows == 0 || position >= seen.end) return;
  const Place place = p.cache.place_of(s.index, s.start + position);
#pragma unroll 1
  for (int byte = 0; byte < (side == kKeys ? p.cache.k : p.cache.v).width * sizeof(typename S::Stored);
       byte += Layout::kSlabRowBytes)
    prefetch_box(maps.sides[side], byte, place.offset, static_cast<int>(blockIdx.x) % p.cache.heads,
                 place.page * maps.page_step);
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
#pragma unroll
    for (int i = 0; i < kWarp; i += 4) {
      const int row = first + i + lane_id() / 8;
      const T* source =
          reinterpret_cast<const T*>(__shfl_sync(kFullMask, reinterpret_cast<uintptr_t>(own), row)) + 8 * piece;
      const uint32_t place =
          target + row / kShortRowTile * Layout::kBytes + Layout::offset_of(row % kShortRowTile, piece);
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab)
        copy_async_if(row < count, place + slab * Layout::kSlabBytes, source + 64 * slab,
                      64 * slab + 8 * piece >= p.cache.k.width);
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
      load_queries<S>(p, task.item.pass, shared.queries(at.stage, 0));
    }
    shared.queries_loaded[at.stage].arrive_as_warp();
    shared.queries_loaded[at.stage].arrive_after_copies();
    if (works) load_tiles<S, kValues>(p, maps, task, shared, cursor);
  });
}

// A thread widens two of the tile's rows. A value's token scale is applied here, because in float16 weights it could
// underflow.
template <class S, int kSide, bool kScales>
SAMEBITS_DEVICE void widen_panel(uint32_t target, uint32_t source, const float* scales) {
  using T = typename S::Element;
  using From = typename S::template Loaded<kSide>;
  using To = typename S::template Wide<kSide>;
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

template <class S, int kSide>
SAMEBITS_DEVICE void widen_tiles(const AttentionParams& p, QueueShared<S>& shared) {
  auto& from = shared.float8[kSide];
  auto& to = shared.wide[kSide];
  const bool token_scales = (kSide == kKeys ? p.cache.k : p.cache.v).token_scales;
  RingCursor reading, writing;
  for_each_task(shared, shared.task_barriers.filled, [&](const Task& task, bool works, RingCursor) {
    if (!works) return;
#pragma unroll 1
    for (int panels = uniform(task.item.pass.steps()) * (kSide == kKeys ? 1 : task.value_panels<S>()); panels > 0;
         --panels) {
      from.barriers.wait_until_filled(reading);
      to.barriers.wait_until_empty(writing);
      const float* scales = from.token_scales[reading.stage];
      const uint32_t source = shared.template loaded_panel<kSide>(reading.stage),
                     target = shared.template wide_panel<kSide>(writing.stage);
      kSide == kValues&& token_scales ? widen_panel<S, kSide, true>(target, source, scales)
                                      : widen_panel<S, kSide, false>(target, source, scales);
      if (kSide == kKeys && token_scales)
        reinterpret_cast<float2*>(to.token_scales[writing.stage])[lane_id()] =
            reinterpret_cast<const float2*>(scales)[lane_id()];
      fence_async_proxy();
      to.barriers.filled[writing.stage].arrive_as_warp();
      from.barriers.emptied[reading.stage].arrive_as_warp();
      reading.advance(S::loaded_stages(kSide)), writing.advance(S::wide_stages(kSide));
    }
  });
}

}  // namespace samebits::cuda
