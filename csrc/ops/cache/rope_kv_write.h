#pragma once

#include "ops/cache/params.h"
#include "ops/rows/params.h"

namespace samebits {

struct RopeKvWriteParams {
  static constexpr int kMaxHeadDim = 512;  // attention's limit; a head is held whole between the steps
  RopeParams rope;                         // of q; k takes the same angles
  KvWriteParams write;
  const void *q_weight, *k_weight;  // null for no norm
  float eps, weight_offset;
};

SAMEBITS_DECLARE_LAUNCHERS(RopeKvWriteParams)

}  // namespace samebits
