// The launchers of attention's kernels.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/attention/params.h"

namespace samebits::cuda {

// Instantiated in one file per query type, so that they compile side by side.
template <class T, class Stored>
void launch_decode(const Backend& backend, const AttentionParams& p);

template <class T, class Stored>
void launch_queue(const Backend& backend, const AttentionParams& p);

// Writes the list of items that the queue kernel works through.
void launch_plan(const Backend& backend, const AttentionParams& p);

// Finishes the rows that the decode kernel cut into parts.
void launch_fold(const Backend& backend, const AttentionParams& p);

}  // namespace samebits::cuda
