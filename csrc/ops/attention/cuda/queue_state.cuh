// The softmax states of a consumer thread of the queue kernel. It holds part of two rows, which it shares with three
// neighbours.
#pragma once

#include "core/cuda/row_softmax.cuh"
#include "ops/attention/cuda/queue_shape.cuh"

namespace samebits::cuda {

struct RowHeaders {
  float max[2], sum[2];
};

// Accumulator i is of row i / 2 % 2 and of column accumulator_column(i). A product covers one group.
template <int kColumns>
struct RowValues {
  static constexpr int kCount = kColumns / 2, kGroupSize = lesser(kCount, 64), kGroups = kCount / kGroupSize;
  float groups[kGroups][kGroupSize];

  SAMEBITS_DEVICE float& operator[](int i) { return groups[i / kGroupSize][i % kGroupSize]; }
  SAMEBITS_DEVICE void pin() {
#pragma unroll
    for (auto& group : groups) pin_registers(group);
  }
};

// The fold of the runs that a task has finished. Above 128 columns, its values wait in L2.
template <int kColumns>
class RunningTotal {
  using Values = RowValues<kColumns>;
  static constexpr bool kInRegisters = kColumns <= 128;

 public:
  SAMEBITS_DEVICE void add(const AttentionParams& p, Values& values, RowHeaders headers, bool real) {
    fold_in<false>(p, values, headers, real);
  }
  // Makes the last run the fold of them all.
  SAMEBITS_DEVICE void finish(const AttentionParams& p, Values& values, RowHeaders& headers, bool real) {
    fold_in<true>(p, values, headers, real);
    headers = headers_;
  }

 private:
  // The values of a thread with no `real` row do not matter.
  template <bool kLast>
  SAMEBITS_DEVICE void fold_in(const AttentionParams& p, Values& values, const RowHeaders& later, bool real) {
    const Fold folds[2] = {{headers_.max[0], later.max[0]}, {headers_.max[1], later.max[1]}};
#pragma unroll
    for (int r = 0; r < 2; ++r)
      headers_.max[r] = folds[r].max, headers_.sum[r] = folds[r](headers_.sum[r], later.sum[r]);

    if constexpr (kInRegisters) {
#pragma unroll
      for (int i = 0; i < Values::kCount; ++i) (kLast ? values[i] : held_[i]) = folds[i / 2 % 2](held_[i], values[i]);
    } else {
      constexpr int kThreads = kConsumerWarps * kWarp, kQuads = Values::kCount / 4, kBatch = kLast ? 16 : 4;
      float4* const own =
          reinterpret_cast<float4*>(p.launch.queue.totals()) + (blockIdx.x * kQuads * kThreads + threadIdx.x);
#pragma unroll
      for (int first = 0; first < kQuads; first += kBatch) {
        float4 earlier[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) earlier[i] = any_ && real ? __ldcg(own + (first + i) * kThreads) : float4{};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float* const v = &values[4 * (first + i)];
          const float4 sum{folds[0](earlier[i].x, v[0]), folds[0](earlier[i].y, v[1]), folds[1](earlier[i].z, v[2]),
                           folds[1](earlier[i].w, v[3])};
          if (kLast) v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
          if (!kLast && real) __stcg(own + (first + i) * kThreads, sum);
        }
      }
      any_ = true;
    }
  }

  RowHeaders headers_{{-INFINITY, -INFINITY}, {0, 0}};
  float held_[kInRegisters ? Values::kCount : 1] = {};
  bool any_ = false;
};

}  // namespace samebits::cuda
