// rope_kv_write for many rows. A block owns one token, or a part of its heads, and works out the angles once. A thread
// owns the same 8 columns of every few heads, and starts to copy them all into shared memory before it uses any.
#include "core/cuda/launch.cuh"
#include "ops/cache/cuda/head_steps.cuh"
#include "ops/cache/cuda/rope_kv_write_bulk.h"

namespace samebits::cuda {
namespace {

constexpr int kFewTokens = 64;  // up to here the time is latency, and a warp for each head has the shorter path
constexpr int kMaxWidth = kWarp * kColumns;
constexpr int kMaxThreads = 128;
constexpr int kChunkBytes = 16;

// HeadRows in bytes, with strides that one instruction multiplies.
struct ByteRows {
  char* data;
  int64_t batch_stride;
  uint32_t head_stride, row_stride;
  uint32_t chunk_bytes;  // of 8 columns

  static bool can_hold(const HeadRows& rows, int width, DType dtype) {
    const int bytes = element_bytes(dtype);
    return width > 0 && width <= kMaxWidth && reinterpret_cast<uintptr_t>(rows.data) % (kColumns * bytes) == 0 &&
           (width | rows.batch_stride | rows.head_stride | rows.row_stride) % kColumns == 0 &&
           static_cast<uint64_t>(rows.head_stride | rows.row_stride) <= UINT32_MAX / bytes;
  }
  static ByteRows of(const HeadRows& rows, DType dtype) {
    const uint32_t bytes = element_bytes(dtype);
    return {static_cast<char*>(rows.data), rows.batch_stride * bytes, static_cast<uint32_t>(rows.head_stride * bytes),
            static_cast<uint32_t>(rows.row_stride * bytes), kColumns * bytes};
  }
  SAMEBITS_DEVICE char* at(uint32_t batch, uint32_t head, uint32_t row, uint32_t chunk) const {
    return data + batch * batch_stride + uint64_t{row} * row_stride + uint64_t{head} * head_stride +
           chunk * chunk_bytes;
  }
};

// How the heads of q, k or v are dealt to blocks and threads.
struct Deal {
  ByteRows source, target;
  int heads, head_chunks;
  int group_bits;  // a head has 2^group_bits threads
  int heads_per_block;

  static Deal of(const ByteRows& source, const ByteRows& target, int64_t heads, int width) {
    int group_bits = 0;
    while (kColumns << group_bits < width) ++group_bits;
    return {source, target, static_cast<int>(heads), width / kColumns, group_bits, static_cast<int>(heads)};
  }
  SAMEBITS_INLINE int64_t staged_chunks() const { return int64_t{heads_per_block} << group_bits; }
};

struct Plan {
  Deal q, k, v;
  Divisor rows;
  int part_bits;  // a token has 2^part_bits blocks

  int64_t staged_chunks() const { return q.staged_chunks() + k.staged_chunks() + v.staged_chunks(); }
  void halve_blocks() {
    ++part_bits;
    for (Deal* deal : {&q, &k, &v}) deal->heads_per_block = ceil_div(deal->heads_per_block, 2);
  }
};

// A thread's share of q, k or v. It reads back only the chunks that it copied, so they need no barrier.
template <class T>
struct Share {
  const Deal& deal;
  int part;
  uint32_t staged;  // the address of its first chunk

  SAMEBITS_DEVICE int group() const { return 1 << deal.group_bits; }
  SAMEBITS_DEVICE int chunk() const { return threadIdx.x & (group() - 1); }
  SAMEBITS_DEVICE int first_head() const { return part * deal.heads_per_block + (threadIdx.x >> deal.group_bits); }
  SAMEBITS_DEVICE uint32_t head_step() const { return blockDim.x >> deal.group_bits; }
  SAMEBITS_DEVICE int end_head() const {
    return chunk() < deal.head_chunks ? lesser(deal.heads, (part + 1) * deal.heads_per_block) : 0;
  }
  SAMEBITS_DEVICE Share followed_by(const Deal& next) const {
    return {next, part, staged + static_cast<uint32_t>(deal.staged_chunks()) * kChunkBytes};
  }

  SAMEBITS_DEVICE void start_copies(int batch, int row) const {
    const char* source = deal.source.at(batch, first_head(), row, chunk());
    uint32_t address = staged;
#pragma unroll 1
    for (int head = first_head(); head < end_head(); head += head_step()) {
      copy_async<kChunkBytes>(address, source);
      address += blockDim.x * kChunkBytes, source += uint64_t{head_step()} * deal.source.head_stride;
    }
  }

  // Calls body(values, active, head, target) with the whole warp. A thread that is not active has zeros.
  template <class Body>
  SAMEBITS_DEVICE void for_each_head(Place place, Body body) const {
    char* target = deal.target.at(place.page, first_head(), place.offset, chunk());
    uint32_t address = staged;
    const int end = end_head();
#pragma unroll 1
    for (int head = first_head(); __any_sync(kFullMask, head < end); head += head_step()) {
      body(Packed<T>{head < end ? load_shared_16(address) : uint4{}}, head < end, head, target);
      address += blockDim.x * kChunkBytes, target += uint64_t{head_step()} * deal.target.head_stride;
    }
  }
};

// The sequence that owns a ragged row, or -1. The warp tries 32 offsets at once, since each try is a trip to memory.
// Ends, and stays in range, even if they are not sorted.
SAMEBITS_DEVICE int find_sequence(const KvWriteParams& p, int row) {
  int low = 0, high = p.sequences + 1;  // offsets before `low` are at most `row`; those from `high` on are above it
  while (low < high) {
    const int step = ceil_div(high - low, kWarp), tried = low + (lane_id() + 1) * step - 1;
    low += step * __popc(__ballot_sync(kFullMask, tried < high && p.row_offsets.at(tried) <= row));
    high = lesser(high, low + step - 1);
  }
  return low <= p.sequences ? low - 1 : -1;
}

// KvWriteParams::destination(), by a whole warp and without waiting for the block table.
SAMEBITS_DEVICE PendingPlace look_up(const KvWriteParams& p, int batch, int row) {
  const IndexWords index = p.slots ? p.slots.words_at(batch, row) : p.positions.fetch(batch, row);
  const int sequence = p.row_offsets ? find_sequence(p, row) : batch;
  if (sequence < 0) return {};
  if (p.slots) {
    const Place place = p.cache.place_in_pool(p.slots.from(index));
    return {{static_cast<uint32_t>(place.page), 0}, place.offset};
  }
  const int64_t position = p.positions.from(index, row);  // ragged rows have a position each
  return p.cache.look_up(sequence, position >= 0 && position < p.cache.capacity ? static_cast<int>(position) : -1);
}

// A token's angles, column by column.
struct alignas(16) Angles {
  float sin[kMaxWidth], cos[kMaxWidth];

  // `frequency` is that of this thread's first pair.
  SAMEBITS_DEVICE void fill(const RopeParams& p, int64_t position, float frequency) {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) {
      const Rotation rotation = Rotation::of(p, position, pair < blockDim.x ? frequency : p.inv_freq[pair]);
      const int first = p.first_column(pair), second = p.second_column(pair);
      sin[first] = -rotation.sin, sin[second] = rotation.sin;
      cos[first] = cos[second] = rotation.cos;
    }
  }

  SAMEBITS_DEVICE ColumnTurns turns_at(const RopeParams& p, int column) const {
    const int gap = p.pairs / kColumns;
    ColumnTurns turns{{}, {}, lane_id() + (column < p.pairs ? gap : -gap), p.interleaved, column < 2 * p.pairs};
    if (turns.turned) {
      turns.sin = *reinterpret_cast<const Chunk<float, kColumns>*>(sin + column);
      turns.cos = *reinterpret_cast<const Chunk<float, kColumns>*>(cos + column);
    }
    return turns;
  }
};

SAMEBITS_DEVICE void start_weight_copy(uint4 (&staged)[kWarp], const void* weight, int chunks) {
  if (!weight || threadIdx.x >= chunks) return;
  copy_async<kChunkBytes>(shared_address(staged + threadIdx.x), static_cast<const uint4*>(weight) + threadIdx.x);
}

// for_each_head(), with each head normalised if `normed`, and turned.
template <class T, class Store>
SAMEBITS_DEVICE void turn_heads(const RopeKvWriteParams& p, const Share<T>& share, Place place,
                                const ColumnTurns& turns, bool normed, const uint4 (&weight)[kWarp], Store store) {
  Floats gains = {};
  if (normed && share.chunk() < share.deal.head_chunks) {
    Packed<T>{weight[share.chunk()]}.widen_to(gains);
#pragma unroll
    for (float& gain : gains) gain += p.weight_offset;
  }
  share.for_each_head(place, [&](Packed<T> values, bool active, int head, char* target) {
    if (normed) normalize_in_group(values, share.group(), active, gains, p.rope.head_dim, p.eps);
    turns.apply(values);
    store(values, active, head, target);
  });
}

template <class T>
SAMEBITS_DEVICE auto cache_writer(const CacheView& cache, const CacheSide& side, Place place, int group) {
  return [&cache, &side, place, group](const Packed<T>& values, bool active, int head, char* target) {
    if (cache.dtype == DType::kFloat8E4M3) {
      quantize_in_group(values, group, active, side, side.scale_address(place, head), reinterpret_cast<uint2*>(target));
    } else if (active) {
      *reinterpret_cast<uint4*>(target) = values.words;
    }
  };
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 8)
    rope_kv_write_bulk_kernel(const __grid_constant__ RopeKvWriteParams p, const __grid_constant__ Plan plan) {
  extern __shared__ uint4 staged_chunks[];
  __shared__ Angles angles;
  __shared__ uint4 q_weight[kWarp], k_weight[kWarp];
  __shared__ int found_page, found_offset;
  const CacheView& cache = p.write.cache;
  const int token = blockIdx.x >> plan.part_bits, part = blockIdx.x - (token << plan.part_bits);
  const int batch = token / plan.rows, row = token % plan.rows;
  const Share<T> q{plan.q, part, shared_address(staged_chunks + threadIdx.x)};
  const Share<T> k = q.followed_by(plan.k), v = k.followed_by(plan.v);
  const bool finds_place = threadIdx.x >= blockDim.x - kWarp;  // the first warps have the angles to work out
  take_turn();

  // The small loads go first, so that they do not queue behind the heads.
  const bool has_pair = threadIdx.x < p.rope.pairs;
  const IndexWords position = has_pair ? p.rope.positions.fetch(batch, row) : IndexWords{};
  const float frequency = has_pair ? p.rope.inv_freq[threadIdx.x] : 0;
  const PendingPlace pending = finds_place ? look_up(p.write, batch, row) : PendingPlace{};
  start_weight_copy(q_weight, p.q_weight, plan.q.head_chunks);
  start_weight_copy(k_weight, p.k_weight, plan.k.head_chunks);
  q.start_copies(batch, row);
  commit_copies();
  k.start_copies(batch, row);
  v.start_copies(batch, row);
  commit_copies();

  if (has_pair) angles.fill(p.rope, p.rope.positions.from(position, row), frequency);
  wait_for_copies<1>();
  __syncthreads();
  const ColumnTurns turns = angles.turns_at(p.rope, q.chunk() * kColumns);
  turn_heads(p, q, {batch, row}, turns, p.q_weight, q_weight, [](const Packed<T>& values, bool active, int, char* out) {
    if (active) *reinterpret_cast<uint4*>(out) = values.words;
  });

  if (threadIdx.x == blockDim.x - 1) {
    const Place place = cache.bounded(pending);
    found_page = place.page, found_offset = place.offset;
  }
  wait_for_copies<0>();
  __syncthreads();
  const Place place{found_page, found_offset};
  if (place.page < 0) return;
  turn_heads(p, k, place, turns, p.k_weight, k_weight, cache_writer<T>(cache, cache.k, place, k.group()));
  v.for_each_head(place, cache_writer<T>(cache, cache.v, place, v.group()));
}

Plan plan_for(const RopeKvWriteParams& p, int sm_count) {
  const CacheView& cache = p.write.cache;
  const auto deal = [&](const HeadRows& source, const CacheSide& side) {
    return Deal::of(ByteRows::of(source, p.rope.dtype), ByteRows::of(side.rows, cache.dtype), cache.heads, side.width);
  };
  const ByteRows q = ByteRows::of(p.rope.x, p.rope.dtype), out = ByteRows::of(p.rope.out, p.rope.dtype);
  Plan plan{Deal::of(q, out, p.rope.heads, p.rope.head_dim), deal(p.write.k, cache.k), deal(p.write.v, cache.v),
            Divisor::of(p.write.rows), 0};
  // Few enough chunks that 8 blocks fit an SM, and fewer while some SMs would have little to do.
  const int64_t tokens = int64_t{p.write.batch} * p.write.rows;
  while (plan.staged_chunks() > (tokens << plan.part_bits < 4 * sm_count ? 2 : 12) * kMaxThreads) plan.halve_blocks();
  return plan;
}

}  // namespace

bool suits_bulk(const RopeKvWriteParams& p) {
  const CacheView& cache = p.write.cache;
  const auto holds = [&](const HeadRows& source, const CacheSide& side) {
    return ByteRows::can_hold(source, side.width, p.rope.dtype) &&
           ByteRows::can_hold(side.rows, side.width, cache.dtype);
  };
  const uintptr_t weights = reinterpret_cast<uintptr_t>(p.q_weight) | reinterpret_cast<uintptr_t>(p.k_weight);
  return int64_t{p.write.batch} * p.write.rows > kFewTokens && p.rope.dtype != DType::kFloat32 &&
         (p.rope.interleaved ? 2 * p.rope.pairs : p.rope.pairs) % kColumns == 0 && weights % kChunkBytes == 0 &&
         ByteRows::can_hold(p.rope.x, p.rope.head_dim, p.rope.dtype) &&
         ByteRows::can_hold(p.rope.out, p.rope.head_dim, p.rope.dtype) && holds(p.write.k, cache.k) &&
         holds(p.write.v, cache.v);
}

void launch_bulk(const Backend& backend, const RopeKvWriteParams& p) {
  const Plan plan = plan_for(p, backend.sm_count);
  const int chunks = static_cast<int>(plan.staged_chunks());
  const int threads = chunks < 4 * kMaxThreads ? kMaxThreads / 2 : kMaxThreads;
  const Grid grid{int64_t{p.write.batch} * p.write.rows << plan.part_bits, threads, chunks * kChunkBytes,
                  Carveout::kLargest};
  if (p.rope.dtype == DType::kFloat16) {
    launch_kernel<rope_kv_write_bulk_kernel<half>>("rope_kv_write", backend, grid, p, plan);
  } else {
    launch_kernel<rope_kv_write_bulk_kernel<bfloat16>>("rope_kv_write", backend, grid, p, plan);
  }
}

}  // namespace samebits::cuda
