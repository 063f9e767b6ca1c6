// How the wgmma kernel's sums become results. Thread 4g + t of consumer warp w holds the outputs
// 16w + g and + 8 of the block's tile, for the rows 2t and 2t + 1 of every 8.
#pragma once

#include "core/cuda/staging.cuh"
#include "core/cuda/wgmma.cuh"
#include "ops/linear/cuda/wgmma_ring.cuh"

namespace samebits::cuda {

// Named barrier 1 is for all of a block's consumers, and the next ones are for each warp group.
SAMEBITS_DEVICE void meet_consumers(const WgmmaTiling& t) { sync_threads(1, t.groups * kWarpGroup); }
SAMEBITS_DEVICE void meet_group(int group) { group == 0 ? sync_threads<kWarpGroup>(2) : sync_threads<kWarpGroup>(3); }

// For an `out` that TMA cannot write.
template <class T>
SAMEBITS_DEVICE void copy_staged(const LinearParams& p, uint32_t staged, int first_row, int first_output) {
  const int piece = threadIdx.x % 8, output = first_output + 8 * piece;
#pragma unroll 1
  for (int row = threadIdx.x % kWarpGroup / 8; row < p.tiling.live_rows; row += kWarpGroup / 8) {
    const auto values = bit_cast<Chunk<T>>(load_shared_16(staged + swizzled<kChunkBytes>(row, piece)));
    values.store(p.out.row<T>(first_row + row) + output, p.outputs - output);
  }
}

// A block that has summed every slice. Each warp group transposes its part through shared memory, and TMA takes it from
// there while the next tile is multiplied.
template <class T, int kCount>
SAMEBITS_DEVICE void store_tile(const LinearParams& p, const WgmmaMaps& maps, const WgmmaRing& ring,
                                const float (&totals)[kCount], int warp, int first_row, int first_output) {
  const int group = warp / 4, lane = lane_id();
  float bias[2] = {};  // adding +0 changes nothing, since a total is never -0
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int output = lesser(first_output + kFragment * warp + 8 * i + lane / 4, p.outputs - 1);
    if (p.bias) bias[i] = widen(static_cast<const T*>(p.bias)[output]);
  }
  wait_for_box_sources();
  p.tiling.staging == 0 ? meet_consumers(p.tiling) : meet_group(group);

  const uint32_t staged = ring.memory() + p.tiling.staging + group * 2 * kCount * kChunkBytes;
  const uint32_t own = staged + swizzled<kChunkBytes>(lane % 8, warp % 4 * 2 + lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    store_matrices_transposed(own + 2 * i * kChunkBytes, pack_pair<T>(totals[i] + bias[0], totals[i + 1] + bias[0]),
                              pack_pair<T>(totals[i + 2] + bias[1], totals[i + 3] + bias[1]));
  }
  fence_async_proxy();
  meet_group(group);
  const int output = first_output + group * kGroupOutputs;
  if (!maps.has_out) {
    copy_staged<T>(p, staged, first_row, output);
  } else if (threadIdx.x % kWarpGroup == 0) {
    store_box(maps.out, output, first_row, staged);
  }
}

// Split-K in two. The second block must add its slices to the first one's total, so they wait in slots behind the ring
// until that has come. Each thread has its own place in a slot.
template <int kCount>
class Halves {
 public:
  SAMEBITS_DEVICE Halves(const WgmmaTiling& t, WgmmaRing& ring)
      : ring_(ring),
        own_(kept(ring.memory() + t.stages * t.stage_bytes + 16 * (threadIdx.x % kWarpGroup) +
                  threadIdx.x / kWarpGroup * kHalvesSlots * kSlotBytes)) {}

  SAMEBITS_DEVICE void send(const float (&totals)[kCount], int rank) const {
    const uint32_t target = address_in_block(own_, rank), barrier = address_in_block(ring_.mail.address(), rank);
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      send_to_cluster(target + offset(i), barrier, {totals[i], totals[i + 1], totals[i + 2], totals[i + 3]});
  }

  // In slot 1 or 2.
  SAMEBITS_DEVICE void keep(const float (&sums)[kCount], int slot) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      store_shared_16(own_ + slot * kSlotBytes + offset(i),
                      {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]), __float_as_uint(sums[i + 2]),
                       __float_as_uint(sums[i + 3])});
    }
  }

  // `totals` holds one slice, or zeros. It becomes the sum of the first half's total, the `slots` kept slices and that.
  SAMEBITS_DEVICE void catch_up(float (&totals)[kCount], int slots) const {
    ring_.mail.wait(0);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      float4 sum = bit_cast<float4>(load_shared_16(own_ + offset(i)));
#pragma unroll
      for (int slot = 1; slot < kHalvesSlots; ++slot) {
        const float4 v = bit_cast<float4>(load_shared_16(own_ + slot * kSlotBytes + offset(i)));
        if (slot <= slots) sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
      }
      totals[i] += sum.x, totals[i + 1] += sum.y, totals[i + 2] += sum.z, totals[i + 3] += sum.w;
    }
  }

 private:
  static constexpr int kSlotBytes = kWarpGroup * kCount * 4;  // of one warp group
  SAMEBITS_DEVICE static constexpr int offset(int i) { return 4 * i * kWarpGroup; }

  WgmmaRing& ring_;
  uint32_t own_;
};

// Leaves one slice's sums [row][output] where the ring was.
template <int kCount>
SAMEBITS_DEVICE void leave_sums(const WgmmaTiling& t, const WgmmaRing& ring, const float (&sums)[kCount], int slot,
                                int warp) {
  const int pitch = 4 * t.sums_pitch();
  const uint32_t own =
      kept(ring.memory() + (slot * 2 * kCount + lane_id() % 4 * 2) * pitch + 4 * (kFragment * warp + lane_id() / 4));
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    store_shared_4(own + (i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 32, __float_as_uint(sums[i]));
}

// Split-K in four or eight: each thread of the cluster reads four outputs of every slice, from whichever block has it,
// and adds them in order.
template <class T>
SAMEBITS_DEVICE void add_slices_of_cluster(const LinearParams& p, const BlockPlace& place, const WgmmaRing& ring,
                                           int first_row, int first_output) {
  const WgmmaTiling& t = p.tiling;
  const int quads = t.outputs() / 4, pitch = 4 * t.sums_pitch();
  const int slices = ceil_div(ceil_div(p.inputs, kInputChunk), chunks_per_slice(p.inputs));
  const int in_pairs = t.split < kMaxSlices, member = place.rank & (t.sharers() - 1);
  const int column = 4 * (threadIdx.x & (quads - 1)), output = first_output + column;
  if (output >= p.outputs) return;
  // Neighbouring rows go to different blocks, so that a few rows are spread too.
#pragma unroll 1
  for (int row = (threadIdx.x >> (3 + t.groups)) * t.split + place.part; row < t.live_rows; row += 8 * t.split) {
    float4 sums[kMaxSlices] = {};
#pragma unroll
    for (int s = 0; s < kMaxSlices; ++s) {
      const uint32_t address = ring.memory() + ((s & in_pairs) * t.rows + row) * pitch + 4 * column;
      if (s < slices) sums[s] = load_from_cluster(address_in_block(address, (s >> in_pairs) * t.sharers() + member));
    }
    float totals[4] = {};
#pragma unroll
    for (const float4& v : sums) totals[0] += v.x, totals[1] += v.y, totals[2] += v.z, totals[3] += v.w;
    alignas(8) T results[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = finish_output<T>(p, lesser(output + i, p.outputs - 1), totals[i]);
    T* const out = p.out.row<T>(first_row + row) + output;
    if (output + 4 <= p.outputs && reinterpret_cast<uintptr_t>(out) % 8 == 0) {
      *reinterpret_cast<uint2*>(out) = *reinterpret_cast<const uint2*>(results);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (output + i < p.outputs) out[i] = results[i];
      }
    }
  }
}

}  // namespace samebits::cuda
