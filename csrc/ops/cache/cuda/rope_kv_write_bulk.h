// rope_kv_write's kernel for many rows. It has the bits of the general one.
#pragma once

#include "ops/cache/rope_kv_write.h"

namespace samebits::cuda {

// Whether the call has many rows, of 16-bit heads that can be moved and turned 8 columns at a time.
bool suits_bulk(const RopeKvWriteParams& p);

void launch_bulk(const Backend& backend, const RopeKvWriteParams& p);

}  // namespace samebits::cuda
