// The key and value cache, and the ops that write it.
#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

struct KvCache {
  // [B, Hkv, capacity, D], or [pages, Hkv, page_size, D] with a block table. Any strides with a last stride of 1.
  Tensor k, v;
  OptionalTensor block_table;  // [B, max_pages]
  // float32, for a float8_e4m3fn cache: one element, [Hkv], or the cache's shape less its last axis. Absent means 1.
  OptionalTensor k_scale, v_scale;
};

// Where the new rows go: give `positions` or `slots`.
struct KvPlacement {
  OptionalTensor positions;    // [B], the position of row 0, or [B, n]
  OptionalTensor slots;        // [B, n], as page * page_size + offset; a negative slot is skipped
  OptionalTensor row_offsets;  // [B + 1], for ragged rows
};

// Stores k and v, both [B, Hkv, n, D]. A row whose place is outside the cache is dropped. Scales that have one entry
// per token are worked out and stored; the others are read.
SAMEBITS_API void kv_write(const Context& context, const KvCache& cache, const Tensor& k, const Tensor& v,
                           const KvPlacement& placement);

// After a tree was verified, moves the token at starts[b] + path[b, i] to starts[b] + i. `path` [B, m] lists the
// accepted nodes from the root down, and ends at its first negative entry.
SAMEBITS_API void kv_accept(const Context& context, const KvCache& cache, const Tensor& starts, const Tensor& path);

}  // namespace samebits
