// The key and value cache, and the ops that write it.
#pragma once

#include "samebits/context.h"
#include "samebits/tensor.h"

namespace samebits {

struct KvCache {
  // [B, Hkv, capacity, D], or [pages, Hkv, page_size, D] with a block table. Any strides with a last stride of 1.
  // The values may have a head size Dv of their own.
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

// Stores k [B, Hkv, n, D] and v [B, Hkv, n, Dv]. A row whose place is outside the cache is dropped. Scales that have
// one entry per token are worked out and stored; the others are read.
SAMEBITS_API void kv_write(const Context& context, const KvCache& cache, const Tensor& k, const Tensor& v,
                           const KvPlacement& placement);

struct RopeKvWriteOptions {
  OptionalTensor slots, row_offsets;  // as in KvPlacement; with slots, positions give the angles alone
  OptionalTensor q_weight, k_weight;  // [D]: an rmsnorm of each head, before it is turned
  double eps = 1e-6, weight_offset = 0;
  bool interleaved = false;
  double attention_factor = 1;
};

// rmsnorm and rope of q [B, Hq, n, D] into `out`, which may be q; the same for k; and kv_write of that k and of v. It
// has the bits of those ops, and leaves k as it was. D and Dv are at most 512.
SAMEBITS_API void rope_kv_write(const Context& context, const Tensor& out, const KvCache& cache, const Tensor& q,
                                const Tensor& k, const Tensor& v, const Tensor& positions, const Tensor& inv_freq,
                                const RopeKvWriteOptions& options = {});

// After a tree was verified, moves the token at starts[b] + path[b, i] to starts[b] + i. `path` [B, m] lists the
// accepted nodes from the root down, and ends at its first negative entry.
SAMEBITS_API void kv_accept(const Context& context, const KvCache& cache, const Tensor& starts, const Tensor& path);

}  // namespace samebits
