// linear on Hopper, for int4 weights and the one row, or two or three, of a decode step or a draft.
//
// As in resident_sm90a.cu, one block on each SM owns a run of outputs, and its rings fill while the small kernels in
// front still run. Here the limit is the widening, at about 18 instructions for each tensor-core step. So all of x
// waits in shared memory, TMA brings the codes and the scales, and two teams of 8 warps each take half of the block's
// fragments, one at a time. A warp owns one slice of the input axis. geometry.h has the order of sums.
#include "ops/linear/cuda/weight_ring.cuh"
#include "ops/linear/cuda/widen.cuh"

namespace samebits::cuda {
namespace {

constexpr WeightFormat kFormat = WeightFormat::kInt4;
constexpr int kWarps = kInt4Teams * kMaxSlices, kComputeThreads = kWarps * kWarp;
constexpr int kCodeBytes = fragment_bytes(kFormat), kSideBytes = 32;  // a fragment's scales, or its zero points

using Header = RingHeader<kWarps>;

struct Int4Maps {
  CUtensorMap codes, scales;
};

// A step is a fragment's codes for a few chunks, and then its part of kRecords records.
template <int kRecords>
struct Int4Steps {
  static constexpr int kChunks = kInt4StepChunks, kBytes = kChunks * kCodeBytes + kRecords * 2 * kSideBytes;
  static_assert(kBytes <= kInt4StepBytes);
  const Int4Maps& maps;
  const PackedWeight& packed;

  SAMEBITS_DEVICE int sides() const { return packed.record_bytes / kShortRecord; }

  // Calls body(map, column, row, offset in the step) for both boxes.
  template <class Body>
  SAMEBITS_DEVICE void each_box(unsigned fragment, int chunk, Body body) const {
    const int tile = fragment / (kPackedTile / kFragment), place = fragment % (kPackedTile / kFragment);
    body(maps.codes, place * kCodeBytes / 2, tile * packed.chunks + chunk, 0);
    body(maps.scales, place * kSideBytes / 2, (tile * packed.groups + (2 * chunk >> packed.group_shift)) * sides(),
         kChunks * kCodeBytes);
  }
  SAMEBITS_DEVICE void prefetch(int fragment, int chunk, int) const {
    each_box(fragment, chunk, [](const CUtensorMap& map, int column, int row, int) { prefetch_box(map, column, row); });
  }
  SAMEBITS_DEVICE void copy(uint32_t target, MBarrier& filled, int fragment, int chunk, int) const {
    arrive_expecting(filled, kChunks * kCodeBytes + kRecords * sides() * kSideBytes);
    each_box(fragment, chunk, [&](const CUtensorMap& map, int column, int row, int offset) {
      copy_box(target + offset, filled, read_policy(true), map, column, row);
    });
  }
};

// One thread's reads of a step. Its offsets are the same in every step of a slice.
template <class T, int kRecords>
class StepProducts {
 public:
  SAMEBITS_DEVICE StepProducts(const PackedWeight& packed, int first_chunk)
      : zeros_{kept(ZeroPoints<T>::of(packed).factor), kept(ZeroPoints<T>::of(packed).base)},
        codes_(kept(16 * lane_id())) {
    const int sides = packed.record_bytes / kShortRecord, first_half = 2 * first_chunk;
#pragma unroll
    for (int i = 0; i < kRecords; ++i) {
      const int record = (first_half + i * kHalves >> packed.group_shift) - (first_half >> packed.group_shift);
      const int word = kInt4StepChunks * kCodeBytes + record * sides * kSideBytes + lane_id() / 4 * 4;
      words_[i] = {kept(word), kept(word + (sides - 1) * kSideBytes)};
    }
  }

  // `x` is this thread's address for load_matrices(), in the step's first half chunk.
  SAMEBITS_DEVICE void multiply(float (&sums)[4], uint32_t stage, uint32_t x, int chunks) const {
#pragma unroll
    for (int chunk = 0; chunk < kInt4StepChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks) break;
      const uint4 codes = load_shared_16(stage + codes_ + chunk * kCodeBytes);
      GroupScales scales;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const GroupScales& at = words_[(2 * chunk + h) / kHalves];
        if (h % kHalves == 0) scales = {load_shared_4(stage + at.first), load_shared_4(stage + at.second)};
        uint32_t inputs[4];
        load_matrices(inputs, x + chunk * kChunkBytes + h * kChunkBytes / 2);
        HalfChunk weights;
        widen_half_chunk<T, kFormat>(weights, codes, h, scales, zeros_);
        mma<T>(sums, weights[0], inputs[0], inputs[1]);
        mma<T>(sums, weights[1], inputs[2], inputs[3]);
      }
    }
  }

 private:
  static constexpr int kHalves = 2 * kInt4StepChunks / kRecords;  // of a chunk, for each read of the scales

  ZeroPoints<T> zeros_;
  uint32_t codes_;
  GroupScales words_[kRecords];
};

// `sums` is [fragment of a team's round][team][slice][row][output], and a thread adds up an output.
template <class T>
SAMEBITS_DEVICE void fold_slices(const LinearParams& p, const float* sums, int first, int team_fragments, int end,
                                 int fragments) {
  const int column = threadIdx.x % kFragment, team = threadIdx.x / kFragment % kInt4Teams;
#pragma unroll 1
  for (int i = warp_id(); i < fragments * p.rows; i += kWarps) {
    const int place = i % unsigned(fragments), row = i / unsigned(fragments);
    const int fragment = first + team * team_fragments + place, output = fragment * kFragment + column;
    if (fragment >= end || output >= p.outputs) continue;
    float total = 0;
#pragma unroll
    for (int slice = 0; slice < kMaxSlices; ++slice)
      total += sums[(((place * kInt4Teams + team) * kMaxSlices + slice) * p.rows + row) * kFragment + column];
    static_cast<T*>(p.out.data)[row * p.out.strides[0] + output] = finish_output<T>(p, output, total);
  }
}

template <class T, int kRecords>
__global__ void __maxnreg__(64)
    resident_int4_kernel(const __grid_constant__ LinearParams p, const __grid_constant__ Int4Maps maps) {
  const ResidentInt4& t = p.resident_int4;
  using Steps = Int4Steps<kRecords>;
  extern __shared__ __align__(1024) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  if (threadIdx.x < 2) prefetch_map(threadIdx.x ? maps.scales : maps.codes);
  let_next_kernel_start();
  touch_arguments(p, header.sink);
  header.init();
  const int warp = uniform_warp_id(), lane = lane_id(), ring_bytes = t.stages * Steps::kBytes;
  const uint32_t rings = shared_address(&header + 1), x = rings + kWarps * ring_bytes;
  if (warp == kWarps) {
    const T* const row = p.x.row<T>(lesser(lane, p.rows - 1));
    const uint64_t policy = read_policy(false);
    if (lane == 0) arrive_expecting(header.turn, p.rows * p.inputs * sizeof(T));
    __syncwarp();
    wait_for_earlier_kernels();
    if (lane < p.rows) copy_bytes(x + lane * t.x_pitch, header.turn, policy, row, p.inputs * sizeof(T));
    return;
  }

  const int first = blockIdx.x * t.fragments, end = lesser(first + t.fragments, ceil_div(p.outputs, kFragment));
  const int team_fragments = ceil_div(t.fragments, kInt4Teams), own = first + warp / kMaxSlices * team_fragments;
  const int slice_chunks = chunks_per_slice(p.inputs), first_chunk = warp % kMaxSlices * slice_chunks;
  const WeightShare share{own, lesser(own + team_fragments, end), first_chunk,
                          lesser(first_chunk + slice_chunks, p.packed.chunks), 1};
  WeightRing<Steps> weights({maps, p.packed}, share, header.filled[warp], rings + warp * ring_bytes, t.stages);
  const StepProducts<T, kRecords> products(p.packed, first_chunk);
  const uint32_t own_x = kept(x + lesser(lane % 8, p.rows - 1) * t.x_pitch + lane / 8 * 16);
  float* const all_sums = reinterpret_cast<float*>(memory + sizeof(Header) + kWarps * ring_bytes + p.rows * t.x_pitch);
  if (!p.constant_weight) {
    weights.prefetch(2);
    wait_for_earlier_kernels();
  }
  weights.fill(header.turn);
  header.turn.wait(0);

#pragma unroll 1
  for (int done = 0; done < team_fragments; done += t.round_fragments) {
    const int fragments = lesser(team_fragments - done, t.round_fragments);
    if (done > 0) sync_threads<kComputeThreads>(1);
#pragma unroll 1
    for (int place = 0; place < lesser(fragments, share.end - own - done); ++place) {
      float sums[4] = {};
#pragma unroll 1
      for (int chunk = share.first_chunk; chunk < share.end_chunk; chunk += Steps::kChunks) {
        products.multiply(sums, weights.acquire(), own_x + chunk * kChunkBytes, share.end_chunk - chunk);
        weights.release();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lane % 4 * 2 + i % 2;
        if (row < p.rows)
          all_sums[((place * kWarps + warp) * p.rows + row) * kFragment + lane / 4 + i / 2 * 8] = sums[i];
      }
    }
    sync_threads<kComputeThreads>(1);
    fold_slices<T>(p, all_sums, first + done, team_fragments, end, fragments);
  }
}

template <class T, int kRecords>
bool launch_instance(const Backend& backend, const LinearParams& p) {
  const PackedWeight& packed = p.packed;
  const int sides = packed.record_bytes / kShortRecord;
  Int4Maps maps;
  if (!describe_table(backend, maps.codes, packed.codes, int64_t{packed.tiles} * packed.chunks, block_bytes(kFormat),
                      kCodeBytes, kInt4StepChunks) ||
      !describe_table(backend, maps.scales, packed.scales, int64_t{packed.tiles} * packed.groups * sides, kShortRecord,
                      kSideBytes, kRecords * sides)) {
    return false;
  }
  const ResidentInt4& t = p.resident_int4;
  const int bytes = sizeof(Header) + kWarps * t.stages * Int4Steps<kRecords>::kBytes + t.other_bytes(p.rows);
  const Grid grid{ceil_div(ceil_div(p.outputs, kFragment), t.fragments), kComputeThreads + kWarp,
                  greater(bytes, t.least_shared_bytes), Carveout::kLargest};
  launch_kernel<resident_int4_kernel<T, kRecords>>("linear", backend, grid, p, maps);
  return true;
}

template <class T>
bool launch_for_groups(const Backend& backend, const LinearParams& p) {
  return p.packed.group_shift == 0 ? launch_instance<T, 2 * kInt4StepChunks>(backend, p)
                                   : launch_instance<T, kInt4StepChunks>(backend, p);
}

}  // namespace

bool launch_resident_int4(const Backend& backend, const LinearParams& p) {
  if (p.out.dims != 1) return false;
  return p.dtype == DType::kFloat16 ? launch_for_groups<half>(backend, p) : launch_for_groups<bfloat16>(backend, p);
}

}  // namespace samebits::cuda
