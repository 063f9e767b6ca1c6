// The checks that every op which takes a cache shares.
#pragma once

#include "core/call.h"
#include "core/value_check.h"
#include "ops/cache/params.h"
#include "samebits/cache.h"

namespace samebits {

enum class CacheUse { kRead, kWrite };

// `sequences` is Shape::kAny for a call that addresses the pool by slot.
CacheView check_cache(Call& call, const KvCache& cache, CacheUse use, int64_t sequences);

// The part of a view that turns positions into places.
CacheView check_pool(Call& call, int64_t pages, int64_t page_size, const OptionalTensor& block_table,
                     int64_t sequences);

// Fills in where the new rows go. `p` must hold their counts and the cache.
void check_placement(Call& call, const KvPlacement& placement, const OptionalTensor& block_table, KvWriteParams& p);

// The number of sequences that `rows`, [B, heads, n, D] or [B, n, D], belong to.
int check_sequences(Call& call, const char* rows_name, const Tensor& rows, const OptionalTensor& row_offsets);

// Throws if a slot in [begin, end) lies on a page outside the pool. `cache` must hold a host copy of the table.
void check_pages(const ValueCheck& check, const CacheView& cache, int sequence, int64_t begin, int64_t end);

}  // namespace samebits
